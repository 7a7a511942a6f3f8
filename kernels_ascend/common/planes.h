// The layout between the Yolo operator and the detection operator.
#pragma once

#include "activations.h"
#include "queue.h"

namespace yolojax {

template <class Real>
struct Planes {
  Real* coord;    // [image][x, y, h, w][anchor][place], padded to `padded_area`
  Real* obj;      // [image][cell], padded to `padded_cells`; a cell is anchor · area + place
  Real* classes;  // [image][class][cell], padded alike
  int anchors, class_count, padded_area, padded_cells;

  static Planes of(const Buffer* arrays) {
    return {arrays[0].as<Real>(), arrays[1].as<Real>(), arrays[2].as<Real>(), arrays[0].side(1) / 4,
            arrays[2].side(1),    arrays[0].side(2),    arrays[2].side(2)};
  }

  DEVICE Real& offset(int64_t image, int field, int anchor, int place) const {
    const int plane = field == kWidth ? 3 : field == kHeight ? 2 : field;
    return coord[((image * 4 + plane) * anchors + anchor) * padded_area + place];
  }

  DEVICE Real& objectness(int64_t image, int cell) const { return obj[image * padded_cells + cell]; }

  DEVICE Real& probability(int64_t image, int label, int cell) const {
    return classes[(image * class_count + label) * padded_cells + cell];
  }
};

}  // namespace yolojax
