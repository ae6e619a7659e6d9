#include "gradpool/worker_optimizer.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "base/status.h"
#include "model/engine/variable.h"
#include "model/layout.h"
#include "model/optimizers/state.h"
#include "model/optimizers/update.h"
#include "spec/hyperparameters.h"
#include "spec/validation.h"
#include "tensor/kernels.h"

namespace gradpool {
namespace {

// A gradient as a variable takes it: in the wide type, and with no row twice.
struct Ready {
  size_t number;
  Tensor values;
  std::optional<Tensor> indices;
};

absl::Status CheckValues(const Layout::Entry& entry, const Tensor& values, const Shape& shape) {
  if (values.is_outline()) return InvalidArgument("its gradient has a shape but no elements");
  const DType dtype = entry.Takes(values.dtype()) ? values.dtype() : entry.dtype;
  return CheckForm(values, dtype, shape, "its gradient");
}

absl::Status CheckRows(const Layout::Entry& entry, const IndexedSlices& slices) {
  const auto& [indices, values, dense_shape] = slices;
  if (entry.shape.empty()) return InvalidArgument("a scalar cannot take slices");
  if (dense_shape && *dense_shape != entry.shape) {
    return InvalidArgument("it has shape %s, but these slices are of %s", ToString(entry.shape),
                           ToString(*dense_shape));
  }
  GP_RETURN_IF_ERROR(CheckForm(indices, DType::kInt64, {indices.size()}, "the indices"));
  if (indices.is_outline()) return InvalidArgument("the indices have a shape but no elements");
  for (const int64_t index : indices.values<int64_t>()) {
    if (index < 0 || index >= entry.shape[0]) {
      return InvalidArgument("index %d is out of range for %d rows", index, entry.shape[0]);
    }
  }
  return CheckValues(entry, values, entry.ShapeOfRows(indices.size()));
}

// Sums checked slices into the whole variable, or into only the rows that they name.
void SumRows(const Layout::Entry& entry, const IndexedSlices& slices, bool whole, Ready& ready) {
  const std::span<const int64_t> indices = slices.indices.values<int64_t>();
  std::vector<int64_t> named;
  if (!whole) {
    named.assign(indices.begin(), indices.end());
    std::ranges::sort(named);
    named.erase(std::ranges::unique(named).begin(), named.end());
    ready.indices = Tensor::Vector(named);
  }
  ready.values = Tensor::Zeros(WideType(entry.dtype),
                               whole ? entry.shape : entry.ShapeOfRows(std::ssize(named)));
  const DType dtype = slices.values.dtype();
  VisitWideType(entry.dtype, [&]<typename T>(T) {
    for (size_t i = 0; i < indices.size(); ++i) {
      const size_t row =
          whole ? indices[i] : std::ranges::lower_bound(named, indices[i]) - named.begin();
      kernels::Accumulate(
          dtype, slices.values.data() + i * entry.row_size * SizeOf(dtype), T{1},
          ready.values.mutable_values<T>().subspan(row * entry.row_size, entry.row_size));
    }
  });
}

}  // namespace

struct WorkerOptimizer::State {
  explicit State(std::shared_ptr<const ModelSpec> spec)
      : layout(std::move(spec)), lent(layout.size()) {
    for (size_t i = 0; i < layout.size(); ++i) variables.emplace_back(layout[i], lent[i]);
    Use(HyperparametersOf(layout.spec()));
  }

  void Use(HyperparametersByGroup values) {
    hyperparameters = std::move(values);
    for (const auto& [owner, unused] : hyperparameters) {
      rules[owner] = Rule(*OptimizerOf(layout.spec(), hyperparameters, owner));
    }
  }

  absl::StatusOr<Ready> Prepare(const Layout::Entry& entry, const NamedTensors& values,
                                const Gradient& gradient) const {
    const auto value = values.find(entry.name);
    if (value == values.end() || value->second.is_outline()) {
      return InvalidArgument("it has a gradient, but its value was not given");
    }
    GP_RETURN_IF_ERROR(CheckForm(value->second, entry.dtype, entry.shape, "its value"));
    Ready ready{layout.NumberOf(entry.name)};
    if (const auto* slices = std::get_if<IndexedSlices>(&gradient)) {
      GP_RETURN_IF_ERROR(CheckRows(entry, *slices));
      SumRows(entry, *slices, !rules.at(entry.owner).TouchesOnlyNamedRows(), ready);
    } else {
      GP_RETURN_IF_ERROR(CheckValues(entry, std::get<Tensor>(gradient), entry.shape));
      ready.values = std::get<Tensor>(gradient).Cast(WideType(entry.dtype));
    }
    GP_RETURN_IF_ERROR(CheckFinite(ready.values, "its gradient"));
    return ready;
  }

  double ClipFactorOf(const std::vector<Ready>& gradients) const {
    const std::optional<double>& max_norm = layout.spec().settings.max_norm;
    if (!max_norm) return 1;
    double squares = 0;
    for (const Ready& gradient : gradients) {
      squares += VisitWideType(gradient.values.dtype(), [&]<typename T>(T) {
        return kernels::SumOfSquares(gradient.values.values<T>());
      });
    }
    return std::min(1.0, *max_norm / (std::sqrt(squares) + 1e-6));
  }

  void Apply(const Ready& gradient, double clip_factor, Tensor& value) {
    Variable& variable = variables[gradient.number];
    if (variable.state().master) {
      // A merge may have moved the 16-bit weights since the last step.
      Variable::State state = variable.state();
      state.master = MasterOf(value, {{kMasterName, *state.master}});
      variable.set_state(std::move(state));
    }
    // Swapped, since a second handle on the elements would have them copied.
    std::swap(value, lent[gradient.number]);
    const absl::Cleanup give_back = [&] { std::swap(value, lent[gradient.number]); };
    RuleAtStep rule =
        PrepareUpdate(rules.at(layout[gradient.number].owner), step, variable.tally());
    rule.gradient_factor = clip_factor;
    variable.BeginUpdate(rule, gradient.indices ? &*gradient.indices : nullptr, InlineExecutor());
    if (gradient.values.size() > 0) {
      variable.Update(0, gradient.values.size(), gradient.values.data());
    }
    variable.EndUpdate();
  }

  const Layout layout;
  std::vector<Tensor> lent;  // By number: the caller's tensor, while it is being updated.
  std::deque<Variable> variables;
  HyperparametersByGroup hyperparameters;
  std::map<std::string, Rule> rules;  // By owner.
  int64_t step = 0;
};

absl::StatusOr<WorkerOptimizer> WorkerOptimizer::Create(const NamedTensors& variables,
                                                        const Optimizer& optimizer,
                                                        const WorkerOptimizerOptions& options) {
  auto spec = std::make_shared<ModelSpec>();
  for (const auto& [name, value] : variables) {
    spec->variables.emplace(name, Tensor::Outline(value.dtype(), value.shape()));
    if (!IsFloat(value.dtype())) spec->buffers.emplace(name, BufferRule::kAssign);
  }
  spec->optimizer = optimizer;
  spec->groups = options.groups;
  spec->settings.max_norm = options.max_norm;
  GP_RETURN_IF_ERROR(Validate(*spec));
  return WorkerOptimizer(std::make_unique<State>(std::move(spec)));
}

WorkerOptimizer::WorkerOptimizer(std::unique_ptr<State> state) : state_(std::move(state)) {}
WorkerOptimizer::WorkerOptimizer(WorkerOptimizer&&) noexcept = default;
WorkerOptimizer& WorkerOptimizer::operator=(WorkerOptimizer&&) noexcept = default;
WorkerOptimizer::~WorkerOptimizer() = default;

absl::Status WorkerOptimizer::Step(NamedTensors& variables, const NamedGradients& gradients) {
  std::vector<Ready> all;
  all.reserve(gradients.size());
  for (const auto& [name, gradient] : gradients) {
    GP_ASSIGN_OR_RETURN(const Layout::Entry* entry, state_->layout.FindVariable(name));
    if (entry->is_buffer()) return entry->Blame(InvalidArgument("only floats can be trained"));
    absl::StatusOr<Ready> ready = state_->Prepare(*entry, variables, gradient);
    if (!ready.ok()) return entry->Blame(ready.status());
    all.push_back(*std::move(ready));
  }
  const double clip_factor = state_->ClipFactorOf(all);
  for (const Ready& gradient : all) {
    state_->Apply(gradient, clip_factor, variables.at(state_->layout[gradient.number].name));
  }
  ++state_->step;
  return absl::OkStatus();
}

absl::Status WorkerOptimizer::SetHyperparameters(const Hyperparameters& values,
                                                 const std::string& group) {
  GP_ASSIGN_OR_RETURN(
      HyperparametersByGroup changed,
      ChangeHyperparameters(state_->layout.spec(), state_->hyperparameters, {{group, values}}));
  state_->Use(std::move(changed));
  return absl::OkStatus();
}

int64_t WorkerOptimizer::step() const { return state_->step; }

absl::Status WorkerOptimizer::SetStep(int64_t step) {
  if (step < 0) return InvalidArgument("the step is %d, expected 0 or more", step);
  state_->step = step;
  return absl::OkStatus();
}

}  // namespace gradpool
