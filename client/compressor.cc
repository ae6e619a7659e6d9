#include "client/compressor.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "client/shared_tensors.h"
#include "tensor/kernels.h"
#include "wire/frames/gradients.h"

namespace gradpool::client {
namespace {

using enum Compression::Gradients;

// Whether it is a float32 variable or table that is trained.
bool IsCompressible(const ModelSpec& spec, const std::string& name) {
  if (const auto table = spec.tables.find(name); table != spec.tables.end())
    return table->second.dtype == DType::kFloat32;
  const auto variable = spec.variables.find(name);
  return variable != spec.variables.end() && variable->second.dtype() == DType::kFloat32 &&
         !spec.buffers.contains(name);
}

}  // namespace

Leftovers::Values Leftovers::Take(uint64_t incarnation) {
  MutexLock lock(mu_);
  if (std::exchange(incarnation_, incarnation) != incarnation) values_.clear();
  return std::exchange(values_, {});
}

void Leftovers::Add(Values values, uint64_t incarnation) {
  MutexLock lock(mu_);
  if (incarnation != incarnation_) return;
  values_.merge(values);
  for (const auto& [key, more] : values) {
    Tensor& sum = values_.at(key);
    if (sum.shape() == more.shape())
      kernels::Accumulate(DType::kFloat32, more.data(), 1.F, sum.mutable_values<float>());
  }
}

Compressor::Compressor(const Compression& compression, const ModelSpec& spec, Leftovers& leftovers,
                       uint64_t incarnation, double weight)
    : compression_(compression),
      spec_(spec),
      leftovers_(leftovers),
      incarnation_(incarnation),
      weight_(static_cast<float>(std::clamp(weight, 0.0, 1e30))),
      packs_(compression.gradients != kWhole && std::isnormal(weight_)) {
  if (packs_) before_ = leftovers.Take(incarnation);
}

Compressor::~Compressor() {
  if (packs_) leftovers_.Add(std::move(before_), incarnation_);
}

void Compressor::Accepted() {
  if (packs_) leftovers_.last_weight = weight_;
  for (auto& [key, value] : after_) before_[key] = std::move(value);
}

wire::Rounding Compressor::RoundingOf(const std::string& name) const {
  return compression_.round_to && IsCompressible(spec_, name) ? compression_.round_to
                                                              : std::nullopt;
}

void Compressor::Encode(const NamedGradients& share, wire::PayloadWriter& payload,
                        v1::PushRequest& push) {
  push.set_rounded(compression_.round_to.has_value());
  std::vector<std::pair<const std::string*, Tensor>> to_pack;
  std::vector<std::pair<const std::string*, const IndexedSlices*>> sparse;
  for (const auto& [name, gradient] : share) {
    const auto* dense = std::get_if<Tensor>(&gradient);
    if (dense == nullptr) {
      sparse.emplace_back(&name, &std::get<IndexedSlices>(gradient));
    } else if (std::optional<Tensor> values = ToPack(name, *dense)) {
      to_pack.emplace_back(&name, *std::move(values));
    } else {
      payload.Put(name, *dense, *push.mutable_gradient_list(), RoundingOf(name));
    }
  }
  auto& others = *push.mutable_gradients();
  for (auto& [name, values] : to_pack) Pack(*name, std::move(values), payload, others[*name]);
  for (const auto& [name, slices] : sparse)
    payload.Put(*slices, *others[*name].mutable_sparse(), RoundingOf(*name));
  ++shard_;
}

std::optional<Tensor> Compressor::ToPack(const std::string& name, const Tensor& gradient) const {
  if (!packs_ || gradient.dtype() != DType::kFloat32 || gradient.is_outline() ||
      gradient.size() < kLeastWorthPacking || gradient.size() > INT32_MAX ||
      !IsCompressible(spec_, name)) {
    return std::nullopt;
  }
  Tensor values = gradient.Clone();
  const auto left = before_.find({shard_, name});
  if (left != before_.end() && left->second.shape() == values.shape()) {
    // A mean over a light step, as at an epoch's end, would magnify a heavy push's leftovers.
    const float least = spec_.reduction == Reduction::kMean ? leftovers_.last_weight.load() : 0;
    kernels::Accumulate(DType::kFloat32, left->second.data(), 1 / std::max(weight_, least),
                        values.mutable_values<float>());
  }
  // Packing would hide a NaN, which the server must refuse.
  if (!kernels::AllFinite(DType::kFloat32, values.data(), values.size())) return std::nullopt;
  return values;
}

void Compressor::Pack(const std::string& name, Tensor values, wire::PayloadWriter& payload,
                      v1::Gradient& message) {
  const std::span<float> rest = values.mutable_values<float>();
  if (compression_.gradients == kInt8) {
    wire::Encode(wire::PackInt8(rest), values.shape(), payload, message);
  } else if (compression_.gradients == kInt4) {
    wire::Encode(PackInt4(rest), values.shape(), payload, message);
  } else {
    const int64_t count = std::llround(compression_.top_k_share * static_cast<double>(rest.size()));
    wire::Encode(wire::PackTopK(rest, std::clamp<int64_t>(count, 1, values.size())), values.shape(),
                 payload, message);
  }
  if (weight_ != 1) kernels::Load(DType::kFloat32, values.data(), weight_, rest);
  if (!kernels::AllFinite(DType::kFloat32, values.data(), rest.size())) std::ranges::fill(rest, 0);
  after_[{shard_, name}] = std::move(values);
}

void Widen(const ModelSpec& spec, NamedTensors& tensors, SegmentPool* segments) {
  std::vector<std::pair<Tensor*, uint64_t>> placed;
  uint64_t size = 0;
  for (auto& [name, tensor] : tensors) {
    if (SizeOf(tensor.dtype()) != 2 || !IsCompressible(spec, name)) continue;
    const uint64_t bytes = tensor.size() * sizeof(float);
    size = placed.emplace_back(&tensor, wire::NextOffset(size, bytes)).second + bytes;
  }
  const std::shared_ptr<std::byte> room = RoomForResult(segments, size);
  for (const auto& [tensor, offset] : placed) {
    Tensor wide = room ? Tensor::Adopt(DType::kFloat32, tensor->shape(), room.get() + offset, room)
                       : Tensor::Uninitialized(DType::kFloat32, tensor->shape());
    kernels::Load(tensor->dtype(), tensor->data(), 1.F, wide.mutable_values<float>());
    *tensor = std::move(wide);
  }
}

}  // namespace gradpool::client
