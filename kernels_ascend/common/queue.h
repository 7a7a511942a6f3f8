// How an operator starts its kernels.
#pragma once

#include "../call.h"
#include "../dialect.h"

namespace yolojax {

// Throws if the launch failed: the next kernel would take uninitialised scratch space for counts and indices.
template <class Kernel>
void queue(const Call& call, int tasks_an_image, const Kernel& kernel) {
  launch(kernel, call.images() * tasks_an_image, call.stream);
  if (call.check_launch) call.check_launch(call);
}

}  // namespace yolojax
