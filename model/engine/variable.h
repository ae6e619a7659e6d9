// A dense variable and its optimizer's state.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "gradpool/tensor.h"
#include "model/engine/trainable.h"
#include "model/layout.h"
#include "model/optimizers/rule.h"

namespace gradpool {

// It writes only to tensors that are exclusive, and replaces the others. State is allocated at the
// first update.
class Variable final : public Trainable {
 public:
  // The optimizer's state, in tensors that nobody else holds.
  struct State {
    // From what ModelState has, which has passed CheckOptimizerState.
    static State From(const NamedTensors& named, const Rule& rule, const Tensor& value);

    Tally tally;
    std::optional<Tensor> master;
    std::array<std::optional<Tensor>, kMaxSlots> slots;
  };

  // Both arguments must outlive this.
  Variable(const Layout::Entry& entry, Tensor& value) : entry_(&entry), value_(&value) {}

  const Tensor& value() const { return *value_; }
  // Keeps the state, except for the master.
  void Assign(Tensor value);
  // Replaces the elements where `mask` is true, in the master too.
  void Edit(const Tensor& value, const Tensor& mask);

  void BeginUpdate(const RuleAtStep& rule, const Tensor* indices, Executor& executor) override;
  void Update(size_t begin, size_t count, const std::byte* gradient) override;
  void EndUpdate() override { old_value_.reset(); }
  const Tally& tally() const override { return state_.tally; }

  const State& state() const { return state_; }
  void set_state(State state) { state_ = std::move(state); }
  // Shares the tensors. Empty if there is no state yet.
  NamedTensors NamedState(const Rule& rule) const;

 private:
  void UpdateRun(size_t first, size_t count, const std::byte* gradient);

  const Layout::Entry* entry_;
  Tensor* value_;
  State state_;

  // During an update.
  const RuleAtStep* rule_ = nullptr;
  const Tensor* indices_ = nullptr;
  std::optional<Tensor> old_value_;  // If a reader holds it.
  bool starts_momentum_ = false;
};

}  // namespace gradpool
