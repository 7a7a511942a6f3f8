// A dialect whose launches wait in a stream of the stand-in ACL library.
#pragma once

#include <math.h>

#include <functional>

#define DEVICE inline
constexpr int thread_index() { return 0; }
constexpr int block_size() { return 1; }
inline void barrier() {}

void stand_in_launch(void* stream, const void* arguments, size_t bytes, std::function<void()> work);

template <class Kernel>
void launch(const Kernel& kernel, int64_t tasks, void* stream) {
  stand_in_launch(stream, &kernel, sizeof(kernel), [kernel, tasks] {
    typename Kernel::Shared shared;
    run_tasks(kernel, tasks, 0, 1, shared);
  });
}
