#include "model/tables/sightings.h"

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

namespace gradpool {
namespace {

// An id, a count and the hash table's control byte.
constexpr size_t kBytesPerSlot = 17;

// A newer Abseil reports a capacity of 1 for a table that has allocated nothing.
template <typename Table>
uint64_t BytesOf(const Table& table) {
  return table.capacity() > 1 ? table.capacity() * kBytesPerSlot : 0;
}

}  // namespace

int64_t Sightings::CountOf(int64_t id) const {
  for (const Counts& counts : generations_) {
    if (const auto found = counts.find(id); found != counts.end())
      return static_cast<int64_t>(found->second.sightings);
  }
  return 0;
}

void Sightings::Set(int64_t id, int64_t count) {
  auto& [young, old] = generations_;
  if (young.size() >= kGeneration && !young.contains(id)) {
    old = std::exchange(young, {});
    has_aged_ = true;
  }
  old.erase(id);
  young[id] = {static_cast<uint64_t>(count), true};
}

void Sightings::Forget(int64_t id) {
  for (Counts& counts : generations_) counts.erase(id);
}

uint64_t Sightings::byte_size() const {
  return BytesOf(generations_[0]) + BytesOf(generations_[1]);
}

uint64_t Sightings::BytesAfter(size_t more) const {
  if (more == 0) return byte_size();
  // The hash table doubles when it is seven eighths full.
  const auto bytes = [](size_t ids) { return std::bit_ceil(ids + ids / 7 + 1) * kBytesPerSlot; };
  const size_t young = generations_[0].size() + more;
  const uint64_t needed =
      young > kGeneration ? 2 * bytes(kGeneration) : bytes(young) + BytesOf(generations_[1]);
  return std::max(needed, byte_size());
}

std::optional<Tensor> Sightings::TakeUnsaved() {
  std::optional<Tensor> unsaved;
  if (!std::exchange(has_aged_, false)) unsaved = SaveIf(/*only_unsaved=*/true);
  for (Counts& counts : generations_) {
    for (auto& [id, count] : counts) count.is_unsaved = false;
  }
  return unsaved;
}

Tensor Sightings::SaveIf(bool only_unsaved) const {
  std::vector<std::array<int64_t, 3>> entries;
  entries.reserve(size());
  for (const int64_t age : {0, 1}) {
    for (const auto& [id, count] : generations_[age]) {
      if (count.is_unsaved || !only_unsaved)
        entries.push_back({id, static_cast<int64_t>(count.sightings), age});
    }
  }
  std::ranges::sort(entries);
  Tensor saved = Tensor::Uninitialized(DType::kInt64, {std::ssize(entries), 3});
  auto out = saved.mutable_values<int64_t>().begin();
  for (const auto& entry : entries) out = std::ranges::copy(entry, out).out;
  return saved;
}

void Sightings::Restore(const Tensor& saved) {
  const auto values = saved.values<int64_t>();
  for (size_t at = 0; at < values.size(); at += 3) {
    Forget(values[at]);
    Counts& counts = generations_[values[at + 2] == 0 ? 0 : 1];
    if (counts.size() < kGeneration && values[at + 1] > 0)
      counts[values[at]] = {static_cast<uint64_t>(values[at + 1]), false};
  }
}

}  // namespace gradpool
