#include "client/feed.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "base/status.h"
#include "base/text/text.h"

namespace gradpool::client {
namespace {

using Outcome = Loader::Awaited::Outcome;

// More batches than any loop sums for one push.
constexpr int64_t kMostRestarts = 4096;
constexpr int64_t kMostQueued = int64_t{1} << 16;

uint64_t NextMoment() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

bool Overlap(const Span& a, const Span& b) {
  return a.epoch == b.epoch && a.begin < b.end && b.begin < a.end;
}

Span FileOf(const Span& span) {
  return {span.epoch, EndOfFile(span.begin) - kFilePositions, EndOfFile(span.begin)};
}

// The spans, cut where files end.
std::vector<Span> ByFile(const SpanSet& spans) {
  std::vector<Span> parts;
  for (Span span : spans.spans()) {
    for (; span.begin < span.end; span.begin = EndOfFile(span.begin)) {
      parts.push_back({span.epoch, span.begin, std::min(span.end, EndOfFile(span.begin))});
    }
  }
  return parts;
}

}  // namespace

int64_t Feed::epoch() const {
  MutexLock lock(mu_);
  return epoch_;
}

void Feed::SetEpoch(int64_t epoch) {
  MutexLock lock(mu_);
  epoch_ = epoch;
  was_cut_short_ = has_pushed_ = has_drawn_ = false;
}

void Feed::ReadAhead(int64_t pieces, int64_t readers, int64_t ranks) {
  MutexLock lock(mu_);
  ranks_ = std::clamp<int64_t>(ranks, 1, kMostQueued);
  ahead_ = std::clamp<int64_t>(pieces, 0, kMostQueued);
  files_.assign(std::clamp<int64_t>(readers, 1, kMostQueued), {});
}

int64_t Feed::num_in_hand() const {
  MutexLock lock(mu_);
  return std::ssize(hand_);
}

SpanSet Feed::Kept() const {
  SpanSet kept = pushing_;
  for (const auto& [ticket, batch] : drawn_) kept.Add(batch);
  for (const SpanSet& batch : hand_) kept.Add(batch);
  return kept;
}

SpanSet Feed::Queued() const {
  SpanSet queued(whole_);
  for (const SpanSet* stage : {&unplanned_, &planned_, &scraps_}) queued.Add(*stage);
  return queued;
}

BatchRequest Feed::Request(int64_t wanted) const {
  return {.dataset = dataset_,
          .epoch = epoch_,
          .epochs = begun_.intervals(),
          .kept = Kept().spans(),
          .queued = Queued().spans(),
          .absent = absent_.spans(),
          .wanted = wanted};
}

// Enough to last until the next push, so that the loop needs no call of its own.
int64_t Feed::Wanted(int64_t until_push) const {
  const int64_t size = dataset_.batch_size;
  const int64_t lacking = dataset_.is_stream
                              ? std::ssize(files_) + 1 - std::ssize(ByFile(unplanned_))
                              : ahead_ + until_push * ranks_ - (Queued().size() + size - 1) / size;
  return std::clamp<int64_t>(lacking, 0, kMostQueued);
}

void Feed::Receive(const BatchRequest& request, const BatchGrant& grant) {
  absent_.Remove(SpanSet(request.absent));
  for (const Interval& epochs : grant.epochs) begun_.Add(epochs);
  // A pass that has ended since the request was made will not use them.
  if (!is_in_pass_) return;
  unplanned_ = SpanSet(grant.queued);
  planned_ = unplanned_.Intersect(planned_);
  scraps_ = unplanned_.Intersect(scraps_);
  std::erase_if(whole_, [&](const Span& span) {
    mu_.AssertHeld();
    return !unplanned_.Contains(SpanSet({span}));
  });
  for (const SpanSet& later : {planned_, scraps_, SpanSet(whole_), Kept(), absent_}) {
    unplanned_.Remove(later);
  }
  scraps_are_last_ = grant.is_last;
}

SpanSet Feed::JoinScraps() const {
  for (const int64_t epoch : scraps_.epochs()) {
    const SpanSet scraps = scraps_.Of(epoch);
    if (scraps.size() >= dataset_.batch_size) return scraps.First(dataset_.batch_size);
  }
  return {};
}

bool Feed::HasLastScraps() const {
  return scraps_are_last_ && !scraps_.empty() && unplanned_.empty() && planned_.empty();
}

std::optional<Feed::Need> Feed::NextNeed(const Bookmark& seen) {
  MutexLock lock(mu_);
  is_in_pass_ = true;
  if (seen.incarnation != job_.incarnation || seen.step > newest_step_) newest_step_ = seen.step;
  if (!hand_.empty() && !hand_trained_at_) hand_trained_at_ = seen;
  if (HasLastScraps() && dataset_.drop_last) absent_.Add(std::exchange(scraps_, {}));
  if (!unplanned_.empty() || !planned_.empty() || !whole_.empty() || !JoinScraps().empty() ||
      HasLastScraps()) {
    return std::nullopt;
  }
  Need need = {Request(Wanted(std::max(per_push_ * stock_, std::ssize(hand_) + 1)))};
  if (!hand_.empty() || !drawn_.empty()) need.unpushed = hand_trained_at_.value_or(seen);
  return need;
}

absl::StatusOr<Outcome> Feed::Hear(const Need& need, BatchOutcome outcome, const BatchGrant& grant,
                                   const Bookmark& job) {
  MutexLock lock(mu_);
  Receive(need.request, grant);
  if (job.incarnation != job_.incarnation) counted_ = {};
  job_ = job;
  newest_step_ = job.step;
  if (outcome == BatchOutcome::kGranted) return Outcome::kMore;
  if (outcome == BatchOutcome::kBusy) return Outcome::kBusy;
  // A batch that was read ahead and is stale even after a pull has become another worker's.
  if (outcome == BatchOutcome::kStale && (!hand_.empty() || restarts_ == 0)) {
    for (const SpanSet& batch : std::exchange(hand_, {})) Free(batch);
    hand_trained_at_.reset();
    if (++restarts_ <= kMostRestarts) return Outcome::kStale;
    return FailedPrecondition(
        "the last batches of %s keep going stale, for the loop neither pushes nor pulls. When a "
        "batch is_first, discard the gradients that are unpushed and pull",
        Quote(name_));
  }
  const bool is_repeat = !has_drawn_ && counted_.Contains(epoch_) && EndOfEpoch(dataset_) > 0;
  if (outcome == BatchOutcome::kCounted) counted_.Add({epoch_, epoch_ + 1});
  // The last pass stopped at its last batch, as under zip, and so never heard of the epoch's end.
  if (std::exchange(was_cut_short_, false) && !has_drawn_) {
    ++epoch_;
    return Outcome::kMore;
  }
  EndPass();
  if (outcome == BatchOutcome::kCounted && is_repeat) {
    return FailedPrecondition(
        "this worker has been through epoch %d of %s already, and another pass would train on "
        "nothing. Set a new epoch, or give the loader another name",
        epoch_, Quote(name_));
  }
  ++epoch_;
  return Outcome::kEnded;
}

void Feed::Free(const SpanSet& batches) {
  put_back_.Add(batches);
  put_back_at_ = NextMoment();
}

void Feed::EndPass() {
  is_in_pass_ = has_drawn_ = has_pushed_ = scraps_are_last_ = false;
  begun_at_ = 0;
  unplanned_ = planned_ = scraps_ = {};
  whole_.clear();
}

Piece Feed::PieceOf(const Span& span) const {
  if (!dataset_.is_stream) return {span};
  return {span, EpochOrder(dataset_, span.epoch)[span.begin / kFilePositions],
          span.begin % kFilePositions};
}

std::optional<Span> Feed::NextOfFile(int64_t reader) {
  Span& file = files_[static_cast<uint64_t>(reader) % files_.size()];
  const std::vector<Span> parts = ByFile(unplanned_);
  auto next = std::ranges::find_if(parts, [&](const Span& part) { return Overlap(part, file); });
  if (next == parts.end()) {
    next = std::ranges::find_if(parts, [&](const Span& part) {
      mu_.AssertHeld();
      return std::ranges::count(files_, FileOf(part)) == 0;
    });
  }
  if (next == parts.end()) return std::nullopt;
  file = FileOf(*next);
  return *next;
}

std::optional<Piece> Feed::Plan(int64_t reader) {
  MutexLock lock(mu_);
  if (unplanned_.empty()) return std::nullopt;
  std::optional<Span> span = dataset_.is_stream ? NextOfFile(reader) : unplanned_.front();
  if (!span) return std::nullopt;
  span->end = std::min(span->end, span->begin + dataset_.batch_size);
  unplanned_.Remove(*span);
  planned_.Add(*span);
  return PieceOf(*span);
}

bool Feed::Deliver(const Span& span, int64_t count) {
  MutexLock lock(mu_);
  const SpanSet held = planned_.Intersect(SpanSet({span}));
  planned_.Remove(span);
  if (held.size() < span.size()) {
    unplanned_.Add(held);
    return false;
  }
  const Span read = {span.epoch, span.begin,
                     span.begin + std::clamp<int64_t>(count, 0, span.size())};
  if (dataset_.is_stream && read.end < span.end) {
    const Span rest = {span.epoch, read.end, EndOfFile(span.begin)};
    absent_.Add(rest);
    unplanned_.Remove(rest);
    planned_.Remove(rest);
  }
  if (!dataset_.is_stream) {
    whole_.push_back(span);
  } else if (read.size() == dataset_.batch_size) {
    whole_.push_back(read);
  } else {
    scraps_.Add(read);
  }
  return true;
}

std::vector<Span> Feed::TakeWholes() {
  if (std::ssize(whole_) < ranks_ && !(planned_.empty() && unplanned_.empty())) return {};
  const auto is_full = [this](const Span& span) {
    return dataset_.is_stream || span.begin + dataset_.batch_size <= dataset_.size;
  };
  int64_t count = std::ranges::find_if_not(whole_, is_full) - whole_.begin();
  count = std::clamp<int64_t>(count, 1, ranks_);
  while (ranks_ % count != 0) --count;
  std::vector<Span> taken(whole_.begin(), whole_.begin() + count);
  whole_.erase(whole_.begin(), whole_.begin() + count);
  return taken;
}

std::optional<Batch> Feed::Draw() {
  MutexLock lock(mu_);
  std::vector<Span> parts;
  if (!whole_.empty()) {
    parts = TakeWholes();
  } else {
    const SpanSet scraps = HasLastScraps() && !dataset_.drop_last ? scraps_ : JoinScraps();
    scraps_.Remove(scraps);
    parts = dataset_.is_stream ? ByFile(scraps) : scraps.spans();
  }
  if (parts.empty()) return std::nullopt;
  Batch batch = {.epoch = parts.front().epoch,
                 .is_first = hand_.empty(),
                 .step = newest_step_,
                 .ticket = ++last_ticket_};
  SpanSet spans;
  for (const Span& span : parts) {
    spans.Add(span);
    batch.pieces.push_back(PieceOf(span));
  }
  drawn_[batch.ticket] = std::move(spans);
  has_drawn_ = true;
  return batch;
}

void Feed::Begin(uint64_t ticket) {
  MutexLock lock(mu_);
  put_back_ = {};
  begun_at_ = is_in_pass_ ? NextMoment() : 0;
  if (auto batch = drawn_.extract(ticket)) hand_.push_back(std::move(batch.mapped()));
}

std::optional<BatchRequest> Feed::PutBack(int64_t keep) {
  MutexLock lock(mu_);
  const bool holds_more = is_in_pass_ || !drawn_.empty() || std::ssize(hand_) > keep;
  for (; std::ssize(hand_) > std::max<int64_t>(keep, 0); hand_.pop_back()) {
    if (keep <= 0) Free(hand_.back());
  }
  if (hand_.empty()) hand_trained_at_.reset();
  was_cut_short_ |= has_drawn_ && (has_pushed_ || !hand_.empty());
  drawn_.clear();
  EndPass();
  return holds_more ? std::optional(Request(0)) : std::nullopt;
}

void Feed::DropHand(int64_t stale) {
  MutexLock lock(mu_);
  const int64_t dropped = std::ssize(hand_) - (std::ssize(hand_) > stale ? 1 : 0);
  for (int64_t i = 0; i < dropped; ++i) Free(hand_[i]);
  hand_.erase(hand_.begin(), hand_.begin() + dropped);
  hand_trained_at_.reset();
}

uint64_t Feed::begun_at() const {
  MutexLock lock(mu_);
  return begun_at_;
}

std::optional<BatchRequest> Feed::BeginPush(uint64_t begun_at) {
  MutexLock lock(mu_);
  if (put_back_at_ < begun_at) put_back_ = {};
  has_pushed_ |= has_drawn_ && !hand_.empty();
  SpanSet trained = std::exchange(put_back_, {});
  for (const SpanSet& batch : hand_) trained.Add(batch);
  if (!is_in_pass_ && trained.empty() && drawn_.empty()) return std::nullopt;
  if (!hand_.empty()) per_push_ = std::ssize(hand_);
  hand_.clear();
  hand_trained_at_.reset();
  restarts_ = 0;
  BatchRequest request = Request(is_in_pass_ ? Wanted(per_push_ * stock_) : 0);
  request.trained = trained.spans();
  pushing_.Add(trained);
  return request;
}

void Feed::EndPush(const BatchRequest& request, const BatchGrant* grant) {
  MutexLock lock(mu_);
  const SpanSet trained(request.trained);
  pushing_.Remove(trained);
  if (grant != nullptr) return Receive(request, *grant);
  if (hand_.empty()) Free(trained);
}

void Feed::Release(const SpanSet& batches) {
  MutexLock lock(mu_);
  pushing_.Remove(batches);
}

void Feed::Stock(int64_t steps) {
  MutexLock lock(mu_);
  stock_ = steps;
}

void Feed::DropQueue() {
  MutexLock lock(mu_);
  unplanned_ = planned_ = scraps_ = {};
  whole_.clear();
}

void Hand::End(const BatchGrants& grants) {
  for (const auto& [feed, request] : std::exchange(requests, {})) {
    const auto grant = grants.find(feed->name());
    feed->EndPush(request, grant == grants.end() ? nullptr : &grant->second);
  }
}

}  // namespace gradpool::client
