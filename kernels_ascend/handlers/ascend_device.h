// Runs a call on an Ascend chip through ACL: copies in, launches, waits and copies out.
#pragma once

#include <optional>
#include <stdexcept>

#include "../call.h"
#include "acl/acl_rt.h"

namespace yolojax {

inline std::runtime_error acl_error(const std::string& what, int code) {
  const char* message = aclGetRecentErrMsg();
  return std::runtime_error(what + " failed with code " + std::to_string(code) + ": " +
                            (message ? message : "ACL gave no message."));
}

inline void check(const std::string& what, int code) {
  if (code != 0) throw acl_error(what, code);
}

inline void check_launch(const Call& call) {
  check("Launching " + call.name + " (aclrtGetLastError)", aclrtGetLastError(ACL_RT_THREAD_LEVEL));
}

// One call's stream and device memory, given back however the call ends.
class Lease {
 public:
  Lease() { check("aclrtCreateStream", aclrtCreateStream(&stream_)); }
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;

  // After a failure, whose error matters more than any here. Kernels may still be using the memory.
  ~Lease() {
    if (!is_held_) return;
    aclrtSynchronizeStream(stream_);
    give_back();
  }

  aclrtStream stream() const { return stream_; }

  void* allocate(size_t bytes) {
    memory_.reserve(memory_.size() + 1);  // so that nothing can throw before the address is noted
    void* address = nullptr;
    check("aclrtMalloc", aclrtMalloc(&address, bytes, ACL_MEM_MALLOC_HUGE_FIRST));
    memory_.push_back(address);
    return address;
  }

  // Goes on past an error, and returns the first.
  std::optional<std::runtime_error> give_back() {
    std::optional<std::runtime_error> first;
    const auto note = [&first](const char* what, int code) {
      if (code != 0 && !first) first = acl_error(what, code);
    };
    is_held_ = false;
    for (void* address : memory_) note("aclrtFree", aclrtFree(address));
    note("aclrtDestroyStream", aclrtDestroyStream(stream_));
    return first;
  }

 private:
  aclrtStream stream_ = nullptr;
  std::vector<void*> memory_;
  bool is_held_ = true;
};

// The first visible chip. Calls may come from several threads at once: each has its own stream.
class AscendDevice {
 public:
  AscendDevice() {
    const int code = aclInit(nullptr);
    if (code != kAlreadyInitialised) check("aclInit", code);
    check("aclrtSetDevice", aclrtSetDevice(kDevice));
    check("aclrtCreateContext", aclrtCreateContext(&context_, kDevice));
  }
  AscendDevice(const AscendDevice&) = delete;
  AscendDevice& operator=(const AscendDevice&) = delete;
  ~AscendDevice() { aclrtDestroyContext(context_); }

  void run(const Call& on_host) const {
    if (on_host.images() == 0) return;  // no other call has an empty buffer, which ACL would refuse
    // A context belongs to a thread, and XLA calls from any of its own.
    check("aclrtSetCurrentContext", aclrtSetCurrentContext(context_));
    Lease lease;
    Call on_device = on_host;
    on_device.stream = lease.stream();
    on_device.check_launch = check_launch;
    for (auto* buffers : {&on_device.inputs, &on_device.outputs, &on_device.scratch}) {
      for (Buffer& buffer : *buffers) buffer.data = lease.allocate(buffer.bytes);
    }
    copy(on_host.inputs, on_device.inputs, ACL_MEMCPY_HOST_TO_DEVICE);

    aclrtGetLastError(ACL_RT_THREAD_LEVEL);  // forgets any earlier error of this thread
    launch_operator(on_device);
    check("aclrtSynchronizeStream", aclrtSynchronizeStream(lease.stream()));  // a copy does not wait

    copy(on_device.outputs, on_host.outputs, ACL_MEMCPY_DEVICE_TO_HOST);
    if (const auto error = lease.give_back()) throw *error;
  }

 private:
  static constexpr int kAlreadyInitialised = 100002;
  static constexpr int32_t kDevice = 0;

  static void copy(const std::vector<Buffer>& from, const std::vector<Buffer>& to,
                   aclrtMemcpyKind direction) {
    for (size_t i = 0; i < from.size(); ++i) {
      check("aclrtMemcpy", aclrtMemcpy(to[i].data, to[i].bytes, from[i].data, from[i].bytes, direction));
    }
  }

  aclrtContext context_ = nullptr;
};

}  // namespace yolojax
