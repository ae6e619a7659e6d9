#include "model/optimizers/state.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "base/status.h"
#include "base/text/text.h"
#include "model/layout.h"
#include "tensor/kernels.h"

namespace gradpool {
namespace {

// PyTorch keeps the count as a float, so any dtype will do.
absl::Status CheckUpdates(const Tensor& value) {
  if (value.size() != 1) {
    return InvalidArgument("state \"step\" must be a scalar, not %s", Describe(value));
  }
  if (value.is_outline()) return absl::OkStatus();
  const double updates = value.item();
  if (updates >= 0 && updates <= 0x1p53 && updates == std::floor(updates)) return absl::OkStatus();
  return InvalidArgument("state \"step\" is %g, and must be a whole number from 0 to 2^53",
                         updates);
}

absl::Status CheckMuProduct(const Tensor& value) {
  if (value.size() == 1 && (value.is_outline() || (value.item() >= 0 && value.item() <= 1)))
    return absl::OkStatus();
  return InvalidArgument("state \"mu_product\" must be a scalar from 0 to 1");
}

bool HasSquares(const Rule& rule, const std::string& name) {
  return std::ranges::any_of(rule.description->slots, [&](const SlotDescription& slot) {
    return slot.has_squares && slot.name == name;
  });
}

bool HasNegative(const Tensor& value) {
  return VisitWideType(value.dtype(), [&]<typename T>(T) {
    return std::ranges::any_of(value.values<T>(), [](T element) { return element < 0; });
  });
}

absl::Status CheckEntry(const Rule& rule, DType dtype, const Shape& shape, const std::string& name,
                        const Tensor& value) {
  if (name == kUpdatesName) return CheckUpdates(value);
  std::vector<std::string> names = {kUpdatesName};
  if (rule.description->kind == Optimizer::Kind::kNAdam) {
    if (name == kMuProductName) return CheckMuProduct(value);
    names.emplace_back(kMuProductName);
  }
  for (size_t slot = 0; slot < kMaxSlots; ++slot) {
    if (const char* known = rule.SlotName(slot)) names.emplace_back(known);
  }
  if (NeedsMaster(dtype)) names.emplace_back(kMasterName);
  if (std::ranges::count(names, name) == 0) {
    return InvalidArgument("its optimizer has no state %s; it has %s", Quote(name),
                           QuoteList(names));
  }
  const std::string what = "state " + Quote(name);
  // PyTorch keeps the state of 16-bit weights in 16 bits.
  const DType wanted = value.dtype() == dtype ? dtype : WideType(dtype);
  GP_RETURN_IF_ERROR(
      CheckForm(value, wanted, name == kMasterName ? shape : SlotShape(rule, shape), what));
  GP_RETURN_IF_ERROR(CheckFinite(value, what));
  if (HasSquares(rule, name) && !value.is_outline() && HasNegative(value.Cast(WideType(dtype)))) {
    return InvalidArgument("%s has a negative value, and must have none", what);
  }
  return absl::OkStatus();
}

}  // namespace

Shape SlotShape(const Rule& rule, const Shape& weights) {
  return rule.rowwise && !weights.empty() ? Shape{weights.front()} : weights;
}

absl::Status CheckOptimizerState(const Rule* rule, DType dtype, const Shape& shape,
                                 const NamedTensors& state) {
  if (rule == nullptr && !state.empty()) {
    return InvalidArgument("no optimizer on the server trains it, so it cannot have the state %s",
                           QuoteKeys(state));
  }
  for (const auto& [name, value] : state) {
    GP_RETURN_IF_ERROR(CheckEntry(*rule, dtype, shape, name, value));
  }
  return absl::OkStatus();
}

Tally TallyIn(const NamedTensors& state, Tally otherwise) {
  if (state.contains(kUpdatesName))
    otherwise.updates = static_cast<int64_t>(state.at(kUpdatesName).item());
  if (state.contains(kMuProductName)) otherwise.mu_product = state.at(kMuProductName).item();
  return otherwise;
}

void PutTally(const Tally& tally, NamedTensors& state) {
  state[kUpdatesName] = Tensor::Scalar(tally.updates);
  if (tally.mu_product != 1) state[kMuProductName] = Tensor::Scalar(tally.mu_product);
}

Tensor MasterOf(const Tensor& weights, const NamedTensors& state) {
  Tensor master = weights.Cast(DType::kFloat32);
  const auto found = state.find(kMasterName);
  if (found == state.end()) return master;
  const Tensor finer = found->second.Cast(DType::kFloat32);
  const Tensor rounded = finer.Cast(weights.dtype());
  const std::span<float> out = master.mutable_values<float>();
  for (size_t i = 0; i < out.size(); ++i) {
    const bool agree = std::memcmp(rounded.data() + 2 * i, weights.data() + 2 * i, 2) == 0;
    if (agree) out[i] = finer.values<float>()[i];
  }
  return master;
}

}  // namespace gradpool
