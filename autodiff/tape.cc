#include "gradpool/autodiff/tape.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "autodiff/fail.h"
#include "autodiff/ops/gradient_ops.h"
#include "autodiff/recording.h"
#include "autodiff/types.h"
#include "base/text/text.h"
#include "gradpool/autodiff/graph.h"
#include "gradpool/autodiff/ops.h"

namespace gradpool::autodiff {
namespace {

Value NoGradientFor(size_t index, const Value& source, bool is_recorded) {
  std::string name = ToString(source.type());
  auto* trace = dynamic_cast<TracingContext*>(source.impl().context());
  if (trace != nullptr) name += " " + Quote(trace->NameOf(source));
  const char* cause = "the tape was not watching: call Watch on it before computing the target";
  if (is_recorded) cause = "the target does not depend on, or did only before its Watch";
  if (!IsFloat(source.dtype())) cause = "is not a float";
  return Value::AbsentBecause(
      absl::StrFormat("it is the gradient for source %d, the %s, which %s", index, name, cause));
}

}  // namespace

// One walk back over the entries. It is a loop, so a tape of any length fits the stack. It starts
// at the last target, so it costs nothing for what came later, such as earlier walks.
class Recording::BackwardPass {
 public:
  BackwardPass(Recording& tape, Context& context, ValueSpan targets, ValueSpan sources,
               GradientOptions options)
      : tape_(tape),
        context_(context),
        options_(options),
        num_entries_(tape.EntriesUpTo(targets)),
        slots_(tape.SlotsBefore(num_entries_)) {
    for (const Value& source : sources) {
      const int slot = tape_.SlotOf(source);
      if (Covers(slot)) slots_[slot].is_source = slots_[slot].leads_to_source = true;
    }
    for (size_t index = 0; index < num_entries_; ++index) {
      const Entry& entry = tape_.entries_[index];
      if (std::ranges::none_of(entry.inputs, [&](int slot) { return IsNeeded(slot); })) continue;
      for (int i = 0; i < entry.num_outputs; ++i) {
        slots_[entry.first_output + i].leads_to_source = true;
      }
    }
  }

  // An absent `gradient` stands for ones.
  void Seed(const Value& target, const Value& gradient) {
    if (!gradient.is_absent() && !Compatible(gradient.type(), target.type())) {
      Fail("the upstream gradient is %s, but its target is %s", ToString(gradient.type()),
           ToString(target.type()));
    }
    const int slot = tape_.SlotOf(target);
    if (!IsNeeded(slot)) return;
    Add(slot, gradient ? context_.Import(gradient) : OnesLike(context_.Import(OutlineOf(target))));
  }

  void Run() {
    for (size_t index = num_entries_; index-- > 0;) {
      Entry& entry = tape_.entries_[index];
      GoBackThrough(entry);
      if (tape_.lifetime_ == Tape::kOneUse) entry.gradient.reset();
    }
  }

  Value GradientOf(const Value& source) {
    const int slot = tape_.SlotOf(source);
    return Covers(slot) ? Total(slot) : Value();
  }

 private:
  // Tensors and slices are summed apart, so that many slices cost one pass over the tensor.
  struct Slot {
    Value dense;
    Value sparse;
    bool is_source = false;
    bool leads_to_source = false;
  };

  bool Covers(int slot) const { return slot != kNoSlot && slot < std::ssize(slots_); }
  bool IsNeeded(int slot) const { return Covers(slot) && slots_[slot].leads_to_source; }

  void Add(int slot, const Value& gradient) {
    Value& sum = gradient.is_sparse() ? slots_[slot].sparse : slots_[slot].dense;
    sum = Accumulate(sum, gradient);
  }

  // Lets go of the gradient unless the caller has asked for it.
  Value Total(int index) {
    Slot& slot = slots_[index];
    Value total = Accumulate(std::exchange(slot.dense, {}), std::exchange(slot.sparse, {}));
    if (slot.is_source && total) Add(index, total);
    return total;
  }

  void GoBackThrough(const Entry& entry) {
    absl::InlinedVector<bool, 8> needed;
    for (const int slot : entry.inputs) needed.push_back(IsNeeded(slot));
    if (std::ranges::count(needed, true) == 0) return;
    Values upstream;
    for (int i = 0; i < entry.num_outputs; ++i) upstream.push_back(Total(entry.first_output + i));
    if (std::ranges::none_of(upstream, [](const Value& value) { return bool{value}; })) return;

    const std::string& op = entry.op->name;
    if (entry.gradient == nullptr) {
      throw Error(Failure(absl::StatusCode::kNotFound,
                          "op %s has no gradient; register one, or put StopGradient after it",
                          Quote(op)));
    }
    const Values gradients = entry.gradient->Compute(context_, {upstream, needed, options_});
    if (gradients.size() != needed.size()) {
      Fail("the gradient of op %s gave %d values for %d inputs", Quote(op), gradients.size(),
           needed.size());
    }
    for (size_t i = 0; i < needed.size(); ++i) {
      if (!needed[i] || gradients[i].is_absent()) continue;
      const Type& input = tape_.types_[entry.inputs[i]];
      if (!Compatible(gradients[i].type(), input)) {
        Fail("the gradient of op %s gave %s for input %d, which is %s", Quote(op),
             ToString(gradients[i].type()), i, ToString(input));
      }
      Add(entry.inputs[i], context_.Import(gradients[i]));
    }
  }

  Recording& tape_;
  Context& context_;
  const GradientOptions options_;
  const size_t num_entries_;
  std::vector<Slot> slots_;
};

Recording::Recording(Context& context, Tape::Lifetime lifetime)
    : context_(context.handle()), lifetime_(lifetime) {
  context.recordings_.push_back(this);
}

Recording::~Recording() {
  if (Context* context = *context_) std::erase(context->recordings_, this);
}

Context& Recording::context() const {
  if (*context_ == nullptr) Fail("the context of this tape has ended");
  return **context_;
}

int Recording::SlotOf(const Value& value) const {
  const auto it = slots_.find(value.impl().identity);
  return it == slots_.end() ? kNoSlot : it->second;
}

// How many entries there were once all of `targets` had been computed.
size_t Recording::EntriesUpTo(ValueSpan targets) const {
  int last = kNoSlot;
  for (const Value& target : targets) {
    if (!target.is_absent()) last = std::max(last, SlotOf(target));
  }
  return std::ranges::upper_bound(entries_, last, {}, &Entry::first_output) - entries_.begin();
}

size_t Recording::SlotsBefore(size_t entry) const {
  return entry < entries_.size() ? static_cast<size_t>(entries_[entry].first_output)
                                 : types_.size();
}

void Recording::AddSlot(const Value& value) {
  if (IsFloat(value.dtype())) slots_.emplace(value.impl().identity, types_.size());
  types_.push_back(value.type());
}

void Recording::RequireActive() const {
  if (is_active()) return;
  throw Error(absl::FailedPreconditionError(
      state_ == State::kUsedUp
          ? "this tape has given its gradients; make it with Tape::kPersistent to use it again"
          : "a gradient function cannot use the tape that is calling it"));
}

void Recording::Watch(const Value& value) {
  RequireActive();
  Context* home = value.impl().context();
  if (home == nullptr || &home->current() != &context().current()) {
    Fail("a tape can watch only values of its own context; Import this %s first",
         ToString(value.type()));
  }
  if (SlotOf(value) == kNoSlot) AddSlot(value);
}

void Recording::Record(const Op& op, const OpCall& call, ValueSpan outputs) {
  // A persistent tape records its own way back too, since a later target may use those gradients.
  if (!is_active() && lifetime_ == Tape::kOneUse) return;
  if (std::ranges::none_of(outputs, [](const Value& v) { return IsFloat(v.dtype()); })) return;
  Entry entry{&op, nullptr, {}, static_cast<int>(types_.size()), static_cast<int>(outputs.size())};
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    entry.inputs.push_back(i < op.first_outline ? SlotOf(call.inputs[i]) : kNoSlot);
  }
  if (std::ranges::all_of(entry.inputs, [](int slot) { return slot == kNoSlot; })) return;
  if (const GradientFactory* factory = FindGradient(op)) {
    entry.gradient = (*factory)(call, outputs);
    if (entry.gradient == nullptr) return;
  }
  for (const Value& output : outputs) AddSlot(output);
  entries_.push_back(std::move(entry));
}

Values Recording::Gradients(Context& context, ValueSpan targets, ValueSpan sources,
                            ValueSpan upstream, GradientOptions options) {
  RequireActive();
  if (!upstream.empty() && upstream.size() != targets.size()) {
    Fail("there are %d upstream gradients for %d targets", upstream.size(), targets.size());
  }
  state_ = State::kGoingBack;
  bool used_up = false;
  const absl::Cleanup finish = [&] {
    state_ = used_up ? State::kUsedUp : State::kRecording;
    if (used_up) Clear();
  };
  BackwardPass pass(*this, context, targets, sources, options);
  for (size_t i = 0; i < targets.size(); ++i) {
    if (upstream.empty()) {
      pass.Seed(targets[i], {});
    } else if (!upstream[i].is_absent()) {
      pass.Seed(targets[i], upstream[i]);
    }
  }
  used_up = lifetime_ == Tape::kOneUse;
  pass.Run();
  Values gradients;
  for (size_t i = 0; i < sources.size(); ++i) {
    Value gradient = pass.GradientOf(sources[i]);
    if (!gradient) gradient = NoGradientFor(i, sources[i], SlotOf(sources[i]) != kNoSlot);
    gradients.push_back(std::move(gradient));
  }
  return gradients;
}

void Recording::Clear() {
  slots_ = decltype(slots_)();
  types_ = decltype(types_)();
  entries_ = decltype(entries_)();
}

Tape::Tape(Context& context, Lifetime lifetime)
    : recording_(std::make_unique<Recording>(context.current(), lifetime)) {}

Tape::~Tape() = default;

void Tape::Watch(const Value& value) { recording_->Watch(value); }

Value Tape::Watch(Tensor tensor) {
  Value value = recording_->context().Import(std::move(tensor));
  Watch(value);
  return value;
}

Values Tape::Gradients(const Value& target, ValueSpan sources, GradientOptions options) {
  return Gradients(recording_->context(), {target}, sources, {}, options);
}

Values Tape::Gradients(Context& context, ValueSpan targets, ValueSpan sources, ValueSpan upstream,
                       GradientOptions options) {
  return recording_->Gradients(context.current(), targets, sources, upstream, options);
}

}  // namespace gradpool::autodiff
