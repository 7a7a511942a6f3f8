// Stands in for ACL. The host cannot touch its device memory, launches run only when their stream is
// synchronised, any one call can be made to fail, and a call that breaks ACL's rules is noted as misuse.
#include <sys/mman.h>

#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "acl/acl_rt.h"

namespace {

constexpr int kInvalid = 100000, kAlreadyInitialised = 100002, kPlanted = 507899;

using Ranges = std::map<const char*, size_t>;

struct Stream {
  std::vector<std::function<void()>> waiting;
  Ranges copied_in;
};

std::mutex one_at_a_time;
bool is_initialised = false, corrupts_results = false;
std::set<void*> contexts;
std::set<Stream*> streams;
Ranges device_memory;
std::string calls, misuse;
int calls_until_failure = -1;

thread_local void* my_context = nullptr;
thread_local Stream* my_stream = nullptr;
thread_local int last_error = 0;
thread_local std::string last_message;

bool holds(const Ranges& ranges, const void* start, size_t bytes) {
  const char* first = static_cast<const char*>(start);
  auto range = ranges.upper_bound(first);
  return range != ranges.begin() && (--range, first + bytes <= range->first + range->second);
}

void with_device_memory(const std::function<void()>& work) {
  for (auto [start, bytes] : device_memory) mprotect(const_cast<char*>(start), bytes, PROT_READ | PROT_WRITE);
  work();
  for (auto [start, bytes] : device_memory) mprotect(const_cast<char*>(start), bytes, PROT_NONE);
}

bool has_stream(void* stream) {
  return contexts.count(my_context) && streams.count(static_cast<Stream*>(stream));
}
bool is_idle() { return has_stream(my_stream) && my_stream->waiting.empty(); }

// One ACL call, from its start to its return.
class Entry {
 public:
  explicit Entry(std::string name) : lock_(one_at_a_time), name_(name) {
    calls += name + " ";
    if (calls_until_failure-- == 0) fail(kPlanted, "a planted fault");
  }

  // Whether the call is legal. Giving back works even in a call that fails, so all that stays held is a leak.
  bool requires_that(bool is_kept, const std::string& rule) {
    if (!is_kept) {
      misuse += name_ + " needs " + rule + ". ";
      fail(kInvalid, "misuse");
    }
    return is_kept;
  }

  int code = 0;

 private:
  void fail(int error, const std::string& cause) {
    code = last_error = error;
    last_message = cause + " in " + name_;
  }

  std::lock_guard<std::mutex> lock_;
  std::string name_;
};

}  // namespace

int aclInit(const char*) {
  Entry entry("aclInit");
  if (entry.code) return entry.code;
  return std::exchange(is_initialised, true) ? kAlreadyInitialised : 0;
}

int aclrtSetDevice(int32_t device) {
  Entry entry("aclrtSetDevice");
  entry.requires_that(is_initialised && device == 0, "aclInit, and device 0");
  return entry.code;
}

int aclrtCreateContext(aclrtContext* context, int32_t) {
  Entry entry("aclrtCreateContext");
  if (!entry.code) contexts.insert(my_context = *context = new char);
  return entry.code;
}

int aclrtSetCurrentContext(aclrtContext context) {
  Entry entry("aclrtSetCurrentContext");
  if (entry.requires_that(contexts.count(context), "a context") && !entry.code) my_context = context;
  return entry.code;
}

int aclrtDestroyContext(aclrtContext context) {
  Entry entry("aclrtDestroyContext");
  if (entry.requires_that(contexts.erase(context), "a context")) delete static_cast<char*>(context);
  return entry.code;
}

int aclrtCreateStream(aclrtStream* stream) {
  Entry entry("aclrtCreateStream");
  if (entry.requires_that(contexts.count(my_context), "this thread's context") && !entry.code) {
    streams.insert(my_stream = new Stream);
    *stream = my_stream;
  }
  return entry.code;
}

int aclrtSynchronizeStream(aclrtStream stream) {
  Entry entry("aclrtSynchronizeStream");
  if (!entry.requires_that(has_stream(stream), "a stream")) return entry.code;
  for (const auto& work : std::exchange(static_cast<Stream*>(stream)->waiting, {})) {
    if (!entry.code) with_device_memory(work);
  }
  return entry.code;
}

int aclrtDestroyStream(aclrtStream stream) {
  Entry entry("aclrtDestroyStream");
  if (entry.requires_that(stream == my_stream && is_idle(), "an idle stream")) {
    streams.erase(my_stream);
    delete std::exchange(my_stream, nullptr);
    my_context = nullptr;  // as if the next call came from another thread
  }
  return entry.code;
}

int aclrtMalloc(void** address, size_t bytes, aclrtMemMallocPolicy) {
  Entry entry("aclrtMalloc");
  if (entry.requires_that(bytes > 0 && contexts.count(my_context), "a size and a context") && !entry.code) {
    *address = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    device_memory[static_cast<char*>(*address)] = bytes;
    with_device_memory([&] { std::memset(*address, 0x7b, bytes); });
  }
  return entry.code;
}

int aclrtFree(void* address) {
  Entry entry("aclrtFree");
  const auto range = device_memory.find(static_cast<char*>(address));
  if (entry.requires_that(range != device_memory.end() && is_idle(), "device memory that no kernel awaits")) {
    munmap(address, range->second);
    device_memory.erase(range);
  }
  return entry.code;
}

int aclrtMemcpy(void* to, size_t capacity, const void* from, size_t bytes, aclrtMemcpyKind direction) {
  Entry entry("aclrtMemcpy");
  const bool goes_in = direction == ACL_MEMCPY_HOST_TO_DEVICE;
  const bool fits =
      holds(device_memory, to, bytes) == goes_in && holds(device_memory, from, bytes) != goes_in;
  if (entry.requires_that(fits && bytes <= capacity && is_idle(), "the right sides, and an idle stream") &&
      !entry.code) {
    with_device_memory([&] { std::memcpy(to, from, bytes); });
    if (goes_in) my_stream->copied_in[static_cast<const char*>(from)] = bytes;
    if (!goes_in && corrupts_results) *static_cast<char*>(to) ^= 1;
  }
  return entry.code;
}

int aclrtGetLastError(aclrtLastErrLevel) { return std::exchange(last_error, 0); }
const char* aclGetRecentErrMsg() { return last_message.c_str(); }

// Like a real launch, it returns nothing.
void stand_in_launch(void* stream, const void* arguments, size_t bytes, std::function<void()> work) {
  Entry entry("launch");
  if (!entry.requires_that(has_stream(stream), "a stream")) return;
  Stream& queue = *static_cast<Stream*>(stream);
  for (size_t at = 0; at + sizeof(void*) <= bytes; at += sizeof(void*)) {
    void* word;
    std::memcpy(&word, static_cast<const char*>(arguments) + at, sizeof(word));
    entry.requires_that(!holds(queue.copied_in, word, 1), "no pointer to the host's copy of an input");
  }
  if (!entry.code) queue.waiting.push_back(work);
}

// What the tests steer and read.
extern "C" {
void stand_in_reset(int failing_call, bool corrupts) {
  calls = misuse = "";
  calls_until_failure = failing_call;
  corrupts_results = corrupts;
}
const char* stand_in_calls() { return calls.c_str(); }
const char* stand_in_misuse() { return misuse.c_str(); }
int stand_in_contexts() { return contexts.size(); }
int stand_in_streams_and_buffers() { return streams.size() + device_memory.size(); }
}
