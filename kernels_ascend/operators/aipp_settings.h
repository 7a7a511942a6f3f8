// Aipp's settings for one image, from a static config or from dynamic mode's byte string.
#pragma once

#include "../common/numbers.h"
#include "../common/queue.h"

namespace yolojax {

// The vendor's codes.
enum class Format { kNv12 = 1, kXrgb = 2, kRgb = 5, kGrey = 10 };

// Whole numbers are held as floats: they are exact up to 2²⁴, and a larger sum is clipped anyway.
struct Arithmetic {
  float matrix[3][3], input_bias[3], output_bias[3], mean[3], minimum[3], gain[3];
};

struct Window {
  int top, left, height, width;
};

struct AippSettings {
  Format format;
  bool converts, swaps_channels, skips_first_byte;
  int source_height;
  Window crop;
  int top_padding, left_padding;
  float padding_value;
  Arithmetic arithmetic;
};

// The switches and sizes are fixed at compile time. The arithmetic is an operand, as it may have been
// learned.
struct StaticSettings {
  AippSettings fixed;
  const Arithmetic* learned;  // [image]

  static StaticSettings of(const Call& call) {
    const Window crop{call.whole("crop", 0), call.whole("crop", 1), call.whole("crop", 2),
                      call.whole("crop", 3)};
    return {{static_cast<Format>(call.whole("format")),
             call.is_on("csc"),
             call.is_on("rbuv_swap"),
             call.is_on("ax_swap"),
             call.whole("source_height"),
             crop,
             call.whole("top_padding"),
             call.whole("left_padding"),
             call.real("padding_value"),
             {}},
            call.inputs[1].as<Arithmetic>()};
  }

  // Rounded and clipped to what a device holds.
  DEVICE AippSettings of_image(int64_t image) const {
    AippSettings settings = fixed;
    const Arithmetic& given = learned[image];
    Arithmetic& held = settings.arithmetic;
    for (int i = 0; i < 3; ++i) {
      for (int j = 0; j < 3; ++j) held.matrix[i][j] = rintf(clip(given.matrix[i][j], -32677, 32676));
      held.input_bias[i] = rintf(clip(given.input_bias[i], 0, 255));
      held.output_bias[i] = rintf(clip(given.output_bias[i], 0, 255));
      held.mean[i] = rintf(clip(given.mean[i], 0, 255));
      held.minimum[i] = round_to_half(clip(given.minimum[i], -kHalfMax, kHalfMax));
      held.gain[i] = round_to_half(clip(given.gain[i], -kHalfMax, kHalfMax));
    }
    return settings;
  }
};

// The two records of the vendor's byte string, which is little-endian like every target.
struct ParamsHeader {
  uint8_t format, csc, rbuv_swap, ax_swap, images, unused[3];
  int32_t width, height;
  int16_t matrix[3][3], unused_after_matrix[3];
  uint8_t output_bias[3], input_bias[3], unused_at_end[18];
};

struct ParamsOfImage {
  uint8_t crop, scale, padding, rotate, unused[4];
  int32_t left, top, width, height, scale_sizes[4];
  int32_t top_padding, bottom_padding, left_padding, right_padding;
  int16_t mean[4];
  Half minimum[4], gain[4];
  uint8_t unused_at_end[16];
};

static_assert(sizeof(ParamsHeader) == 64 && sizeof(ParamsOfImage) == 96, "the vendor's sizes");

struct DynamicSettings {
  const ParamsHeader* headers;   // [image]
  const ParamsOfImage* records;  // [image]
  const bool* is_valid;          // [image]: whether the string keeps every rule, and so may be followed

  static DynamicSettings of(const Call& call) {
    return {call.inputs[1].as<ParamsHeader>(), call.inputs[2].as<ParamsOfImage>(), call.inputs[3].as<bool>()};
  }

  DEVICE AippSettings of_image(int64_t image) const {
    AippSettings settings{};
    if (!is_valid[image]) {
      settings.padding_value = not_a_number();  // the crop is empty, so all is padding
      return settings;
    }
    const ParamsHeader& header = headers[image];
    const ParamsOfImage& record = records[image];
    settings.format = static_cast<Format>(header.format);
    settings.converts = true;  // with the switch off, by the identity
    settings.swaps_channels = header.rbuv_swap;
    settings.skips_first_byte = header.ax_swap;
    settings.source_height = header.height;
    settings.crop = record.crop ? Window{record.top, record.left, record.height, record.width}
                                : Window{0, 0, header.height, header.width};
    settings.top_padding = record.top_padding;
    settings.left_padding = record.left_padding;
    Arithmetic& held = settings.arithmetic;
    for (int i = 0; i < 3; ++i) {
      for (int j = 0; j < 3; ++j) held.matrix[i][j] = header.csc ? header.matrix[i][j] : 256 * (i == j);
      held.input_bias[i] = header.input_bias[i];
      held.output_bias[i] = header.output_bias[i];
      held.mean[i] = record.mean[i];
      held.minimum[i] = widen(record.minimum[i]);
      held.gain[i] = widen(record.gain[i]);
    }
    return settings;
  }
};

}  // namespace yolojax
