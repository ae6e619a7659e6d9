// A worker's variables at addresses that never change, with no copy from each result.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/system/descriptor.h"
#include "client/segment_pool.h"
#include "gradpool/model.h"

namespace gradpool::client {

// A range of addresses onto which one result after another is mapped, copy on write. So a write to
// it leaves the result as it was, and the page tables say whether there has been any.
//
// The result itself must not be written to while it is shown. Not thread-safe, but other threads
// may read the variables at any time.
class Overlay {
 public:
  using Bytes = std::span<const std::byte>;

  // Has the model's later results lie where they can be mapped. Call it before any other thread
  // uses the model.
  static void Prepare(const Model& model);

  // Shows these variables of one result. Null if they are few bytes, if they lie where they cannot
  // be mapped, or if the system cannot tell which pages were written.
  static std::shared_ptr<Overlay> Of(std::span<const Bytes> variables);

  ~Overlay();
  Overlay(const Overlay&) = delete;
  Overlay& operator=(const Overlay&) = delete;

  std::byte* address(size_t variable) const { return Range(kShown) + places_[variable].offset; }

  // Shows another result in place of the last and of any writes to it, and returns which variables
  // that has changed. No value, and no change, unless they lie in it as they did in the first.
  std::optional<std::vector<size_t>> Show(std::span<const Bytes> variables);

  // The share of its pages that have been written to since the last result was shown.
  double WrittenShare() const { return WrittenShare(kShown); }

  // Lets go of all but the result that is shown, for when no other is to come.
  void Unpark();

 private:
  struct Place {
    uint64_t offset;
    uint64_t size;
    bool operator==(const Place&) const = default;
  };
  // A worker's results take turns in two segments. Filling page tables would take half as long as
  // a copy, so those of the last result are *parked* in one of two more ranges until its next turn.
  static constexpr int kShown = 2;

  Overlay(std::byte* ranges, uint64_t size, std::vector<Place> places);
  static std::vector<Place> PlacesIn(const wire::Segment& segment,
                                     std::span<const Bytes> variables);

  std::byte* Range(int number) const;
  double WrittenShare(int range) const;
  bool Map(const wire::Segment& segment, int range) const;
  bool Move(int from, int to) const;
  void Unmap(int range) const;
  std::vector<size_t> DifferingFrom(const std::byte* result) const;
  std::vector<size_t> Replace(const SegmentPool::Rental& rental);

  std::byte* const ranges_;
  const uint64_t size_;  // Of what is mapped in each.
  const std::vector<Place> places_;
  const Descriptor page_table_;
  std::shared_ptr<std::byte> shown_;  // Keeps the segment from being reused.
  uint64_t shown_id_ = 0;
  uint64_t parked_id_ = 0;
  int parked_in_ = 0;
};

}  // namespace gradpool::client
