// The Yolo operator's four ways from a cell's logits to its objectness and class probabilities.
#pragma once

#include "numbers.h"

namespace yolojax {

enum class Mode { kSigmoid = 1, kSoftmaxClasses, kRawObjectness, kJointSoftmax };

// A cell's fields, in the network's order.
enum Field { kX, kY, kWidth, kHeight, kObjectness, kFirstClass };

DEVICE bool couples_classes(Mode mode) {
  return mode == Mode::kSoftmaxClasses || mode == Mode::kJointSoftmax;
}

// In every mode but the joint softmax, objectness needs only its own logit.
DEVICE float lone_objectness(float logit, Mode mode) {
  return mode == Mode::kRawObjectness ? logit : sigmoid(logit);
}

// `Cell` gives `logit(field)`. Logits are read again, not kept: a thread's stack is too small for them.
template <class Cell>
class Probabilities {
 public:
  DEVICE Probabilities(Cell cell, int classes, Mode mode) : cell_(cell), mode_(mode) {
    if (!couples_classes(mode)) return;
    const int first = mode == Mode::kJointSoftmax ? kObjectness : kFirstClass, end = kFirstClass + classes;
    peak_ = cell.logit(first);
    for (int field = first + 1; field < end; ++field) peak_ = larger(peak_, cell.logit(field));
    for (int field = first; field < end; ++field) sum_ += exponential(cell.logit(field) - peak_);
  }

  DEVICE float objectness() const {
    if (mode_ == Mode::kJointSoftmax) return softmax(kObjectness);
    return lone_objectness(cell_.logit(kObjectness), mode_);
  }

  DEVICE float of_class(int label) const {
    return couples_classes(mode_) ? softmax(kFirstClass + label) : sigmoid(cell_.logit(kFirstClass + label));
  }

 private:
  DEVICE float softmax(int field) const { return exponential(cell_.logit(field) - peak_) / sum_; }

  Cell cell_;
  Mode mode_;
  float peak_ = 0, sum_ = 0;
};

}  // namespace yolojax
