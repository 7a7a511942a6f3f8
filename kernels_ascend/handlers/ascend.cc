// The Ascend handler. XLA has no Ascend platform, so it is registered for the CPU.
#include "ascend_device.h"
#include "xla.h"

namespace yolojax {

void run_on_ascend(const Call& call) {
  static const AscendDevice device;  // if this throws, the next call tries again
  device.run(call);
}

}  // namespace yolojax

XLA_FFI_DEFINE_HANDLER_SYMBOL(yolojax_handler, yolojax::handle<yolojax::run_on_ascend>, yolojax::binding());
