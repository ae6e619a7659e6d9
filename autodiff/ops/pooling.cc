// Max pooling. Input 0 of each op here is the images, which decide where the maxima are.
#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "autodiff/builtin_ops.h"
#include "autodiff/ops/loops.h"
#include "autodiff/ops/rule.h"
#include "autodiff/ops/window.h"

namespace gradpool::autodiff {
namespace {

SlidingWindow WindowOf(const OpCall& call) {
  return {DimsOfRank(call, 0, 4), HeightWidthOf(call.attributes, "ksize"), call.attributes};
}

Shape PooledShape(const OpCall& call) {
  const SlidingWindow window = WindowOf(call);
  return window.OutputShape(window.channels);
}

// The first maximum of one window, for all channels at once so that the comparisons vectorise.
template <typename T>
struct Maxima {
  // As wide as T, for the same reason.
  using Offset = std::conditional_t<sizeof(T) == sizeof(int32_t), int32_t, int64_t>;

  explicit Maxima(int64_t channels) : values(channels), offsets(channels) {}

  // `corner` is the first pixel of a block in an image whose rows are `pitch` elements apart.
  void Find(const T* corner, int64_t height, int64_t width, int64_t pitch) {
    const int64_t channels = std::ssize(values);
    T* __restrict best = values.data();
    Offset* __restrict where = offsets.data();
    std::fill_n(best, channels, -std::numeric_limits<T>::infinity());
    std::fill_n(where, channels, 0);
    for (int64_t y = 0; y < height; ++y) {
      for (int64_t x = 0; x < width; ++x) {
        const auto offset = static_cast<Offset>(y * pitch + x * channels);
        for (int64_t c = 0; c < channels; ++c) {
          const T value = corner[offset + c];
          const bool wins = (value > best[c]) | std::isnan(value);
          where[c] = wins ? offset : where[c];
          best[c] = wins ? value : best[c];
        }
      }
    }
  }

  std::vector<T> values;
  std::vector<Offset> offsets;  // Of each maximum's pixel, from the corner.
};

// Calls `visit(element of the output, element of the images that it is)` for every output.
template <typename T, typename Visit>
void ForEachMaximum(const OpCall& call, Visit visit) {
  if (call.inputs[0].tensor().size() == 0) return;
  const auto [batch, rows, columns, channels] = WindowOf(call);
  const int64_t pitch = columns.length * channels;
  if (rows.length * pitch > std::numeric_limits<typename Maxima<T>::Offset>::max()) {
    Fail("one image has %d elements, which is too many to pool", rows.length * pitch);
  }
  Maxima<T> maxima(channels);
  int64_t output = 0;
  for (int64_t image = 0; image < batch; ++image) {
    for (int64_t row = 0; row < rows.outputs; ++row) {
      for (int64_t column = 0; column < columns.outputs; ++column, output += channels) {
        const int64_t top = rows.Begin(row);
        const int64_t left = columns.Begin(column);
        const int64_t corner = (image * rows.length + top) * pitch + left * channels;
        maxima.Find(Elements<T>(call.inputs[0]) + corner, rows.End(row) - top,
                    columns.End(column) - left, pitch);
        for (int64_t c = 0; c < channels; ++c) visit(output + c, corner + maxima.offsets[c] + c);
      }
    }
  }
}

// Takes the elements of the last input that are where the maxima are.
void PickKernel(const OpCall& call, Outputs out) {
  VisitWideType(out[0].dtype(), [&]<typename T>(T) {
    const T* from = Elements<T>(call.inputs.back());
    T* to = Elements<T>(out[0]);
    ForEachMaximum<T>(call, [=](int64_t pooled, int64_t source) { to[pooled] = from[source]; });
  });
}

// Adds the elements of input 1 to where the maxima are.
Payload ScatterForward(const OpCall& call, const Type& type) {
  Tensor result = Tensor::Zeros(type.dtype, type.shape.dims());
  VisitWideType(type.dtype, [&]<typename T>(T) {
    const T* from = Elements<T>(call.inputs[1]);
    T* to = Elements<T>(result);
    ForEachMaximum<T>(call, [=](int64_t pooled, int64_t source) { to[source] += from[pooled]; });
  });
  return result;
}

template <size_t kInputs>
Types InferPick(const OpCall& call) {
  const DType dtype = ExpectInputs(call, kInputs, Accept::kFloats);
  Unify(call.inputs[0].shape(), call.inputs.back().shape(), "the shapes");
  return {{dtype, PooledShape(call)}};
}

Types InferScatter(const OpCall& call) {
  const DType dtype = ExpectInputs(call, 2, Accept::kFloats);
  Unify(call.inputs[1].shape(), PooledShape(call), "the shapes of the gradient and of the pooling");
  return {{dtype, call.inputs[0].shape()}};
}

// Only the last input gets a gradient.
Values GradientBy(const char* op, const Backward& b) {
  Values gradients(b.num_inputs());
  gradients.back() = Apply(op, {b.x(0), b.dy()}, b.attributes);
  return gradients;
}

Values PickGradient(const Backward& b) { return GradientBy("MaxPoolGrad", b); }
Values ScatterGradient(const Backward& b) { return GradientBy("MaxPoolGradGrad", b); }

}  // namespace

OpList PoolingOps() {
  return {
      {.name = "MaxPool",
       .attributes = {{"ksize"}, {"strides"}, {"padding"}},
       .infer = InferPick<1>,
       .kernel = PickKernel,
       .gradient = Rule(kKeepFirstInput, PickGradient)},
      {.name = "MaxPoolGrad",
       .attributes = {{"ksize"}, {"strides"}, {"padding"}},
       .infer = InferScatter,
       .forward = ScatterForward,
       .gradient = Rule(kKeepFirstInput, ScatterGradient)},
      {.name = "MaxPoolGradGrad",
       .attributes = {{"ksize"}, {"strides"}, {"padding"}},
       .infer = InferPick<2>,
       .kernel = PickKernel,
       .gradient = Rule(kKeepFirstInput, PickGradient)},
  };
}

Value MaxPool(const Value& x, HeightWidth window, HeightWidth strides, Padding padding) {
  Attributes attributes = WindowAttributes(strides, padding);
  attributes.Set("ksize", Ints{window[0], window[1]});
  return Apply("MaxPool", {x}, attributes);
}

}  // namespace gradpool::autodiff
