// replay BLOCK_SIZE FILE...: runs recorded calls again on real threads. Their outputs must have the same
// bits.
#include <fstream>
#include <iostream>
#include <list>

#include "kernels.asc"

namespace yolojax {

// Each buffer is an allocation of its own exact size, for AddressSanitizer to guard.
using Memory = std::list<std::vector<char>>;

template <class Value>
Value next(std::istream& file) {
  Value value{};
  file >> value;
  return value;
}

template <class Value>
std::vector<Value> next_list(std::istream& file) {
  std::vector<Value> values(next<size_t>(file));
  for (Value& value : values) file >> value;
  return values;
}

std::vector<Buffer> next_buffers(std::istream& file, Memory& memory) {
  std::vector<Buffer> buffers(next<size_t>(file));
  for (Buffer& buffer : buffers) {
    buffer.type = static_cast<Type>(next<int>(file));
    buffer.shape = next_list<int64_t>(file);
    buffer.bytes = next<size_t>(file);
    buffer.data = memory.emplace_back(buffer.bytes).data();
    file.ignore().read(buffer.as<char>(), buffer.bytes);
  }
  return buffers;
}

bool gives_the_recorded_bits(std::istream& file) {
  Memory memory;
  Call call;
  file >> call.name;
  for (int left = next<int>(file); left > 0; --left) {
    const auto key = next<std::string>(file);
    call.settings[key] = next_list<double>(file);
  }
  call.inputs = next_buffers(file, memory);
  const std::vector<Buffer> expected = call.outputs = next_buffers(file, memory);
  call.scratch = next_buffers(file, memory);
  for (Buffer& output : call.outputs) output.data = memory.emplace_back(output.bytes, 0x7b).data();

  launch_operator(call);
  for (size_t i = 0; i < expected.size(); ++i) {
    if (std::memcmp(call.outputs[i].data, expected[i].data, expected[i].bytes) != 0) return false;
  }
  return true;
}

}  // namespace yolojax

int main(int count, char** arguments) {
  threads_in_a_block = std::stoi(arguments[1]);
  for (int i = 2; i < count; ++i) {
    std::ifstream file(arguments[i], std::ios::binary);
    std::cout << (yolojax::gives_the_recorded_bits(file) ? "same " : "different ") << arguments[i] << "\n";
  }
}
