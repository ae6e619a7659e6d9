// The step. Tables' calls and the saved state are in parameters_state.cc.
#include "model/engine/parameters.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/status.h"
#include "model/optimizers/state.h"
#include "model/optimizers/update.h"
#include "model/sizes.h"
#include "spec/hyperparameters.h"
#include "tensor/blocks.h"
#include "tensor/kernels.h"

namespace gradpool {
namespace {

using Role = Layout::Role;

double ClipFactor(double norm, std::optional<double> max_norm) {
  if (!max_norm) return 1;
  // A norm of NaN comes from a sum that overflowed, and clips like infinity.
  return std::isnan(norm) ? 0 : std::min(1.0, *max_norm / (norm + 1e-6));
}

// Computes `gradient`, times `factor`, as a tensor of `dtype`.
Tensor Materialize(const ReducedGradient& gradient, double factor, DType dtype, Shape shape,
                   size_t unit, Executor& executor) {
  Tensor result = Tensor::Uninitialized(WideType(dtype), std::move(shape));
  Blocks blocks;
  blocks.Add(0, gradient.size(), unit);
  VisitWideType(dtype, [&]<typename T>(T) {
    blocks.Run(executor, [&](const Blocks::Block& block) {
      gradient.Read(block, unit, [&](size_t begin, size_t count, const std::byte* values) {
        kernels::Load(DTypeOf<T>(), values, static_cast<T>(factor),
                      result.mutable_values<T>().subspan(begin, count));
      });
    });
  });
  return result.Cast(dtype);
}

}  // namespace

struct Parameters::Target {
  static Blocks BlocksOf(const std::vector<Target>& targets) {
    Blocks blocks;
    for (size_t i = 0; i < targets.size(); ++i)
      blocks.Add(i, targets[i].gradient.size(), targets[i].unit);
    return blocks;
  }

  size_t number;
  ReducedGradient gradient;
  size_t unit;  // The elements that must be updated together.
  RuleAtStep rule;
  Trainable* target = nullptr;
};

struct Parameters::Ending {
  Update update;
  BundleSum::Totals totals;
  std::vector<Target> targets;  // They point into the totals.
};

Parameters::Footprint Parameters::FootprintOf(const ModelSpec& spec) {
  const ModelChecks checks(std::shared_ptr<const ModelSpec>(std::shared_ptr<void>(), &spec));
  const Layout& layout = checks.layout();
  Footprint footprint = {.stored = KeptPushBytes(spec), .push = DensePushBytes(spec)};
  const auto add = [&](DType dtype, const Shape& shape) {
    footprint.stored = SaturatingAdd(footprint.stored, NumElements(shape) * SizeOf(dtype));
  };
  for (size_t number = 0; number < layout.size(); ++number) {
    footprint.stored += kBookkeepingBytes + kCopiesOfName * layout[number].name.size();
  }
  for (size_t number = 0; number < layout.num_variables(); ++number) {
    const Layout::Entry& entry = layout[number];
    const DType wide = IsFloat(entry.dtype) ? WideType(entry.dtype) : entry.dtype;
    add(entry.dtype, entry.shape);
    if (!spec.deterministic || entry.is_buffer()) add(wide, entry.shape);  // The sum.
    const Rule* rule = checks.FirstRuleOf(entry);
    if (rule == nullptr) continue;
    if (NeedsMaster(entry.dtype)) add(wide, entry.shape);
    for (const Slot& slot : rule->slots) {
      if (slot.name != nullptr) add(wide, SlotShape(*rule, entry.shape));
    }
  }
  return footprint;
}

Parameters::Parameters(std::shared_ptr<const ModelSpec> spec, NamedTensors values,
                       Executor& executor, MemoryBudget& budget)
    : ModelChecks(std::move(spec)),
      executor_(executor),
      budget_(budget),
      values_(std::move(values)),
      late_momentum_(budget.StoreNothing()) {
  GP_CHECK(values_.size() == layout_.num_variables());
  Detach(values_);
  variables_.reserve(layout_.num_variables());
  for (size_t number = 0; number < layout_.size(); ++number) {
    const Layout::Entry& entry = layout_[number];
    if (entry.role == Role::kTable) {
      tables_.push_back(NewTable(entry, layout_.spec().tables.at(entry.name)));
    } else {
      variables_.emplace_back(entry, values_.at(entry.name));
    }
  }
  UseHyperparameters(HyperparametersOf(layout_.spec()));
}

void Parameters::Detach(NamedTensors& values, uint64_t other_bytes) {
  uint64_t total = other_bytes;
  for (const auto& [name, value] : values) total += value.byte_size();
  for (auto& [name, value] : values) {
    if (!value.IsExclusive() || !WorthKeeping(value.byte_size(), total)) value = value.Clone();
  }
}

void Parameters::UseHyperparameters(const HyperparametersByGroup& values) {
  if (values == hyperparameters_ && !rule_of_.empty()) return;
  hyperparameters_ = values;
  // In place, so that `rule_of_` stays valid when a schedule changes the values at every step.
  if (rule_of_.empty()) rules_ = first_rules_;
  for (auto& [owner, rule] : rules_) rule = Rule(*OptimizerOf(layout_.spec(), values, owner));
  while (rule_of_.size() < layout_.size()) {
    rule_of_.push_back(RuleOf(layout_[rule_of_.size()], rules_));
  }
}

double Parameters::DivisorOf(const StepSummary& summary) const {
  return layout_.spec().reduction == Reduction::kMean ? summary.weight : 1;
}

std::vector<Parameters::Target> Parameters::TargetsFor(std::vector<GradientSum>& gradients,
                                                       double divisor) const {
  std::vector<Target> targets;
  targets.reserve(gradients.size());
  for (size_t number = 0; number < gradients.size(); ++number) {
    const Layout::Entry& entry = layout_[number];
    if (gradients[number].empty() || entry.is_buffer()) continue;
    const Rule* rule = rule_of_[number];
    const bool densify =
        entry.role == Role::kTrained && rule != nullptr && !rule->TouchesOnlyNamedRows();
    ReducedGradient gradient(entry, gradients[number], divisor, densify, executor_);
    const bool by_rows = gradient.indices() != nullptr || (rule != nullptr && rule->rowwise);
    targets.push_back({number, std::move(gradient), by_rows ? entry.row_size : 1});
  }
  return targets;
}

double Parameters::Train(std::vector<Target>& targets, int64_t step, double clip_factor) {
  RuleAtStep rule;
  Tally tally;  // Before the update of `rule`.
  bool late_momentum = false;
  for (Target& target : targets) {
    GP_CHECK(rule_of_[target.number] != nullptr);
    if (target.number < variables_.size()) {
      target.target = &variables_[target.number];
    } else {
      target.target = tables_[target.number - variables_.size()].get();
    }
    // Neighbours mostly share these, and so the powers need computing only once.
    if (rule.rule != rule_of_[target.number] || tally != target.target->tally()) {
      tally = target.target->tally();
      rule = PrepareUpdate(*rule_of_[target.number], step, tally);
      rule.gradient_factor = clip_factor;
      late_momentum |=
          rule.rule->momentum != 0 && FirstRuleOf(layout_[target.number])->momentum == 0;
    }
    target.rule = rule;
    target.target->BeginUpdate(target.rule, target.gradient.indices(), executor_);
  }
  const double squares = Target::BlocksOf(targets).Sum(executor_, [&](const Blocks::Block& block) {
    const Target& target = targets[block.item];
    return target.gradient.Read(block, target.unit,
                                [&](size_t begin, size_t count, const std::byte* in) {
                                  target.target->Update(begin, count, in);
                                });
  });
  for (const Target& target : targets) target.target->EndUpdate();
  if (late_momentum) ChargeForLateMomentum();
  return std::sqrt(squares);
}

void Parameters::ChargeForLateMomentum() {
  uint64_t bytes = 0;
  for (size_t number = 0; number < variables_.size(); ++number) {
    const Rule* first = FirstRuleOf(layout_[number]);
    for (size_t slot = 0; first != nullptr && slot < kMaxSlots; ++slot) {
      const std::optional<Tensor>& state = variables_[number].state().slots[slot];
      if (state && first->slots[slot].name == nullptr) bytes += state->byte_size();
    }
  }
  late_momentum_.ForceResize(bytes);
}

NamedTensors Parameters::NewBuffers(std::vector<GradientSum>& gradients) const {
  NamedTensors buffers;
  for (size_t number = 0; number < gradients.size(); ++number) {
    const Layout::Entry& entry = layout_[number];
    GradientSum& sum = gradients[number];
    if (!entry.is_buffer() || sum.empty()) continue;
    Tensor value = entry.role == Role::kAssigned
                       ? sum.dense.first().Cast(entry.dtype)
                       : Materialize(ReducedGradient(entry, sum, sum.weight, true, executor_), 1,
                                     entry.dtype, entry.shape, 1, executor_);
    if (kernels::AllFinite(value.dtype(), value.data(), value.size())) {
      buffers.emplace_hint(buffers.end(), entry.name, std::move(value));
    }
  }
  return buffers;
}

void Parameters::Overwrite(NamedTensors values) {
  for (auto& [name, value] : values) variables_[layout_.NumberOf(name)].Assign(std::move(value));
}

std::shared_ptr<Parameters::Ending> Parameters::BeginEnding(BundleSum sum, const Update& update) {
  UseHyperparameters(update.hyperparameters);
  // These read the sum twice, and a client must not be able to change it after its norm is known.
  const bool steady = update.max_norm || !layout_.spec().optimizer;
  auto ending = std::make_shared<Ending>(Update{update.step, {}, update.max_norm, update.changes},
                                         sum.Finish(steady));
  ending->targets = TargetsFor(ending->totals.gradients, DivisorOf(ending->totals.summary));
  return ending;
}

double Parameters::SquaresOf(const Ending& ending) const {
  return Target::BlocksOf(ending.targets).Sum(executor_, [&](const Blocks::Block& block) {
    const Target& target = ending.targets[block.item];
    return target.gradient.Read(block, target.unit, [](size_t, size_t, const std::byte*) {});
  });
}

StepSummary Parameters::Apply(Ending& ending, std::optional<double> norm) {
  const Update& update = ending.update;
  auto& [gradients, summary] = ending.totals;
  if (update.max_norm && !norm) norm = std::sqrt(SquaresOf(ending));
  summary.grad_norm =
      Train(ending.targets, update.step, ClipFactor(norm.value_or(0), update.max_norm));
  Overwrite(NewBuffers(gradients));
  for (const auto& table : tables_) table->EndStep(update.step);
  return std::move(summary);
}

StepSummary Parameters::ApplyNoting(Ending& ending, std::optional<double> norm,
                                    std::optional<Changes>& changes) {
  if (ending.update.changes == ChangesWanted::kNone) return Apply(ending, norm);
  changes.emplace();
  const std::vector<GradientSum>& sums = ending.totals.gradients;
  for (size_t number = 0; number < sums.size(); ++number) {
    if (layout_[number].is_buffer() && !sums[number].empty())
      changes->replaced.push_back(layout_[number].name);
  }
  NamedTensors rounded;  // At first the old values, which the step therefore leaves alone.
  uint64_t bytes = 0;
  for (const Target& target : ending.targets) {
    const Layout::Entry& entry = layout_[target.number];
    if (entry.role == Role::kTable) continue;
    if (ending.update.changes == ChangesWanted::kInt4 && entry.dtype == DType::kFloat32) {
      bytes += (rounded[entry.name] = values_.at(entry.name)).byte_size();
    } else {
      changes->replaced.push_back(entry.name);
    }
  }
  const Charge copies = budget_.Hold(bytes);
  StepSummary summary = Apply(ending, norm);
  for (auto& [name, value] : rounded) value = changes->Round(name, value, values_.at(name));
  Overwrite(std::move(rounded));
  return summary;
}

StepGradient Parameters::Reduce(Ending& ending, std::optional<double> norm) {
  const Update& update = ending.update;
  const std::vector<Target>& targets = ending.targets;
  auto& [gradients, summary] = ending.totals;
  summary.grad_norm = std::sqrt(SquaresOf(ending));
  const double clip_factor = ClipFactor(norm.value_or(summary.grad_norm), update.max_norm);

  StepGradient result = {std::move(summary), update.step};
  pending_ = {update.step, NewBuffers(gradients), {}, budget_.StoreNothing()};
  uint64_t pending_bytes = 0;
  for (const Target& target : targets) {
    const Layout::Entry& entry = layout_[target.number];
    const Tensor* indices = target.gradient.indices();
    const bool callers = rule_of_[target.number] == nullptr;
    Tensor values = Materialize(
        target.gradient, clip_factor, callers ? entry.dtype : WideType(entry.dtype),
        indices ? entry.ShapeOfRows(indices->size()) : entry.shape, target.unit, executor_);
    if (indices == nullptr) {
      result.gradients.emplace(entry.name, std::move(values));
    } else if (callers) {
      std::optional<Shape> dense_shape;
      if (entry.role != Role::kTable) dense_shape = entry.shape;
      result.gradients.emplace(entry.name, IndexedSlices{*indices, std::move(values), dense_shape});
    } else {
      pending_->gradients.resize(layout_.size());
      pending_->gradients[target.number].sparse.Add({*indices, std::move(values)}, 1);
      pending_bytes += pending_->gradients[target.number].sparse.byte_size();
    }
  }
  pending_->charge.ForceResize(pending_bytes);
  return result;
}

void Parameters::Assign(NamedTensors values) {
  if (std::optional<Pending> pending = std::exchange(pending_, std::nullopt)) {
    std::vector<Target> targets = TargetsFor(pending->gradients, 1);
    Train(targets, pending->step, 1);
    Overwrite(std::move(pending->buffers));
    for (const auto& table : tables_) table->EndStep(pending->step);
  }
  Detach(values);
  Overwrite(std::move(values));
}

}  // namespace gradpool
