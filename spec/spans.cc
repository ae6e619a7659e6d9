#include "spec/spans.h"

#include <algorithm>

namespace gradpool {

IntervalSet::IntervalSet(const std::vector<Interval>& intervals) {
  for (const Interval& interval : intervals) Add(interval);
}

void IntervalSet::Add(Interval added) {
  if (added.begin >= added.end) return;
  auto next = ends_.upper_bound(added.begin);
  if (next != ends_.begin() && std::prev(next)->second >= added.begin) --next;
  while (next != ends_.end() && next->first <= added.end) {
    added = {std::min(added.begin, next->first), std::max(added.end, next->second)};
    next = ends_.erase(next);
  }
  ends_.emplace_hint(next, added.begin, added.end);
}

void IntervalSet::Remove(Interval removed) {
  if (removed.begin >= removed.end) return;
  auto next = ends_.upper_bound(removed.begin);
  if (next != ends_.begin() && std::prev(next)->second > removed.begin) --next;
  while (next != ends_.end() && next->first < removed.end) {
    const Interval old = {next->first, next->second};
    next = ends_.erase(next);
    if (old.begin < removed.begin) ends_.emplace_hint(next, old.begin, removed.begin);
    if (old.end > removed.end) ends_.emplace_hint(next, removed.end, old.end);
  }
}

std::vector<Interval> IntervalSet::Within(Interval interval) const {
  std::vector<Interval> parts;
  auto next = ends_.upper_bound(interval.begin);
  if (next != ends_.begin() && std::prev(next)->second > interval.begin) --next;
  for (; next != ends_.end() && next->first < interval.end; ++next) {
    parts.push_back({std::max(next->first, interval.begin), std::min(next->second, interval.end)});
  }
  return parts;
}

int64_t IntervalSet::size() const {
  int64_t size = 0;
  for (const auto& [begin, end] : ends_) size += end - begin;
  return size;
}

std::vector<Interval> IntervalSet::intervals() const {
  std::vector<Interval> all;
  all.reserve(ends_.size());
  for (const auto& [begin, end] : ends_) all.push_back({begin, end});
  return all;
}

SpanSet::SpanSet(const std::vector<Span>& spans) {
  for (const Span& span : spans) Add(span);
}

void SpanSet::Add(const Span& span) {
  if (span.begin < span.end) epochs_[span.epoch].Add({span.begin, span.end});
}

void SpanSet::Add(const SpanSet& other) {
  for (const Span& span : other.spans()) Add(span);
}

void SpanSet::Remove(const Span& span) {
  const auto found = epochs_.find(span.epoch);
  if (found == epochs_.end()) return;
  found->second.Remove({span.begin, span.end});
  if (found->second.empty()) epochs_.erase(found);
}

void SpanSet::Remove(const SpanSet& other) {
  for (const Span& span : other.spans()) Remove(span);
}

SpanSet SpanSet::Intersect(const SpanSet& other) const {
  SpanSet both;
  for (const Span& span : other.spans()) {
    const auto found = epochs_.find(span.epoch);
    if (found == epochs_.end()) continue;
    for (const Interval& part : found->second.Within({span.begin, span.end})) {
      both.Add({span.epoch, part.begin, part.end});
    }
  }
  return both;
}

SpanSet SpanSet::Of(int64_t epoch) const {
  SpanSet part;
  if (const auto found = epochs_.find(epoch); found != epochs_.end()) part.epochs_.insert(*found);
  return part;
}

std::vector<int64_t> SpanSet::epochs() const {
  std::vector<int64_t> all;
  all.reserve(epochs_.size());
  for (const auto& [epoch, set] : epochs_) all.push_back(epoch);
  return all;
}

SpanSet SpanSet::First(int64_t count) const {
  SpanSet first;
  for (Span span : spans()) {
    span.end = span.begin + std::min(span.size(), count);
    count -= span.size();
    first.Add(span);
  }
  return first;
}

Span SpanSet::front() const {
  const auto& [epoch, set] = *epochs_.begin();
  const auto& [begin, end] = *set.ends_by_begin().begin();
  return {epoch, begin, end};
}

int64_t SpanSet::size() const {
  int64_t size = 0;
  for (const auto& [epoch, set] : epochs_) size += std::min(set.size(), INT64_MAX - size);
  return size;
}

std::vector<Span> SpanSet::spans(int64_t last_epoch) const {
  std::vector<Span> all;
  for (const auto& [epoch, set] : epochs_) {
    if (epoch > last_epoch) break;
    for (const auto& [begin, end] : set.ends_by_begin()) all.push_back({epoch, begin, end});
  }
  return all;
}

}  // namespace gradpool
