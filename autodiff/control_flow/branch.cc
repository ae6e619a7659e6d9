// If and Case. The first input selects a branch, and the others are its arguments.
#include <algorithm>
#include <deque>

#include "absl/strings/str_cat.h"
#include "autodiff/builtin_ops.h"
#include "autodiff/control_flow/nested_trace.h"
#include "autodiff/control_flow/selector.h"
#include "autodiff/graph/replay.h"
#include "autodiff/ops/infer.h"
#include "autodiff/ops/rule.h"
#include "gradpool/autodiff/control_flow.h"

namespace gradpool::autodiff {
namespace {

// All in which the two ops differ.
struct Switch {
  bool is_if;

  const char* op() const { return is_if ? "If" : "Case"; }

  void Check(const Value& selector, size_t branches) const {
    CheckSelector(is_if ? "the condition of If" : "the index of Case", selector.type(),
                  is_if ? DType::kBool : DType::kInt32);
    if (branches == 0) Fail("Case needs at least one branch");
  }

  size_t Choose(const Value& selector, size_t branches) const {
    const double value = selector.item();
    if (is_if) return value != 0 ? 0 : 1;
    return value >= 0 && value < static_cast<double>(branches) ? static_cast<size_t>(value)
                                                               : branches - 1;
  }

  std::string Label(size_t branch) const {
    return is_if ? (branch == 0 ? "then_branch" : "else_branch") : absl::StrCat("branch_", branch);
  }

  std::vector<AttributeDefinition> AttributeDefinitions() const {
    if (!is_if) return {{"branches"}};
    return {{Label(0)}, {Label(1)}};
  }

  std::vector<Function> Branches(const Attributes& attributes) const {
    if (!is_if) return attributes.Get<std::vector<Function>>("branches");
    return {attributes.Get<Function>(Label(0)), attributes.Get<Function>(Label(1))};
  }

  Attributes ToAttributes(const std::vector<Function>& branches) const {
    if (!is_if) return {{"branches", branches}};
    return {{Label(0), branches[0]}, {Label(1), branches[1]}};
  }

  // "then_branch gives X, else_branch gives Y".
  std::string WhatEachGives(size_t branches, absl::FunctionRef<std::string(size_t)> gives) const {
    std::string text;
    for (size_t i = 0; i < branches; ++i) {
      absl::StrAppend(&text, i > 0 ? ", " : "", Label(i), " gives ", gives(i));
    }
    return text;
  }

  // `size(branch)` is how many outputs a branch has.
  void CheckCounts(size_t branches, absl::FunctionRef<size_t(size_t)> size) const {
    for (size_t i = 1; i < branches; ++i) {
      if (size(i) == size(0)) continue;
      Fail("output %d is missing from a branch: %s", std::min(size(i), size(0)),
           WhatEachGives(branches, [&](size_t b) { return absl::StrCat(size(b), " outputs"); }));
    }
  }

  [[noreturn]] void CannotReconcile(size_t output, size_t branches,
                                    absl::FunctionRef<std::string(size_t)> gives) const {
    Fail("the branches disagree on output %d: %s", output, WhatEachGives(branches, gives));
  }
};

constexpr Switch kIf{.is_if = true};
constexpr Switch kCase{.is_if = false};

// A type that both fit, if there is one. Tensors of different shapes leave the shape open.
std::optional<Type> Reconcile(const Type& a, const Type& b) {
  if (a.dtype != b.dtype) return std::nullopt;
  if (a.layout == b.layout) return Type{a.dtype, Generalize(a.shape, b.shape), a.layout};
  if (a.layout == Layout::kHistory || b.layout == Layout::kHistory || !Compatible(a, b)) {
    return std::nullopt;
  }
  return Type{a.dtype, Generalize(a.shape, b.shape), Layout::kSparse};
}

// The type of one output, of which `type(branch)` is what each branch gives.
Type Reconciled(const Switch& kind, size_t output, size_t branches,
                absl::FunctionRef<Type(size_t)> type) {
  std::optional<Type> common = type(0);
  for (size_t b = 1; common && b < branches; ++b) common = Reconcile(*common, type(b));
  if (!common) kind.CannotReconcile(output, branches, [&](size_t b) { return ToString(type(b)); });
  return *common;
}

template <const Switch& kSwitch>
Types Infer(const OpCall& call) {
  ExpectAtLeast(call, 1);
  const std::vector<Function> branches = kSwitch.Branches(call.attributes);
  kSwitch.Check(call.inputs[0], branches.size());
  for (const Function& branch : branches) CheckArguments(branch, call.inputs.subspan(1));
  kSwitch.CheckCounts(branches.size(), [&](size_t b) { return branches[b].results().size(); });
  Types outputs;
  for (size_t i = 0; i < branches[0].results().size(); ++i) {
    outputs.push_back(Reconciled(kSwitch, i, branches.size(),
                                 [&](size_t b) { return branches[b].results()[i]; }));
  }
  return outputs;
}

template <const Switch& kSwitch>
Values Expand(Context& context, const OpCall& call, const Types& outputs) {
  const std::vector<Function> branches = kSwitch.Branches(call.attributes);
  const Function& chosen = branches[kSwitch.Choose(call.inputs[0], branches.size())];
  Values results = Inline(context, chosen, call.inputs.subspan(1));
  for (size_t i = 0; i < results.size(); ++i) {
    results[i] = InLayout(context, results[i], outputs[i].layout);
  }
  return results;
}

// Traces the branches, and then makes one node of them.
class BranchTracer {
 public:
  BranchTracer(const Switch& kind, const Value& selector, const std::vector<Branch>& branches)
      : kind_(kind), selector_(selector) {
    for (const Branch& branch : branches) {
      results_.push_back(traces_.emplace_back(selector.context()).Run(branch));
    }
    kind_.CheckCounts(results_.size(), [&](size_t b) { return results_[b].size(); });
  }

  // If some branches give this output, makes the others give zeros shaped as `like`.
  void FillWithZeros(size_t output, const Value& like) {
    if (CountGiving(output) == 0) return;
    const bool sparse = std::ranges::any_of(results_, [&](const Values& results) {
      return !results[output].is_absent() && results[output].is_sparse();
    });
    for (size_t b = 0; b < results_.size(); ++b) {
      if (!results_[b][output].is_absent()) continue;
      results_[b][output] = traces_[b].Run([&]() -> Values {
        const Value outline = traces_[b].context().Import(OutlineOf(like));
        return {sparse ? EmptySlicesLike(outline) : ZerosLike(outline)};
      })[0];
    }
  }

  // An output that is absent from every branch is absent from the result.
  Values Finish() {
    Values outputs(results_[0].size());
    std::vector<size_t> present;
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (CountGiving(i) == 0) continue;
      if (CountGiving(i) < results_.size()) {
        kind_.CannotReconcile(i, results_.size(),
                              [&](size_t b) { return Describe({results_[b][i]}); });
      }
      CheckTypes(i);
      present.push_back(i);
    }
    Values inputs;
    for (const NestedTrace& trace : traces_) trace.CollectCaptures(inputs);
    std::vector<Function> functions;
    for (size_t b = 0; b < traces_.size(); ++b) {
      Values results;
      for (const size_t i : present) results.push_back(results_[b][i]);
      functions.push_back(traces_[b].Finish(kind_.Label(b), inputs, results));
    }
    inputs.insert(inputs.begin(), selector_);
    const Values given = ApplyForAll(kind_.op(), inputs, kind_.ToAttributes(functions));
    for (size_t i = 0; i < present.size(); ++i) outputs[present[i]] = given[i];
    return outputs;
  }

 private:
  size_t CountGiving(size_t output) const {
    return std::ranges::count_if(results_,
                                 [&](const Values& all) { return !all[output].is_absent(); });
  }

  // The op checks this too, but it does not count the absent outputs, and so would misnumber it.
  void CheckTypes(size_t output) const {
    Reconciled(kind_, output, results_.size(),
               [&](size_t b) { return results_[b][output].type(); });
  }

  const Switch& kind_;
  const Value selector_;
  std::deque<NestedTrace> traces_;
  std::vector<Values> results_;
};

Values RunOrTrace(const Switch& kind, const Value& selector, const std::vector<Branch>& branches) {
  kind.Check(selector, branches.size());
  if (selector.is_symbolic()) return BranchTracer(kind, selector, branches).Finish();
  return branches[kind.Choose(selector, branches.size())]();
}

// The same choice again, among the branches' gradients.
template <const Switch& kSwitch>
Values SwitchGradient(const Backward& b) {
  const ValueSpan arguments = b.kept_inputs.subspan(1);
  const GradientRequest request{b.request.upstream, b.request.needed.subspan(1), b.request.options};
  std::vector<Branch> branches;
  for (const Function& function : kSwitch.Branches(b.attributes)) {
    branches.emplace_back([&, function] {
      return Differentiate(b.context, function, arguments, request, Unused::kGetsZeros);
    });
  }
  BranchTracer tracer(kSwitch, b.x(0), branches);
  for (size_t i = 0; i < arguments.size(); ++i) tracer.FillWithZeros(i, arguments[i]);
  Values gradients = tracer.Finish();
  gradients.insert(gradients.begin(), Value());
  return gradients;
}

template <const Switch& kSwitch>
Op SwitchOp() {
  return {.name = kSwitch.op(),
          .attributes = kSwitch.AttributeDefinitions(),
          .infer = Infer<kSwitch>,
          .expand = Expand<kSwitch>,
          .takes_any_layout = true,
          .gradient = Rule(kKeepInputs, SwitchGradient<kSwitch>)};
}

}  // namespace

OpList BranchOps() { return {SwitchOp<kIf>(), SwitchOp<kCase>()}; }

Values If(const Value& condition, const Branch& then_branch, const Branch& else_branch) {
  return RunOrTrace(kIf, condition, {std::cref(then_branch), std::cref(else_branch)});
}

Values Case(const Value& index, const std::vector<Branch>& branches) {
  return RunOrTrace(kCase, index, branches);
}

}  // namespace gradpool::autodiff
