// How often ids that have no row yet have been seen.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "gradpool/tensor.h"
#include "model/tables/id_hash.h"

namespace gradpool {

// The counts are exact, and bounded in number: there are two generations, and when the young one is
// full the old one is forgotten. So an id's count lasts until at least kGeneration other waiting
// ids have been seen after it.
class Sightings {
 public:
  static constexpr size_t kGeneration = 400'000;

  int64_t CountOf(int64_t id) const;
  void Set(int64_t id, int64_t count);
  void Forget(int64_t id);

  size_t size() const { return generations_[0].size() + generations_[1].size(); }
  // The memory that it has, and at most what it would have after `more` calls of Set.
  uint64_t byte_size() const;
  uint64_t BytesAfter(size_t more) const;

  // int64[size(), 3] in the order of the ids: the id, its count, and 1 in the old generation.
  Tensor Save() const { return SaveIf(/*only_unsaved=*/false); }
  // As Save, for the counts that have been set since the last call. No value if a generation has
  // been forgotten since, which changes them all.
  std::optional<Tensor> TakeUnsaved();
  // Takes any int64[n, 3], and keeps what fits.
  void Restore(const Tensor& saved);

 private:
  struct Count {
    uint64_t sightings : 63;
    bool is_unsaved : 1;
  };
  using Counts = absl::flat_hash_map<int64_t, Count, IdHash>;

  Tensor SaveIf(bool only_unsaved) const;

  std::array<Counts, 2> generations_;  // The young one first. An id is in at most one.
  bool has_aged_ = false;              // Since TakeUnsaved.
};

}  // namespace gradpool
