#include "model/engine/changes.h"

#include <algorithm>

#include "tensor/kernels.h"

namespace gradpool {

Tensor Changes::Round(const std::string& name, const Tensor& before, const Tensor& after) {
  Tensor value = after.Clone();
  const std::span<float> elements = value.mutable_values<float>();
  kernels::Accumulate(DType::kFloat32, before.data(), -1.F, elements);
  if (value.size() >= kLeastWorthPacking &&
      kernels::AllFinite(DType::kFloat32, value.data(), elements.size())) {
    const Int4Blocks packed = PackInt4(elements);
    Unpack(packed, elements);
    bytes += packed.codes.byte_size() + packed.scales.byte_size();
    added[name] = packed;
  } else {
    bytes += value.byte_size();
    added[name] = value.Clone();
  }
  kernels::Accumulate(DType::kFloat32, before.data(), 1.F, elements);
  return value;
}

}  // namespace gradpool
