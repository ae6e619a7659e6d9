#include "model/bundle.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "base/status.h"
#include "base/text.h"
#include "model/sizes.h"
#include "spec/validation.h"
#include "tensor/blocks.h"
#include "tensor/kernels.h"

namespace gradpool {
namespace {

using Role = Layout::Role;

// Weights scale float32 gradients, so they and their sum must be well within its range.
constexpr double kLeastWeight = 1e-30;
constexpr double kGreatestWeight = 1e30;

const Tensor& ValuesOf(const Gradient& gradient) {
  const auto* slices = std::get_if<IndexedSlices>(&gradient);
  return slices != nullptr ? slices->values : std::get<Tensor>(gradient);
}

absl::Status CheckKindAndType(const Layout::Entry& entry, const Gradient& gradient,
                              bool is_rounded) {
  const bool dense = std::holds_alternative<Tensor>(gradient);
  if (dense && entry.role == Role::kTable) {
    return InvalidArgument("its gradient must be slices, not the tensor %s",
                           Describe(ValuesOf(gradient)));
  }
  if (!dense && (entry.is_buffer() || entry.shape.empty())) {
    return InvalidArgument("it is a %s, and takes a whole tensor, not slices",
                           entry.is_buffer() ? "buffer" : "scalar");
  }
  const DType dtype = ValuesOf(gradient).dtype();
  if (entry.Takes(dtype)) return absl::OkStatus();
  if (is_rounded && entry.dtype == DType::kFloat32 && SizeOf(dtype) == 2) return absl::OkStatus();
  return InvalidArgument("its gradient is %s, and must be %s%s", DTypeName(dtype),
                         DTypeName(entry.dtype), SizeOf(entry.dtype) == 2 ? " or float32" : "");
}

absl::Status CheckSlices(const Layout::Entry& entry, const IndexedSlices& slices) {
  GP_RETURN_IF_ERROR(CheckRowPerIndex(slices));
  const Shape wanted = entry.ShapeOfRows(slices.indices.size());
  if (slices.values.shape() != wanted) {
    return InvalidArgument("its slices' values have shape %s, and must have shape %s",
                           ToString(slices.values.shape()), ToString(wanted));
  }
  if (slices.dense_shape && !PartialShape(entry.shape).Admits(*slices.dense_shape) &&
      *slices.dense_shape != entry.ShapeOfRows(kUnknownDim)) {
    return InvalidArgument("its slices have dense_shape %s, but it has shape %s",
                           ToString(*slices.dense_shape), ToString(PartialShape(entry.shape)));
  }
  if (entry.role == Role::kTable) return absl::OkStatus();
  return CheckIndices(slices.indices, entry.shape.front());
}

absl::Status CheckShape(const Layout::Entry& entry, const Gradient& gradient) {
  if (const auto* slices = std::get_if<IndexedSlices>(&gradient))
    return CheckSlices(entry, *slices);
  const Shape& shape = std::get<Tensor>(gradient).shape();
  if (shape == entry.shape) return absl::OkStatus();
  return InvalidArgument("its gradient has shape %s, and must have shape %s", ToString(shape),
                         ToString(entry.shape));
}

void Own(Tensor& tensor) {
  if (!tensor.IsExclusive()) tensor = tensor.Clone();
}

}  // namespace

uint64_t DensePushBytes(const ModelSpec& spec) {
  uint64_t bytes = 0;
  for (const auto& [name, value] : spec.variables) bytes = SaturatingAdd(bytes, value.byte_size());
  return bytes;
}

uint64_t KeptPushBytes(const ModelSpec& spec) {
  if (!spec.deterministic) return 0;
  const Settings& settings = spec.settings;
  const int64_t pushes =
      settings.quorum.value_or(std::max(settings.start_quorum, settings.min_quorum));
  return SaturatingMultiply(DensePushBytes(spec), pushes);
}

BundleSum::BundleSum(std::shared_ptr<const Layout> layout, Executor& executor)
    : layout_(std::move(layout)), executor_(&executor) {}

void BundleSum::Add(Bundle bundle, bool closed) {
  if (bundle.weight == 0) return;
  if (layout_->spec().deterministic) return Keep(std::move(bundle), closed);
  const size_t bytes = BundleKind::ByteSize(bundle);
  AddTerms(bundle);
  if (!closed) Settle(bytes);
}

void BundleSum::Keep(Bundle bundle, bool closed) {
  kept_bytes_ += BundleKind::ByteSize(bundle);
  std::string worker = bundle.worker;
  Bundle& kept = kept_.emplace(std::move(worker), std::move(bundle))->second;
  if (closed) return;
  for (auto& [name, gradient] : kept.gradients) {
    if (auto* slices = std::get_if<IndexedSlices>(&gradient)) {
      Own(slices->indices);
      Own(slices->values);
    } else {
      Own(std::get<Tensor>(gradient));
    }
  }
}

void BundleSum::AddTerms(Bundle& bundle) {
  weight_ += bundle.weight;
  for (const auto& [name, value] : bundle.metrics) {
    Mean& mean = metrics_[name];
    mean.value += value * bundle.weight;
    mean.weight += bundle.weight;
  }
  gradients_.resize(layout_->size());
  for (auto& [name, gradient] : bundle.gradients) {
    const size_t number = layout_->NumberOf(name);
    const Layout::Entry& entry = (*layout_)[number];
    GradientSum& sum = gradients_[number];
    if (entry.role == Role::kAssigned) {
      // Always a copy, since it becomes the variable and outlives the call.
      if (sum.empty()) sum.dense.Add(std::get<Tensor>(gradient).Clone(), 1);
      continue;
    }
    const double scale = entry.is_buffer() ? bundle.weight : bundle.weight * bundle.discount;
    if (auto* slices = std::get_if<IndexedSlices>(&gradient)) {
      sum.sparse.Add(std::move(*slices), scale);
    } else {
      sum.dense.Add(std::get<Tensor>(std::move(gradient)), scale);
      new_dense_.push_back(number);
    }
    sum.weight += bundle.weight;
  }
}

void BundleSum::Settle(size_t bundle_bytes) {
  size_t adoptable = 0;
  for (const size_t number : new_dense_) {
    const DenseSum& dense = gradients_[number].dense;
    if (dense.num_terms() == 1 && dense.CanFoldInPlace()) adoptable += dense.first().byte_size();
  }
  const bool adopt = WorthKeeping(adoptable, bundle_bytes);

  Blocks blocks;
  absl::InlinedVector<DenseSum*, 8> folding;
  for (const size_t number : new_dense_) {
    DenseSum& dense = gradients_[number].dense;
    const bool alone = dense.num_terms() == 1;
    const bool in_place = dense.CanFoldInPlace() && (adopt || !alone);
    if (in_place && alone) continue;
    dense.BeginFold(in_place);
    blocks.Add(folding.size(), dense.first().size());
    folding.push_back(&dense);
  }
  blocks.Run(*executor_,
             [&](const auto& block) { folding[block.item]->FoldRange(block.begin, block.end); });
  for (DenseSum* dense : folding) dense->EndFold();
  new_dense_.clear();
  for (GradientSum& sum : gradients_) sum.sparse.Settle(*executor_);
}

size_t BundleSum::byte_size() const {
  size_t bytes = kept_bytes_ - std::min<uint64_t>(kept_bytes_, KeptPushBytes(layout_->spec()));
  for (const GradientSum& sum : gradients_) bytes += sum.sparse.byte_size();
  return bytes;
}

BundleSum::Totals BundleSum::Finish() {
  for (auto& [worker, bundle] : kept_) AddTerms(bundle);
  Totals totals = {std::move(gradients_), {.weight = weight_}};
  for (const auto& [name, mean] : metrics_) totals.summary.metrics[name] = mean.value / mean.weight;
  return totals;
}

BundleKind::BundleKind(std::shared_ptr<const ModelSpec> spec, Executor& executor)
    : layout_(std::make_shared<Layout>(std::move(spec))), executor_(&executor) {}

absl::Status BundleKind::CheckType(const Bundle& bundle) const {
  if (bundle.weight != 0 && !(bundle.weight >= kLeastWeight && bundle.weight <= kGreatestWeight)) {
    return InvalidArgument("weight is %g, and must be 0, or %g to %g", bundle.weight, kLeastWeight,
                           kGreatestWeight);
  }
  for (const auto& [name, value] : bundle.metrics) {
    GP_RETURN_IF_ERROR(ValidateName(name, "a metric's name"));
    if (!std::isfinite(value)) {
      return InvalidArgument("metric %s is %g, and must be finite", Quote(name), value);
    }
  }
  for (const auto& [name, gradient] : bundle.gradients) {
    GP_ASSIGN_OR_RETURN(const Layout::Entry* entry, layout_->Find(name));
    GP_RETURN_IF_ERROR(entry->Blame(CheckKindAndType(*entry, gradient, bundle.is_rounded)));
  }
  return absl::OkStatus();
}

absl::StatusOr<Shape> BundleKind::Validate(const Bundle& bundle) const {
  Blocks blocks;
  absl::InlinedVector<std::pair<const Layout::Entry*, const Tensor*>, 8> parts;
  for (const auto& [name, gradient] : bundle.gradients) {
    GP_ASSIGN_OR_RETURN(const Layout::Entry* entry, layout_->Find(name));
    GP_RETURN_IF_ERROR(entry->Blame(CheckShape(*entry, gradient)));
    const Tensor& values = ValuesOf(gradient);
    if (!values.is_outline()) blocks.Add(parts.size(), values.size());
    parts.emplace_back(entry, &values);
  }
  const double bad_blocks = blocks.Sum(*executor_, [&](const Blocks::Block& block) {
    const Tensor& values = *parts[block.item].second;
    const std::byte* first = values.data() + block.begin * SizeOf(values.dtype());
    return kernels::AllFinite(values.dtype(), first, block.end - block.begin) ? 0.0 : 1.0;
  });
  if (bad_blocks == 0) return Shape{};
  for (const auto& [entry, values] : parts) {
    GP_RETURN_IF_ERROR(entry->Blame(CheckFinite(*values, "its gradient")));
  }
  return InvalidArgument("a gradient was written to while it was being checked");
}

BundleSum BundleKind::NewSum() const { return {layout_, *executor_}; }

size_t BundleKind::ByteSize(const Bundle& bundle) {
  size_t bytes = 0;
  for (const auto& [name, gradient] : bundle.gradients) {
    bytes += ValuesOf(gradient).byte_size();
    if (const auto* slices = std::get_if<IndexedSlices>(&gradient)) {
      bytes += slices->indices.byte_size();
    }
  }
  return bytes;
}

}  // namespace gradpool
