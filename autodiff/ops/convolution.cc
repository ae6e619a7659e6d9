// Convolution as a matrix product: each output position's window is copied into a row, a "patch".
//
// The three ops are the three ways to solve for one of images, filter and output, so the gradients
// of each are the other two.
#include <algorithm>

#include "autodiff/builtin_ops.h"
#include "autodiff/ops/blas.h"
#include "autodiff/ops/loops.h"
#include "autodiff/ops/rule.h"
#include "autodiff/ops/window.h"

namespace gradpool::autodiff {
namespace {

// Which input of an op has each role. The one that it solves for is last, and only an outline.
struct Roles {
  size_t images;
  size_t filter;
  size_t output;
};
constexpr Roles kForward{.images = 0, .filter = 1};
constexpr Roles kForImages{.images = 2, .filter = 1, .output = 0};
constexpr Roles kForFilter{.images = 0, .filter = 2, .output = 1};

struct Geometry : SlidingWindow {
  Geometry(const OpCall& call, const Roles& roles)
      : Geometry(DimsOfRank(call, roles.images, 4), DimsOfRank(call, roles.filter, 4), call) {}
  Geometry(const Shape& images, const Shape& filter, const OpCall& call)
      : SlidingWindow(images, {filter[0], filter[1]}, call.attributes), depth(filter[3]) {
    Unify(channels, filter[2], "the channels of the images and of the filter");
  }

  int64_t patch_size() const { return rows.window * columns.window * channels; }

  int64_t depth;
};

// The patches of some consecutive output positions, counted across the batch.
template <typename T>
struct Patches {
  const Geometry& geometry;
  T* data;
  int64_t first;
  int64_t count;

  // Calls `visit(part of a patch, offset in the images, length)` for all that is not padding.
  template <typename Visit>
  void ForEachPart(Visit visit) const {
    const WindowAxis rows = geometry.rows;
    const WindowAxis columns = geometry.columns;
    const int64_t channels = geometry.channels;
    int64_t column = first % columns.outputs;
    int64_t row = first / columns.outputs % rows.outputs;
    int64_t image = first / columns.outputs / rows.outputs;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t left = columns.Begin(column);
      const int64_t length = (columns.End(column) - left) * channels;
      T* patch = data + i * geometry.patch_size() + (left - columns.Start(column)) * channels;
      for (int64_t y = rows.Begin(row); y < rows.End(row); ++y) {
        visit(patch + (y - rows.Start(row)) * columns.window * channels,
              ((image * rows.length + y) * columns.length + left) * channels, length);
      }
      if (++column < columns.outputs) continue;
      column = 0;
      if (++row < rows.outputs) continue;
      row = 0;
      ++image;
    }
  }

  void CopyFrom(const T* images) const {
    std::fill_n(data, count * geometry.patch_size(), 0);
    ForEachPart([&](T* part, int64_t at, int64_t size) { std::copy_n(images + at, size, part); });
  }

  void AddTo(T* images) const {
    ForEachPart([&](const T* part, int64_t at, int64_t size) {
      for (int64_t i = 0; i < size; ++i) images[at + i] += part[i];
    });
  }
};

// Calls `visit(patches)` for all output positions, with as many at a time as stay in the cache.
template <typename Visit>
void ForEachBlock(const Geometry& geometry, DType dtype, Visit visit) {
  constexpr int64_t kBlockElements = 48 << 10;
  constexpr int64_t kFewestPatches = 64;
  if (geometry.patch_size() == 0 || geometry.depth == 0) return;
  const int64_t total = geometry.batch * geometry.rows.outputs * geometry.columns.outputs;
  const int64_t block =
      std::min(total, std::max(kFewestPatches, kBlockElements / geometry.patch_size()));
  OrThrow(ByteSize(dtype, {block, geometry.patch_size()}));
  Tensor scratch = Tensor::Uninitialized(dtype, {block, geometry.patch_size()});
  VisitWideType(dtype, [&]<typename T>(T) {
    for (int64_t first = 0; first < total; first += block) {
      visit(Patches<T>{geometry, Elements<T>(scratch), first, std::min(block, total - first)});
    }
  });
}

Types InferForward(const OpCall& call) {
  const DType dtype = ExpectInputs(call, 2, Accept::kFloats);
  const Geometry geometry(call, kForward);
  return {{dtype, geometry.OutputShape(geometry.depth)}};
}

template <const Roles& kRoles>
Types InferSolved(const OpCall& call) {
  const DType dtype = ExpectInputs(call, 3, Accept::kFloats);
  const Geometry geometry(call, kRoles);
  Unify(call.inputs[kRoles.output].shape(), geometry.OutputShape(geometry.depth),
        "the shapes of the gradient and of the convolution");
  return {{dtype, call.inputs[2].shape()}};
}

Payload Convolve(const OpCall& call, const Type& type) {
  const Geometry g(call, kForward);
  if (g.patch_size() == 0) return Tensor::Zeros(type.dtype, type.shape.dims());
  Tensor output = Tensor::Uninitialized(type.dtype, type.shape.dims());
  ForEachBlock(g, type.dtype, [&]<typename T>(const Patches<T>& patches) {
    patches.CopyFrom(Elements<T>(call.inputs[kForward.images]));
    Multiply({patches.count, g.patch_size(), g.depth}, patches.data,
             Elements<T>(call.inputs[kForward.filter]),
             Elements<T>(output) + patches.first * g.depth);
  });
  return output;
}

Payload SolveForImages(const OpCall& call, const Type& type) {
  const Geometry g(call, kForImages);
  Tensor images = Tensor::Zeros(type.dtype, type.shape.dims());
  ForEachBlock(g, type.dtype, [&]<typename T>(const Patches<T>& patches) {
    Multiply({.m = patches.count, .k = g.depth, .n = g.patch_size(), .transpose_b = true},
             Elements<T>(call.inputs[kForImages.output]) + patches.first * g.depth,
             Elements<T>(call.inputs[kForImages.filter]), patches.data);
    patches.AddTo(Elements<T>(images));
  });
  return images;
}

Payload SolveForFilter(const OpCall& call, const Type& type) {
  const Geometry g(call, kForFilter);
  Tensor filter = Tensor::Zeros(type.dtype, type.shape.dims());
  ForEachBlock(g, type.dtype, [&]<typename T>(const Patches<T>& patches) {
    patches.CopyFrom(Elements<T>(call.inputs[kForFilter.images]));
    const Product product{.m = g.patch_size(),
                          .k = patches.count,
                          .n = g.depth,
                          .transpose_a = true,
                          .accumulate = true};
    Multiply(product, patches.data,
             Elements<T>(call.inputs[kForFilter.output]) + patches.first * g.depth,
             Elements<T>(filter));
  });
  return filter;
}

// Each gives the gradient of input `i`, if it is needed, from the values in the other two roles.
Value OutputRole(const Backward& b, size_t i, const Value& images, const Value& filter) {
  return b.needs(i) ? Apply("Conv2D", {images, filter}, b.attributes) : Value();
}

Value ImagesRole(const Backward& b, size_t i, const Value& output, const Value& filter) {
  return b.needs(i) ? Apply("Conv2DImagesGrad", {output, filter, b.like(i)}, b.attributes)
                    : Value();
}

Value FilterRole(const Backward& b, size_t i, const Value& images, const Value& output) {
  return b.needs(i) ? Apply("Conv2DFilterGrad", {images, output, b.like(i)}, b.attributes)
                    : Value();
}

Values ForwardGradient(const Backward& b) {
  const Value output = b.dy();
  return {ImagesRole(b, 0, output, b.x(1)), FilterRole(b, 1, b.x(0), output)};
}

Values ForImagesGradient(const Backward& b) {
  const Value images = b.dy();
  return {OutputRole(b, 0, images, b.x(1)), FilterRole(b, 1, images, b.x(0))};
}

Values ForFilterGradient(const Backward& b) {
  const Value filter = b.dy();
  return {ImagesRole(b, 0, b.x(1), filter), OutputRole(b, 1, b.x(0), filter)};
}

}  // namespace

OpList ConvolutionOps() {
  return {
      {.name = "Conv2D",
       .attributes = {{"strides"}, {"padding"}},
       .infer = InferForward,
       .forward = Convolve,
       .gradient = Rule(kKeepInputs, ForwardGradient)},
      {.name = "Conv2DImagesGrad",
       .attributes = {{"strides"}, {"padding"}},
       .infer = InferSolved<kForImages>,
       .forward = SolveForImages,
       .first_outline = 2,
       .gradient = Rule(kKeepInputs, ForImagesGradient)},
      {.name = "Conv2DFilterGrad",
       .attributes = {{"strides"}, {"padding"}},
       .infer = InferSolved<kForFilter>,
       .forward = SolveForFilter,
       .first_outline = 2,
       .gradient = Rule(kKeepInputs, ForFilterGradient)},
  };
}

Value Conv2D(const Value& x, const Value& filter, HeightWidth strides, Padding padding) {
  return Apply("Conv2D", {x, filter}, WindowAttributes(strides, padding));
}

}  // namespace gradpool::autodiff
