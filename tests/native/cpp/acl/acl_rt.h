// The part of ACL, the Ascend runtime, that the handler uses.
#pragma once

#include <cstddef>
#include <cstdint>

using aclrtContext = void*;
using aclrtStream = void*;
enum aclrtMemMallocPolicy { ACL_MEM_MALLOC_HUGE_FIRST = 0 };
enum aclrtMemcpyKind { ACL_MEMCPY_HOST_TO_DEVICE = 1, ACL_MEMCPY_DEVICE_TO_HOST = 2 };
enum aclrtLastErrLevel { ACL_RT_THREAD_LEVEL = 0 };

extern "C" {
int aclInit(const char* config_path);
int aclrtSetDevice(int32_t device);
int aclrtCreateContext(aclrtContext* context, int32_t device);
int aclrtSetCurrentContext(aclrtContext context);
int aclrtDestroyContext(aclrtContext context);
int aclrtCreateStream(aclrtStream* stream);
int aclrtSynchronizeStream(aclrtStream stream);
int aclrtDestroyStream(aclrtStream stream);
int aclrtMalloc(void** address, size_t bytes, aclrtMemMallocPolicy policy);
int aclrtFree(void* address);
int aclrtMemcpy(void* to, size_t capacity, const void* from, size_t bytes, aclrtMemcpyKind direction);
int aclrtGetLastError(aclrtLastErrLevel level);
const char* aclGetRecentErrMsg();
}
