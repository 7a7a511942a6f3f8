// YoloV3DetectionOutput: the Yolo operator's planes to boxes.
#pragma once

#include "../common/planes.h"
#include "../common/suppression.h"

namespace yolojax {

template <class Real>
struct PlanesHead {
  Planes<Real> planes;

  using Shared = Nothing;

  struct Reader {
    Planes<Real> planes;
    int64_t image;
    int anchor, first_cell;
    float threshold;

    DEVICE float objectness(int place) const { return widen(planes.objectness(image, first_cell + place)); }
    DEVICE bool passes(int place) const { return objectness(place) > threshold; }
    DEVICE float offset(int field, int place) const {
      return widen(planes.offset(image, field, anchor, place));
    }

    DEVICE Offsets offsets(int place) const {
      return {offset(kX, place), offset(kY, place), size_in_anchors(offset(kWidth, place)),
              size_in_anchors(offset(kHeight, place))};
    }

    DEVICE void score_classes(int place, float objectness, float* scores, int64_t stride) const {
      for (int label = 0; label < planes.class_count; ++label) {
        scores[label * stride] = objectness * widen(planes.probability(image, label, first_cell + place));
      }
    }
  };

  DEVICE Reader open(int64_t image, int anchor, Grid grid, float threshold, Shared&) const {
    return {planes, image, anchor, anchor * grid.area(), threshold};
  }
};

inline void launch_detection_output(const Call& call) {
  for (const HeadOfCall& head : heads_of(call)) {
    if (head.arrays[0].type == Type::kFloat16) {
      launch_collect(call, head, PlanesHead<Half>{Planes<Half>::of(head.arrays)});
    } else {
      launch_collect(call, head, PlanesHead<float>{Planes<float>::of(head.arrays)});
    }
  }
  launch_suppress(call);
  launch_join(call);
}

}  // namespace yolojax
