#include "client/steady_sum.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "base/status.h"
#include "base/text/text.h"
#include "client/pushes.h"
#include "spec/forms.h"
#include "spec/validation.h"
#include "tensor/kernels.h"

namespace gradpool::client {
namespace {

// What the server would refuse must not get into the sum, where it would spoil the other batches.
absl::Status CheckTerm(const Handle& handle, const std::string& name, const Gradient& gradient) {
  const ModelSpec& spec = handle.spec;
  const auto table = spec.tables.find(name);
  const bool is_table = table != spec.tables.end();
  if (!is_table && !spec.variables.contains(name))
    return InvalidArgument("there is none of that name; there are %s", QuoteKeys(spec.variables));
  const DType dtype = is_table ? table->second.dtype : spec.variables.at(name).dtype();
  Shape shape = is_table ? Shape{kUnknownDim, table->second.dim} : spec.variables.at(name).shape();

  const auto* slices = std::get_if<IndexedSlices>(&gradient);
  if (slices == nullptr ? is_table : shape.empty() || spec.buffers.contains(name))
    return InvalidArgument("its gradient must be %s", is_table ? "slices" : "a whole tensor");
  if (slices != nullptr) {
    const Tensor& indices = slices->indices;
    const auto is_outside = [&](int64_t row) { return row < 0 || row >= shape.front(); };
    if (indices.dtype() != DType::kInt64 || indices.rank() != 1 || indices.is_outline() ||
        (!is_table && std::ranges::any_of(indices.values<int64_t>(), is_outside))) {
      return InvalidArgument("its slices' indices must be int64 of rank 1, and name its rows");
    }
    shape.front() = indices.size();
  }
  const Tensor& values = slices != nullptr ? slices->values : std::get<Tensor>(gradient);
  const bool is_widened = SizeOf(dtype) == 2 && values.dtype() == DType::kFloat32;
  const bool is_rounded = dtype == DType::kFloat32 && !spec.buffers.contains(name) &&
                          values.dtype() == handle.connection->compression().round_to;
  if (values.shape() != shape || (values.dtype() != dtype && !is_widened && !is_rounded) ||
      values.is_outline()) {
    return InvalidArgument("its gradient is %s, and must be %s%s", Describe(values),
                           DTypeName(dtype), ToString(shape));
  }
  if (kernels::AllFinite(values.dtype(), values.data(), values.size())) return absl::OkStatus();
  return InvalidArgument("its gradient holds NaN or infinity");
}

absl::Status CheckBatch(const Handle& handle, const NamedGradients& gradients,
                        const PushOptions& options) {
  GP_RETURN_IF_ERROR(ValidateWeighted(options.weight, options.metrics));
  if (!options.deposits.empty())
    return absl::UnimplementedError("with a target_weight, gradients are summed and not deposited");
  if (options.weight == 0) return absl::OkStatus();
  for (const auto& [name, gradient] : gradients) {
    if (const absl::Status status = CheckTerm(handle, name, gradient); !status.ok())
      return WithContext(
          status, (handle.spec.tables.contains(name) ? "table " : "variable ") + Quote(name));
  }
  return ValidateExtras(options.extras);
}

// `sum` is of the wide type of `term`.
void AddScaled(const Tensor& term, double scale, Tensor sum) {
  VisitWideType(term.dtype(), [&]<typename T>(T) {
    kernels::Accumulate(term.dtype(), term.data(), static_cast<T>(scale), sum.mutable_values<T>());
  });
}

void DivideBy(double divisor, Tensor& sum) {
  VisitWideType(sum.dtype(), [&]<typename T>(T) {
    kernels::Divide(sum.mutable_values<T>(), static_cast<T>(divisor));
  });
}

Tensor Concatenate(const std::vector<IndexedSlices>& slices, Tensor IndexedSlices::* part) {
  Shape shape = (slices.front().*part).shape();
  shape.front() = 0;
  for (const IndexedSlices& some : slices) shape.front() += some.indices.size();
  Tensor all = Tensor::Uninitialized((slices.front().*part).dtype(), std::move(shape));
  std::byte* next = all.mutable_data();
  for (const IndexedSlices& some : slices)
    next = std::copy_n((some.*part).data(), (some.*part).byte_size(), next);
  return all;
}

void Override(const HyperparametersByGroup& later, HyperparametersByGroup& values) {
  for (const auto& [group, named] : later) {
    for (const auto& [name, value] : named) values[group][name] = value;
  }
}

}  // namespace

void SteadySum::Sum::Add(const ModelSpec& spec, const NamedGradients& gradients,
                         const PushOptions& push) {
  Override(push.hyperparameters, options.hyperparameters);
  Override(push.scheduled, options.scheduled);
  if (push.weight == 0) return;
  for (const auto& [name, extra] : push.extras) options.extras[name] = extra;
  options.weight += push.weight;
  for (const auto& [name, value] : push.metrics) {
    double& mean = options.metrics[name];
    mean += (value - mean) * push.weight / (metric_weights[name] += push.weight);
  }
  const auto zeros_like = [](const Tensor& term) {
    return Tensor::Zeros(WideType(term.dtype()), term.shape());
  };
  for (const auto& [name, gradient] : gradients) {
    if (spec.buffers.contains(name)) {
      buffers[name] = std::get<Tensor>(gradient).Clone();
    } else if (const auto* slices = std::get_if<IndexedSlices>(&gradient)) {
      terms[name].slices.push_back({slices->indices.Clone(), zeros_like(slices->values)});
      AddScaled(slices->values, push.weight, terms[name].slices.back().values);
    } else {
      std::optional<Tensor>& dense = terms[name].dense;
      if (!dense) dense = zeros_like(std::get<Tensor>(gradient));
      AddScaled(std::get<Tensor>(gradient), push.weight, *dense);
    }
  }
}

NamedGradients SteadySum::Sum::Finish() {
  NamedGradients means(buffers.begin(), buffers.end());
  for (auto& [name, sum] : terms) {
    if (!sum.dense) {
      IndexedSlices all = {Concatenate(sum.slices, &IndexedSlices::indices),
                           Concatenate(sum.slices, &IndexedSlices::values)};
      DivideBy(options.weight, all.values);
      means[name] = std::move(all);
      continue;
    }
    for (const IndexedSlices& slices : sum.slices) {
      for (int64_t i = 0; i < slices.indices.size(); ++i) {
        const int64_t row = slices.indices.values<int64_t>()[i];
        AddScaled(slices.values.Rows(i, i + 1), 1, sum.dense->Rows(row, row + 1));
      }
    }
    DivideBy(options.weight, *sum.dense);
    means[name] = *std::move(sum.dense);
  }
  return means;
}

absl::StatusOr<std::optional<std::vector<Answer>>> SteadySum::Offer(Handle& handle,
                                                                    const NamedGradients& gradients,
                                                                    int64_t local_step,
                                                                    const PushOptions& options,
                                                                    bool is_step) {
  const std::scoped_lock lock(mu_);
  PushOptions last = options;
  if (!last.hand) last.hand = TakeHand(handle);
  GP_RETURN_IF_ERROR(
      WithContext(CheckBatch(handle, gradients, options), "model " + Quote(handle.name)));
  // The oldest gradient decides whether the sum is fresh.
  const uint64_t incarnation =
      options.since ? options.since->incarnation : handle.incarnation.load();
  const Bookmark at = sum_ ? sum_->computed_at : Bookmark{incarnation, local_step};

  Reported reported = {.is_enough = true};
  if (is_step && options.weight > 0 && !is_due_.exchange(false)) {
    const double held = options.weight + (sum_ ? sum_->options.weight : 0);
    GP_ASSIGN_OR_RETURN(reported, Report(handle, at, held, *last.hand, options.call));
  }
  if (reported.is_enough && !sum_) return SendPush(handle, {gradients, local_step, last, is_step});

  if (!sum_) sum_ = std::make_unique<Sum>(at);
  is_empty_ = false;
  sum_->Add(handle.spec, gradients, options);
  if (reported.is_enough) return Send(handle, last, is_step);
  sum_->stash.Take(*last.hand);
  last.hand->End(reported.batches);
  return std::nullopt;
}

absl::StatusOr<std::vector<Answer>> SteadySum::Send(Handle& handle, const PushOptions& last,
                                                    bool is_step) {
  const std::unique_ptr<Sum> sum = std::move(sum_);
  is_empty_ = true;
  is_due_ = false;
  PushOptions& options = sum->options;
  options.names = last.names;
  options.call = last.call;
  options.hand = last.hand;
  options.since = sum->computed_at;
  options.since->revision = last.since.value_or(handle.last_result()).revision;
  return SendPush(handle, {sum->Finish(), sum->computed_at.step, options, is_step, &sum->stash});
}

absl::Status SteadySum::SendAlone(Handle& handle, const CallOptions& options, bool is_step) {
  if (!sum_) return absl::OkStatus();
  // The caller learns of the new step from its loader, and pulls.
  const PushOptions last = {
      .names = std::vector<std::string>(), .call = options, .hand = std::make_shared<Hand>()};
  GP_ASSIGN_OR_RETURN(const std::vector<Answer> answers, Send(handle, last, is_step));
  DecodeVerdict(handle, answers);
  return absl::OkStatus();
}

absl::Status SteadySum::Push(Handle& handle, const CallOptions& options) {
  const std::scoped_lock lock(mu_);
  return SendAlone(handle, options, /*is_step=*/true);
}

absl::Status SteadySum::PushLast(Handle& handle, const CallOptions& options) {
  const std::unique_lock lock(mu_, std::try_to_lock);
  return lock ? SendAlone(handle, options, /*is_step=*/false) : absl::OkStatus();
}

}  // namespace gradpool::client
