// CUDA's handler: the buffers are on the GPU already, and the kernels join XLA's stream.
#include <cuda_runtime_api.h>

#include <stdexcept>

#include "xla.h"

namespace yolojax {

void check_launch(const Call& call) {
  if (const cudaError_t error = cudaGetLastError()) {
    throw std::runtime_error("Launching " + call.name + " failed: " + cudaGetErrorString(error));
  }
}

void run_on_gpu(Call call, cudaStream_t stream) {
  call.stream = stream;
  call.check_launch = check_launch;
  launch_operator(call);
}

}  // namespace yolojax

XLA_FFI_DEFINE_HANDLER_SYMBOL(yolojax_handler, (yolojax::handle<yolojax::run_on_gpu, cudaStream_t>),
                              yolojax::binding().Ctx<xla::ffi::PlatformStream<cudaStream_t>>());
