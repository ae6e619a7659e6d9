#include "model/engine/bundle.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "base/status.h"
#include "base/text/text.h"
#include "model/sizes.h"
#include "spec/validation.h"
#include "tensor/blocks.h"
#include "tensor/kernels.h"

namespace gradpool {
namespace {

using Role = Layout::Role;

// Lent terms wait for the step's own pass over memory, until there are this many.
constexpr size_t kMostTerms = 8;
// The finite check only reads, so it takes more of it to be worth waking a thread for.
constexpr size_t kCheckTaskElements = 8 * Blocks::kTaskElements;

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

Tensor& ValuesOf(Gradient& gradient) {
  auto* slices = std::get_if<IndexedSlices>(&gradient);
  return slices != nullptr ? slices->values : std::get<Tensor>(gradient);
}

// Calls `check(entry, gradient)` for each gradient, until one fails or its name is unknown.
template <typename Check>
absl::Status CheckEach(const Layout& layout, const Bundle& bundle, Check check) {
  size_t next = 0;
  for (const auto& [name, gradient] : bundle.gradients) {
    const size_t number = layout.NumberOf(name, next);
    if (number == layout.size()) return layout.Find(name).status();
    const absl::Status status = check(layout[number], gradient);
    if (!status.ok()) return layout[number].Blame(status);
    next = number + 1;
  }
  return absl::OkStatus();
}

// A lent push may also bring tensors in the server's own memory.
bool IsLent(const Bundle& bundle, const Tensor& values) {
  return bundle.is_lent && !values.IsExclusive();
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
  const size_t bytes = closed ? 0 : BundleKind::ByteSize(bundle);
  AddTerms(bundle);
  if (!closed) Settle(bytes);
}

void BundleSum::Keep(Bundle bundle, bool closed) {
  kept_bytes_ += BundleKind::ByteSize(bundle);
  std::string worker = bundle.worker;
  Bundle& kept = kept_.emplace(std::move(worker), std::move(bundle))->second;
  if (closed) return;
  for (auto& [name, gradient] : kept.gradients) {
    if (auto* slices = std::get_if<IndexedSlices>(&gradient)) MakeExclusive(slices->indices);
    Tensor& values = ValuesOf(gradient);
    if (IsLent(kept, values)) {
      kept_bytes_ -= values.byte_size();
    } else {
      MakeExclusive(values);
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
  size_t next = 0;
  for (auto& [name, gradient] : bundle.gradients) {
    const size_t number = layout_->NumberOf(name, next);
    next = number + 1;
    const Layout::Entry& entry = (*layout_)[number];
    GradientSum& sum = gradients_[number];
    if (entry.role == Role::kAssigned) {
      // Always a copy, since it becomes the variable and outlives the call.
      if (sum.empty()) sum.dense.Add(std::get<Tensor>(gradient).Clone(), 1);
      continue;
    }
    const double scale = entry.is_buffer() ? bundle.weight : bundle.weight * bundle.discount;
    const bool lent = IsLent(bundle, ValuesOf(gradient));
    if (auto* slices = std::get_if<IndexedSlices>(&gradient)) {
      if (sum.sparse.empty()) sparse_.push_back(number);
      sum.sparse.Add(std::move(*slices), scale, lent);
    } else {
      sum.dense.Add(std::get<Tensor>(std::move(gradient)), scale);
      if (!lent || sum.dense.num_terms() >= kMostTerms) unfolded_.push_back(&sum.dense);
    }
    sum.weight += bundle.weight;
  }
}

void BundleSum::Settle(size_t bundle_bytes) {
  size_t adoptable = 0;
  for (const DenseSum* dense : unfolded_) {
    if (dense->num_terms() == 1 && dense->CanFoldInPlace()) adoptable += dense->first().byte_size();
  }
  Fold(/*adopt=*/WorthKeeping(adoptable, bundle_bytes));
  for (const size_t number : sparse_) gradients_[number].sparse.Settle(*executor_);
}

void BundleSum::Fold(bool adopt) {
  Blocks blocks;
  size_t folding = 0;
  for (DenseSum* dense : unfolded_) {
    const bool alone = dense->num_terms() == 1;
    const bool in_place = (adopt || !alone) && dense->CanFoldInPlace();
    if (in_place && alone) continue;
    dense->BeginFold(in_place);
    blocks.Add(folding, dense->first().size());
    unfolded_[folding++] = dense;
  }
  unfolded_.resize(folding);
  blocks.Run(*executor_,
             [&](const auto& block) { unfolded_[block.item]->FoldRange(block.begin, block.end); });
  for (DenseSum* dense : unfolded_) dense->EndFold();
  unfolded_.clear();
}

void BundleSum::Forget(const std::string& buffer) {
  for (auto& [worker, bundle] : kept_) bundle.gradients.erase(buffer);
  if (!gradients_.empty()) gradients_[layout_->NumberOf(buffer)] = {};
}

size_t BundleSum::byte_size() const {
  size_t bytes = kept_bytes_ - std::min<uint64_t>(kept_bytes_, KeptPushBytes(layout_->spec()));
  for (const size_t number : sparse_) bytes += gradients_[number].sparse.byte_size();
  return bytes;
}

BundleSum::Totals BundleSum::Finish(bool steady) {
  for (auto& [worker, bundle] : kept_) AddTerms(bundle);
  if (steady) {
    unfolded_.clear();
    for (GradientSum& sum : gradients_) {
      if (!sum.dense.IsExclusive()) unfolded_.push_back(&sum.dense);
      if (!sum.sparse.empty()) sum.sparse.StartFrom(sum.sparse.Finish(*executor_));
    }
    Fold(/*adopt=*/true);
  }
  Totals totals = {std::move(gradients_), {.weight = weight_}};
  for (const auto& [name, mean] : metrics_) totals.summary.metrics[name] = mean.value / mean.weight;
  return totals;
}

CopiedSum BundleSum::Copy(bool is_whole_step) && {
  CopiedSum copied;
  for (auto& [worker, bundle] : kept_) {
    if (is_whole_step) {
      AddTerms(bundle);
      continue;
    }
    bundle.is_lent = false;
    for (auto& [name, gradient] : bundle.gradients) {
      if (auto* slices = std::get_if<IndexedSlices>(&gradient)) MakeExclusive(slices->indices);
      MakeExclusive(ValuesOf(gradient));
    }
    copied.kept.push_back(std::move(bundle));
  }
  unfolded_.clear();
  for (size_t number = 0; number < gradients_.size(); ++number) {
    DenseSum& dense = gradients_[number].dense;
    if ((*layout_)[number].role == Role::kAssigned) continue;
    if (dense.num_terms() > 1 || !dense.IsExclusive()) unfolded_.push_back(&dense);
  }
  Fold(/*adopt=*/true);
  for (GradientSum& sum : gradients_) {
    CopiedSum::Terms& terms = copied.gradients.emplace_back();
    terms.weight = sum.weight;
    if (!sum.dense.empty()) {
      terms.dense = sum.dense.first();
      terms.scale = sum.dense.terms().front().scale;
    }
    if (sum.sparse.empty()) continue;
    RowSum::Rows rows = sum.sparse.Finish(*executor_);
    terms.sparse = {std::move(rows.indices), std::move(rows.values)};
  }
  copied.weight = weight_;
  copied.metrics = std::move(metrics_);
  return copied;
}

void BundleSum::Add(CopiedSum copied) {
  for (Bundle& bundle : copied.kept) Keep(std::move(bundle), /*closed=*/true);
  weight_ += copied.weight;
  for (const auto& [name, mean] : copied.metrics) {
    metrics_[name].value += mean.value;
    metrics_[name].weight += mean.weight;
  }
  if (!copied.gradients.empty()) gradients_.resize(layout_->size());
  for (size_t number = 0; number < copied.gradients.size(); ++number) {
    CopiedSum::Terms& terms = copied.gradients[number];
    GradientSum& sum = gradients_[number];
    if ((*layout_)[number].role == Role::kAssigned) {
      if (terms.dense && sum.empty()) sum.dense.Add(terms.dense->Clone(), 1);
      continue;
    }
    sum.weight += terms.weight;
    if (terms.dense) sum.dense.Add(*std::move(terms.dense), terms.scale);
    if (sum.dense.num_terms() > 1) unfolded_.push_back(&sum.dense);
    if (terms.sparse && sum.sparse.empty()) {
      sparse_.push_back(number);
      sum.sparse.StartFrom({std::move(terms.sparse->indices), std::move(terms.sparse->values)});
    } else if (terms.sparse) {
      sum.sparse.Add(*std::move(terms.sparse), 1);
      sum.sparse.Settle(*executor_);
    }
  }
  Fold(/*adopt=*/true);
}

BundleKind::BundleKind(std::shared_ptr<const ModelSpec> spec, Executor& executor)
    : BundleKind(std::make_shared<const Layout>(std::move(spec)), executor) {}

BundleKind::BundleKind(std::shared_ptr<const Layout> layout, Executor& executor)
    : layout_(std::move(layout)), executor_(&executor) {}

absl::Status BundleKind::CheckType(const Bundle& bundle) const {
  GP_RETURN_IF_ERROR(ValidateWeighted(bundle.weight, bundle.metrics));
  return CheckEach(*layout_, bundle, [&](const Layout::Entry& entry, const auto& gradient) {
    return CheckKindAndType(entry, gradient, bundle.is_rounded);
  });
}

absl::StatusOr<Shape> BundleKind::Validate(Bundle& bundle) const {
  Blocks blocks(kCheckTaskElements);
  absl::InlinedVector<std::pair<const Layout::Entry*, const Tensor*>, 8> parts;
  parts.reserve(bundle.gradients.size());
  const auto check_and_note = [&](const Layout::Entry& entry, const auto& gradient) {
    const Tensor& values = ValuesOf(gradient);
    if (!values.is_outline() && bundle.weight != 0) blocks.Add(parts.size(), values.size());
    parts.emplace_back(&entry, &values);
    return CheckShape(entry, gradient);
  };
  GP_RETURN_IF_ERROR(CheckEach(*layout_, bundle, check_and_note));
  const double squares = blocks.Sum(*executor_, [&](const Blocks::Block& block) {
    const auto [entry, values] = parts[block.item];
    const std::byte* first = values->data() + block.begin * SizeOf(values->dtype());
    const size_t count = block.end - block.begin;
    if (!entry->is_buffer()) return kernels::RoughSquares(values->dtype(), first, count);
    return kernels::AllFinite(values->dtype(), first, count) ? 0.0 : HUGE_VAL;
  });
  const double weight = std::max(bundle.weight, 1.0);
  const bool is_harmless = squares * weight * weight < PushSize::kHarmlessSquares;
  bundle.size = {.squares = is_harmless ? squares : 0};
  if (is_harmless) return Shape{};
  for (const auto& [entry, values] : parts) {
    GP_RETURN_IF_ERROR(entry->Blame(CheckFinite(*values, "its gradient")));
    if (entry->is_buffer() || values->is_outline()) continue;
    bundle.size.Measure(*values, bundle.weight, *entry, layout_->spec());
  }
  if (!std::isnan(bundle.size.squares)) return Shape{};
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
