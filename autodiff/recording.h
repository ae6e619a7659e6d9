// What a tape holds.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "autodiff/op.h"

namespace gradpool::autodiff {

// The operations of one context that depend on a watched value, in the order in which they ran.
// Each value that may get a gradient has a numbered slot. The values themselves are not held: a
// gradient function keeps what it needs.
class Recording {
 public:
  Recording(Context& context, Tape::Lifetime lifetime);
  ~Recording();
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;

  // Throws if it has ended.
  Context& context() const;
  bool is_active() const { return state_ == State::kRecording; }

  void Watch(const Value& value);
  void Record(const Op& op, const OpCall& call, ValueSpan outputs);
  Values Gradients(Context& context, ValueSpan targets, ValueSpan sources, ValueSpan upstream,
                   GradientOptions options);

 private:
  enum class State { kRecording, kGoingBack, kUsedUp };
  static constexpr int kNoSlot = -1;

  struct Entry {
    const Op* op;
    std::unique_ptr<GradientFunction> gradient;  // Null if the op has none.
    absl::InlinedVector<int, 4> inputs;          // Slots, or kNoSlot.
    int first_output;                            // The outputs' slots are consecutive.
    int num_outputs;
  };
  class BackwardPass;

  int SlotOf(const Value& value) const;
  size_t EntriesUpTo(ValueSpan targets) const;
  size_t SlotsBefore(size_t entry) const;
  void AddSlot(const Value& value);
  void RequireActive() const;
  void Clear();

  const Context::Handle context_;
  const Tape::Lifetime lifetime_;
  State state_ = State::kRecording;
  absl::flat_hash_map<uint64_t, int> slots_;  // By identity, for floats only.
  std::vector<Type> types_;                   // By slot.
  std::deque<Entry> entries_;  // An entry stays in place while its gradient adds more.
};

}  // namespace gradpool::autodiff
