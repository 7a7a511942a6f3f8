// A dialect in which a block is real threads with real barriers, so that a sanitizer sees their races.
#pragma once

#include <math.h>
#include <pthread.h>

#include <cstring>
#include <memory>
#include <thread>
#include <vector>

#define DEVICE inline

// ThreadSanitizer would let a slow thread's wait at one barrier order it after a fast thread's arrival at
// the next, and miss races between the two. Two barriers in turn keep them apart.
struct Barriers {
  pthread_barrier_t in_turn[2];
};

inline int threads_in_a_block = 1;
inline thread_local int my_index = 0, my_waits = 0;
inline thread_local Barriers* my_barriers = nullptr;

inline int thread_index() { return my_index; }
inline int block_size() { return threads_in_a_block; }
inline void barrier() { pthread_barrier_wait(&my_barriers->in_turn[my_waits++ % 2]); }

// Two blocks run side by side, so blocks race with each other and each takes several tasks.
template <class Kernel>
void launch(const Kernel& kernel, int64_t tasks, void* /*stream*/) {
  using Shared = typename Kernel::Shared;
  constexpr int kBlocks = 2;
  Barriers barriers[kBlocks];
  std::unique_ptr<Shared> shared[kBlocks];
  std::vector<std::thread> threads;
  for (int block = 0; block < kBlocks; ++block) {
    for (auto& each : barriers[block].in_turn) pthread_barrier_init(&each, nullptr, threads_in_a_block);
    shared[block].reset(new Shared);
    std::memset(static_cast<void*>(shared[block].get()), 0x7b, sizeof(Shared));  // a device does not clear it
    for (int index = 0; index < threads_in_a_block; ++index) {
      threads.emplace_back([&, block, index] {
        my_index = index;
        my_barriers = &barriers[block];
        run_tasks(kernel, tasks, block, kBlocks, *shared[block]);
      });
    }
  }
  for (std::thread& thread : threads) thread.join();
}
