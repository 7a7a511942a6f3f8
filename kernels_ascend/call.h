// One call of an operator, as the handlers hand it to the kernels. It knows nothing of XLA or of a device.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace yolojax {

// The element types that the kernels choose between.
enum class Type { kOther, kInt8, kUint8, kFloat16, kFloat32 };

// A dense array. Its shape has been checked in Python.
struct Buffer {
  void* data;
  size_t bytes;
  Type type;
  std::vector<int64_t> shape;

  template <class Element>
  Element* as() const {
    return static_cast<Element*>(data);
  }
  int side(int axis) const { return static_cast<int>(shape.at(axis)); }
};

struct Call {
  std::string name;
  std::vector<Buffer> inputs;  // the first has the images along its first axis
  std::vector<Buffer> outputs;
  std::vector<Buffer> scratch;  // uninitialised, and never read afterwards
  std::map<std::string, std::vector<double>> settings;
  void* stream = nullptr;
  void (*check_launch)(const Call&) = nullptr;  // throws if this thread's last launch failed

  int64_t images() const { return inputs.at(0).shape.at(0); }
  float real(const char* key, int index = 0) const { return static_cast<float>(settings.at(key).at(index)); }
  int whole(const char* key, int index = 0) const { return static_cast<int>(settings.at(key).at(index)); }
  bool is_on(const char* key) const { return whole(key) != 0; }
};

// Queues the operator's kernels on the call's stream. The buffers must be in the device's memory.
void launch_operator(const Call& call);

}  // namespace yolojax
