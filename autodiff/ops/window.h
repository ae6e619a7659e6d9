// A window that slides over images [n, height, width, channels], as in convolution and pooling.
#pragma once

#include <algorithm>
#include <cstdint>

#include "gradpool/autodiff/attributes.h"
#include "gradpool/autodiff/ops.h"

namespace gradpool::autodiff {

// The window's way along one axis. While tracing, `length`, `window` and `outputs` may be unknown.
struct WindowAxis {
  int64_t length;
  int64_t window;
  int64_t stride;
  int64_t outputs = kUnknownDim;
  int64_t padding = 0;  // In front.

  // Where the window of an output starts, which may be in the padding.
  int64_t Start(int64_t output) const { return output * stride - padding; }
  // The part of that window which is in the image. It is never empty.
  int64_t Begin(int64_t output) const { return std::max<int64_t>(Start(output), 0); }
  int64_t End(int64_t output) const { return std::min(Start(output) + window, length); }
};

struct SlidingWindow {
  // Reads "strides" and "padding". Throws if they are wrong, or the window does not fit.
  SlidingWindow(const Shape& images, HeightWidth window, const Attributes& attributes);

  Shape OutputShape(int64_t depth) const { return {batch, rows.outputs, columns.outputs, depth}; }

  int64_t batch;
  WindowAxis rows;
  WindowAxis columns;
  int64_t channels;
};

// An attribute that holds a height and a width, both positive.
HeightWidth HeightWidthOf(const Attributes& attributes, const char* name);

Attributes WindowAttributes(HeightWidth strides, Padding padding);

}  // namespace gradpool::autodiff
