#include "autodiff/ops/window.h"

#include <limits>

#include "autodiff/fail.h"
#include "base/text/text.h"

namespace gradpool::autodiff {
namespace {

WindowAxis Slide(WindowAxis axis, bool padded) {
  const auto [length, window, stride] = std::array{axis.length, axis.window, axis.stride};
  if (window == 0) Fail("the window is empty");
  if (length == kUnknownDim || window == kUnknownDim) return axis;
  if (padded) {
    axis.outputs = (length + stride - 1) / stride;
    axis.padding = std::max<int64_t>((axis.outputs - 1) * stride + window - length, 0) / 2;
  } else {
    if (window > length) Fail("a window of %d does not fit in %d without padding", window, length);
    axis.outputs = (length - window) / stride + 1;
  }
  return axis;
}

}  // namespace

SlidingWindow::SlidingWindow(const Shape& images, HeightWidth window, const Attributes& attributes)
    : batch(images[0]), channels(images[3]) {
  const HeightWidth strides = HeightWidthOf(attributes, "strides");
  const auto& padding = attributes.Get<std::string>("padding");
  if (padding != "SAME" && padding != "VALID") {
    Fail("padding is %s, expected \"SAME\" or \"VALID\"", Quote(padding));
  }
  rows = Slide({images[1], window[0], strides[0]}, padding == "SAME");
  columns = Slide({images[2], window[1], strides[1]}, padding == "SAME");
}

HeightWidth HeightWidthOf(const Attributes& attributes, const char* name) {
  constexpr int64_t kLargest = std::numeric_limits<int32_t>::max();
  const Ints& pair = attributes.Get<Ints>(name);
  if (pair.size() != 2 || std::ranges::min(pair) < 1 || std::ranges::max(pair) > kLargest) {
    Fail("%s is %s, expected a height and a width from 1 to %d", name,
         ToString(Shape(pair.begin(), pair.end())), kLargest);
  }
  return {pair[0], pair[1]};
}

Attributes WindowAttributes(HeightWidth strides, Padding padding) {
  return {{"strides", Ints{strides[0], strides[1]}},
          {"padding", padding == Padding::kSame ? "SAME" : "VALID"}};
}

}  // namespace gradpool::autodiff
