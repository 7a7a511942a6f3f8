// Aipp: swap, crop, convert colour, normalise and pad.
#pragma once

#include "aipp_settings.h"

namespace yolojax {

struct Colour {
  float channels[3];
};

DEVICE float as_byte(uint8_t pixel) { return pixel; }
DEVICE float as_byte(float pixel) { return rintf(clip(pixel, 0, 255)); }

// Float32 features are the float16 ones, widened.
DEVICE void store_feature(float x, float& place) { place = round_to_half(x); }
DEVICE void store_feature(float x, Half& place) { place = to_half(x); }
DEVICE void store_feature(float x, uint8_t& place) { place = is_nan(x) ? 0 : static_cast<uint8_t>(x); }

// The input biases stay with the stored bytes, so they come off before the swap.
DEVICE Colour swap_and_convert(Colour stored, const AippSettings& settings) {
  const Arithmetic& held = settings.arithmetic;
  const bool is_nv12 = settings.format == Format::kNv12;
  float* in = stored.channels;
  if (settings.converts && is_nv12) {
    for (int i = 0; i < 3; ++i) in[i] -= held.input_bias[i];
  }
  if (settings.swaps_channels && settings.format != Format::kGrey) {
    stored = is_nv12 ? Colour{{in[0], in[2], in[1]}} : Colour{{in[2], in[1], in[0]}};
  }
  if (!settings.converts) return stored;
  Colour converted;
  for (int i = 0; i < 3; ++i) {
    const float sum = held.matrix[i][0] * in[0] + held.matrix[i][1] * in[1] + held.matrix[i][2] * in[2];
    converted.channels[i] = clip(floorf((sum + 128) / 256) + (is_nv12 ? 0 : held.output_bias[i]), 0, 255);
  }
  return converted;
}

// A task is a band of one image's output rows, and a thread takes a pixel at a time.
template <class Settings, class Pixel, class Feature>
struct Aipp {
  static constexpr int kBand = 8;
  static constexpr bool kNormalises = sizeof(Feature) > 1;

  Settings source;
  const Pixel* images;  // [image][row][column][byte]
  int stored_rows, stored_columns, depth;
  Feature* features;
  int height, width, bands;
  bool channels_last;

  using Shared = Nothing;

  DEVICE void run(int64_t task, Shared&) const {
    const int64_t image = task / bands, area = static_cast<int64_t>(height) * width;
    const int64_t pixel_stride = channels_last ? 3 : 1, channel_stride = channels_last ? 1 : area;
    const AippSettings settings = source.of_image(image);
    const Pixel* pixels = images + image * stored_rows * stored_columns * depth;
    const int first = static_cast<int>(task % bands) * kBand;
    for (int row = first; row < at_most(first + kBand, height); ++row) {
      Feature* line = features + image * 3 * area + row * pixel_stride * width;
      for (int column = thread_index(); column < width; column += block_size()) {
        const Colour colour = feature_at(pixels, row, column, settings);
        for (int i = 0; i < 3; ++i) {
          store_feature(colour.channels[i], line[column * pixel_stride + i * channel_stride]);
        }
      }
    }
  }

  DEVICE Colour feature_at(const Pixel* pixels, int row, int column, const AippSettings& settings) const {
    const Window crop = settings.crop;
    row -= settings.top_padding;
    column -= settings.left_padding;
    if (row < 0 || row >= crop.height || column < 0 || column >= crop.width) {
      return {{settings.padding_value, settings.padding_value, settings.padding_value}};
    }
    Colour colour =
        swap_and_convert(stored_at(pixels, crop.top + row, crop.left + column, settings), settings);
    const Arithmetic& held = settings.arithmetic;
    for (int i = 0; kNormalises && i < 3; ++i) {
      // The device rounds after each operation. The first is exact, and storing rounds the last.
      colour.channels[i] = round_to_half(colour.channels[i] - held.mean[i] - held.minimum[i]) * held.gain[i];
    }
    return colour;
  }

  DEVICE Colour stored_at(const Pixel* pixels, int row, int column, const AippSettings& settings) const {
    const Pixel* first = pixels + (row * stored_columns + column) * depth + settings.skips_first_byte;
    if (settings.format == Format::kGrey) return {{as_byte(first[0]), 0, 0}};
    if (settings.format != Format::kNv12) return {{as_byte(first[0]), as_byte(first[1]), as_byte(first[2])}};
    const Pixel* chroma = pixels + (settings.source_height + row / 2) * stored_columns + column / 2 * 2;
    return {{as_byte(first[0]), as_byte(chroma[0]), as_byte(chroma[1])}};
  }
};

template <class Pixel, class Feature, class Settings>
void launch_aipp_between(const Call& call, const Settings& settings) {
  using Kernel = Aipp<Settings, Pixel, Feature>;
  const Buffer &images = call.inputs[0], &features = call.outputs[0];
  const bool channels_last = call.is_on("channels_last");
  const int height = features.side(channels_last ? 1 : 2), width = features.side(channels_last ? 2 : 3);
  const int bands = (height + Kernel::kBand - 1) / Kernel::kBand;
  queue(call, bands,
        Kernel{settings, images.as<Pixel>(), images.side(1), images.side(2), images.side(3),
               features.as<Feature>(), height, width, bands, channels_last});
}

template <class Pixel, class Settings>
void launch_aipp_from(const Call& call, const Settings& settings) {
  if (call.outputs[0].type == Type::kUint8) return launch_aipp_between<Pixel, uint8_t>(call, settings);
  if (call.outputs[0].type == Type::kFloat16) return launch_aipp_between<Pixel, Half>(call, settings);
  launch_aipp_between<Pixel, float>(call, settings);
}

template <class Settings>
void launch_aipp(const Call& call, const Settings& settings) {
  if (call.inputs[0].type == Type::kUint8) return launch_aipp_from<uint8_t>(call, settings);
  launch_aipp_from<float>(call, settings);
}

}  // namespace yolojax
