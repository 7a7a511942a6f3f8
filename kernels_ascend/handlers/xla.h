// From XLA's foreign function interface to a `Call`, and from an exception to an XLA error.
#pragma once

#include <exception>
#include <string_view>

#include "../call.h"
#include "xla/ffi/api/ffi.h"

// The library's one symbol, which Python registers with XLA.
extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* yolojax_handler(XLA_FFI_CallFrame* frame);

namespace yolojax {

namespace ffi = xla::ffi;

inline Buffer buffer_of(const ffi::AnyBuffer& buffer) {
  const ffi::DataType given = buffer.element_type();
  const Type type = given == ffi::S8    ? Type::kInt8
                    : given == ffi::U8  ? Type::kUint8
                    : given == ffi::F16 ? Type::kFloat16
                    : given == ffi::F32 ? Type::kFloat32
                                        : Type::kOther;
  const auto shape = buffer.dimensions();
  return {buffer.untyped_data(), buffer.size_bytes(), type, {shape.begin(), shape.end()}};
}

// The attribute "name" is the operator's, and every other is an array of doubles. The results after the
// first "outputs" are scratch space.
inline Call call_of(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes) {
  Call call;
  call.name = attributes.get<std::string_view>("name").value();
  for (const std::string_view key : attributes) {
    if (key == "name") continue;
    const auto values = attributes.get<ffi::Span<const double>>(key).value();
    call.settings[std::string(key)].assign(values.begin(), values.end());
  }
  for (size_t i = 0; i < operands.size(); ++i) {
    call.inputs.push_back(buffer_of(operands.get<ffi::AnyBuffer>(i).value()));
  }
  const size_t outputs = call.whole("outputs");
  for (size_t i = 0; i < results.size(); ++i) {
    (i < outputs ? call.outputs : call.scratch).push_back(buffer_of(*results.get<ffi::AnyBuffer>(i).value()));
  }
  return call;
}

// `context` is whatever the handler's binding asks of XLA after the three parts of every call.
template <auto run, class... Context>
ffi::Error handle(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes,
                  Context... context) {
  try {
    run(call_of(operands, results, attributes), context...);
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal(error.what());
  }
}

inline auto binding() { return ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs(); }

}  // namespace yolojax
