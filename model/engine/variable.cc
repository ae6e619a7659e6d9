#include "model/engine/variable.h"

#include <cstring>
#include <utility>

#include "model/optimizers/state.h"
#include "model/optimizers/update.h"
#include "model/sizes.h"
#include "tensor/kernels.h"
#include "tensor/prefetch.h"

namespace gradpool {

Variable::State Variable::State::From(const NamedTensors& named, const Rule& rule,
                                      const Tensor& value) {
  State state = {.tally = TallyIn(named, {})};
  if (named.contains(kMasterName)) state.master = MasterOf(value, named);
  for (size_t slot = 0; slot < kMaxSlots; ++slot) {
    const char* name = rule.SlotName(slot);
    if (name == nullptr || !named.contains(name)) continue;
    state.slots[slot] = named.at(name).Cast(WideType(value.dtype()));
    MakeExclusive(*state.slots[slot]);
  }
  return state;
}

void Variable::Assign(Tensor value) {
  *value_ = std::move(value);
  state_.master.reset();
}

void Variable::Edit(const Tensor& value, const Tensor& mask) {
  const auto replace = [&](Tensor& target) {
    MakeExclusive(target);
    const Tensor source = value.Cast(target.dtype());
    const size_t bytes = SizeOf(target.dtype());
    for (size_t i = 0; i < mask.byte_size(); ++i) {
      if (mask.data()[i] == std::byte{0}) continue;
      std::memcpy(target.mutable_data() + i * bytes, source.data() + i * bytes, bytes);
    }
  };
  replace(*value_);
  if (state_.master) replace(*state_.master);
}

void Variable::BeginUpdate(const RuleAtStep& rule, const Tensor* indices, Executor& /*executor*/) {
  rule_ = &rule;
  indices_ = indices;
  state_.tally = rule.tally;
  starts_momentum_ = !state_.slots[0];
  for (size_t i = 0; i < kMaxSlots; ++i) {
    const Slot& slot = rule.rule->slots[i];
    if (slot.name == nullptr) continue;
    if (!state_.slots[i]) {
      state_.slots[i] =
          Tensor::Full(WideType(entry_->dtype), SlotShape(*rule.rule, entry_->shape), slot.initial);
    }
    MakeExclusive(*state_.slots[i]);
  }
  if (NeedsMaster(entry_->dtype)) {
    if (!state_.master) state_.master = value_->Cast(DType::kFloat32);
    MakeExclusive(*state_.master);
  }
  if (indices != nullptr) {
    MakeExclusive(*value_);
  } else if (!value_->IsExclusive()) {
    old_value_ = std::exchange(*value_, Tensor::Uninitialized(entry_->dtype, entry_->shape));
  }
}

void Variable::Update(size_t begin, size_t count, const std::byte* gradient) {
  if (indices_ == nullptr && !rule_->rule->rowwise) return UpdateRun(begin, count, gradient);
  const size_t row_size = entry_->row_size;
  const size_t row_bytes = row_size * SizeOf(WideType(entry_->dtype));
  for (size_t i = begin / row_size, end = (begin + count) / row_size; i < end; ++i) {
    const size_t row = indices_ == nullptr ? i : indices_->values<int64_t>()[i];
    UpdateRun(row * row_size, row_size, gradient);
    gradient += row_bytes;
  }
}

void Variable::UpdateRun(size_t first, size_t count, const std::byte* gradient) {
  const Rule& rule = *rule_->rule;
  const DType dtype = entry_->dtype;
  const size_t wide = SizeOf(WideType(dtype));
  std::byte* weights = (state_.master ? *state_.master : *value_).mutable_data() + first * wide;
  const bool moved = old_value_ && !state_.master;
  Elements elements = {.dtype = dtype,
                       .count = count,
                       .gradient = gradient,
                       .old_weights = moved ? old_value_->data() + first * wide : weights,
                       .weights = weights,
                       .starts_momentum = starts_momentum_,
                       .ahead = indices_ == nullptr ? std::ptrdiff_t{kPrefetchBytes} : 0};
  const size_t in_slot = rule.rowwise ? first / entry_->row_size : first;
  for (size_t i = 0; i < kMaxSlots; ++i) {
    if (rule.slots[i].name == nullptr) continue;
    elements.slots[i] = state_.slots[i]->mutable_data() + in_slot * wide;
  }
  UpdateElements(*rule_, {&elements, 1});
  if (state_.master) {
    kernels::Store(state_.master->values<float>().subspan(first, count), dtype,
                   value_->mutable_data() + first * SizeOf(dtype));
  }
}

NamedTensors Variable::NamedState(const Rule& rule) const {
  NamedTensors named;
  if (state_.master) named[kMasterName] = *state_.master;
  for (size_t slot = 0; slot < kMaxSlots; ++slot) {
    if (state_.slots[slot]) named[rule.SlotName(slot)] = *state_.slots[slot];
  }
  if (state_.tally.updates > 0 || !named.empty()) PutTally(state_.tally, named);
  return named;
}

}  // namespace gradpool
