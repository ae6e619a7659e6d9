// Sets of numbers and of positions, whose cost follows their gaps and not their size.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "base/members.h"
#include "gradpool/data.h"

namespace gradpool {

// Intervals that are empty are ignored.
class IntervalSet {
 public:
  IntervalSet() = default;
  explicit IntervalSet(const std::vector<Interval>& intervals);

  void Add(Interval added);
  void Remove(Interval removed);
  // The parts of `interval` that are in the set.
  std::vector<Interval> Within(Interval interval) const;
  bool Contains(int64_t number) const { return !Within({number, number + 1}).empty(); }

  bool empty() const { return ends_.empty(); }
  int64_t size() const;
  // In order, and none touching another.
  std::vector<Interval> intervals() const;
  const std::map<int64_t, int64_t>& ends_by_begin() const { return ends_; }

  bool operator==(const IntervalSet&) const = default;

  GP_MEMBERS(ends)

 private:
  std::map<int64_t, int64_t> ends_;
};

class SpanSet {
 public:
  SpanSet() = default;
  explicit SpanSet(const std::vector<Span>& spans);

  void Add(const Span& span);
  void Add(const SpanSet& other);
  void Remove(const Span& span);
  void Remove(const SpanSet& other);
  // What is in both. The cost follows `other`.
  SpanSet Intersect(const SpanSet& other) const;
  bool Contains(const SpanSet& other) const { return Intersect(other) == other; }
  SpanSet Of(int64_t epoch) const;
  std::vector<int64_t> epochs() const;
  // The first `count` positions, or all if there are fewer.
  SpanSet First(int64_t count) const;
  // The first span for which `is_wanted(const Span&)` holds.
  template <typename Predicate>
  std::optional<Span> Find(Predicate is_wanted) const {
    for (const auto& [epoch, set] : epochs_) {
      for (const auto& [begin, end] : set.ends_by_begin()) {
        if (const Span span = {epoch, begin, end}; is_wanted(span)) return span;
      }
    }
    return std::nullopt;
  }

  bool empty() const { return epochs_.empty(); }
  // Requires that it is not empty.
  Span front() const;
  // The number of positions. It saturates.
  int64_t size() const;
  int64_t num_epochs() const { return static_cast<int64_t>(epochs_.size()); }
  // Those of `last_epoch` and earlier, in order and none touching another.
  std::vector<Span> spans(int64_t last_epoch = INT64_MAX) const;

  bool operator==(const SpanSet&) const = default;

  GP_MEMBERS(epochs)

 private:
  std::map<int64_t, IntervalSet> epochs_;  // None is empty.
};

}  // namespace gradpool
