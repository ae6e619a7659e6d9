// The gradient of a loop is a loop that visits the iterations in reverse. At each it recalls the
// variables and differentiates the body. It carries a gradient for each float variable:
//
// - That of a changing variable is replaced at each iteration, and is dense.
// - That of an unchanging one, such as a table that the body gathers from, is a running sum in the
//   layout that the body's gradient has. Slices thus stay slices until the loop has ended.
#include "autodiff/control_flow/history.h"
#include "autodiff/control_flow/loop.h"
#include "autodiff/fail.h"
#include "autodiff/graph/replay.h"
#include "autodiff/types.h"
#include "gradpool/autodiff/control_flow.h"
#include "gradpool/autodiff/graph.h"

namespace gradpool::autodiff {
namespace {

class BackwardLoop {
 public:
  explicit BackwardLoop(const Backward& b)
      : b_(b),
        body_(Bind(b.attributes.Get<Function>("body"), b.context.functions())),
        variables_(b.num_inputs()) {
    FindHistories();
    TraceStep();
  }

  Values Run() {
    Values carried = {iterations_};
    for (const size_t i : carried_) carried.push_back(FirstGradient(i));
    carried = While(
        b_.context, [](ValueSpan state) { return state[0] > 0; },
        [&](ValueSpan state) { return StepBack(state); }, carried);

    Values gradients(variables_.size());
    for (size_t k = 0; k < carried_.size(); ++k) gradients[carried_[k]] = carried[k + 1];
    for (size_t i = 0; i < variables_.size(); ++i) {
      if (variables_[i].changes() || !b_.needs(i)) continue;
      gradients[i] = Accumulate(gradients[i], b_.request.upstream[i]);
      if (b_.request.options.keep_sparse) continue;
      gradients[i] = gradients[i] ? ToDense(gradients[i]) : ZerosLike(b_.like(i));
    }
    return gradients;
  }

 private:
  struct Variable {
    Value history;           // Absent unless it changes.
    Value history_gradient;  // Only a gradient of a gradient gives one.
    int step_result = -1;    // Where its gradient is among the step's results, if it has one.

    bool changes() const { return !history.is_absent(); }
  };

  const Type& TypeOf(size_t variable) const { return b_.kept_inputs[variable].type(); }
  bool IsReplaced(size_t i) const { return variables_[i].changes() && IsFloat(TypeOf(i).dtype); }

  // Runs the loop again if the forward pass did not keep the histories.
  void FindHistories() {
    const Ints changing = ChangingVariables(body_);
    const size_t count = variables_.size();
    const auto* kept = std::get_if<Ints>(b_.attributes.Find("history"));
    Values outputs(b_.kept_outputs.begin(), b_.kept_outputs.end());
    if (kept == nullptr || *kept != changing) {
      Attributes attributes = b_.attributes;
      attributes.Set("history", changing);
      outputs = b_.context.Execute(FindOp("While"), b_.kept_inputs, attributes);
    }
    iterations_ = outputs[count];
    for (size_t k = 0; k < changing.size(); ++k) {
      variables_[changing[k]].history = outputs[count + 1 + k];
    }
    for (size_t k = 0; kept != nullptr && k < kept->size(); ++k) {
      if (!b_.request.upstream[count + 1 + k]) continue;
      Variable& variable = variables_[(*kept)[k]];
      if (!variable.changes()) Fail("the history of a variable that never changes has no gradient");
      variable.history_gradient = Accumulate(variable.history_gradient, b_.dy(count + 1 + k));
    }
  }

  // Makes the function from the variables, and the gradients of the replaced ones after an
  // iteration, to the gradients before it. Its results tell what the loop must carry, and how.
  void TraceStep() {
    const size_t count = variables_.size();
    Types parameters = TypesOf(b_.kept_inputs);
    absl::InlinedVector<bool, 8> needed;
    for (size_t i = 0; i < count; ++i) {
      needed.push_back(IsReplaced(i) || b_.needs(i));
      if (IsReplaced(i)) parameters.push_back({TypeOf(i).dtype, TypeOf(i).shape});
    }
    step_ = Trace(body_.name() + "_gradient", parameters, [&](Context& context, ValueSpan given) {
      Values upstream(count);
      for (size_t i = 0, next = count; i < count; ++i) {
        if (IsReplaced(i)) upstream[i] = given[next++];
      }
      // A loop inside this one must not make its slices dense at each of our iterations.
      const Values gradients =
          Differentiate(context, body_, given.first(count),
                        {upstream, needed, {.keep_sparse = true}}, Unused::kIsLeftOut);
      Values results;
      for (size_t i = 0; i < count; ++i) {
        if (gradients[i] || IsReplaced(i)) carried_.push_back(i);
        if (!gradients[i]) continue;
        variables_[i].step_result = static_cast<int>(results.size());
        results.push_back(gradients[i]);
      }
      return results;
    });
  }

  // `gradient`, and what the variable's value at `iteration` gets through its history.
  Value WithHistory(size_t i, const Value& gradient, const Value& iteration) const {
    const Value& all = variables_[i].history_gradient;
    const Value sum = all ? Accumulate(gradient, Gather(all, iteration)) : gradient;
    return sum ? ToDense(sum) : ZerosLike(b_.like(i));
  }

  Value FirstGradient(size_t i) const {
    if (IsReplaced(i)) return WithHistory(i, b_.request.upstream[i], iterations_);
    const bool sparse = step_.results()[variables_[i].step_result].layout == Layout::kSparse;
    return sparse ? EmptySlicesLike(b_.like(i)) : ZerosLike(b_.like(i));
  }

  // `state` is the number of iterations left, and then the carried gradients.
  Values StepBack(ValueSpan state) const {
    const Value iteration = state[0] - 1;
    Values arguments;
    for (size_t i = 0; i < variables_.size(); ++i) {
      const Value& history = variables_[i].history;
      arguments.push_back(history.is_absent() ? b_.kept_inputs[i]
                                              : Recall(history, iteration, TypeOf(i).layout));
    }
    for (size_t k = 0; k < carried_.size(); ++k) {
      if (IsReplaced(carried_[k])) arguments.push_back(state[k + 1]);
    }
    const Values results = Inline(b_.context, step_, arguments);
    Values next = {iteration};
    for (size_t k = 0; k < carried_.size(); ++k) {
      const size_t i = carried_[k];
      const int result = variables_[i].step_result;
      const Value gradient = result < 0 ? Value() : results[result];
      next.push_back(IsReplaced(i) ? WithHistory(i, gradient, iteration)
                                   : Accumulate(state[k + 1], gradient));
    }
    return next;
  }

  const Backward& b_;
  const Function body_;
  std::vector<Variable> variables_;
  std::vector<size_t> carried_;  // The variables whose gradients the loop carries.
  Value iterations_;
  Function step_;
};

}  // namespace

Values LoopGradient(const Backward& backward) { return BackwardLoop(backward).Run(); }

}  // namespace gradpool::autodiff
