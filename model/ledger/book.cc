#include "model/ledger/book.h"

#include <algorithm>
#include <utility>

namespace gradpool {
namespace {

// How many files the spans touch, up to `last_epoch`.
int64_t CountFiles(const SpanSet& spans, int64_t last_epoch) {
  int64_t files = 0;
  Span last = {.epoch = -1};
  for (const Span& span : spans.spans(last_epoch)) {
    const bool goes_on = span.epoch == last.epoch && span.begin < EndOfFile(last.end - 1);
    files += (EndOfFile(span.end - 1) - EndOfFile(span.begin)) / kFilePositions + (goes_on ? 0 : 1);
    last = span;
  }
  return files;
}

}  // namespace

Book::Book(const DataState& state)
    : dataset_(state.dataset),
      begun_(state.epochs),
      lacking_(state.lacking),
      free_(lacking_),
      finished_at_(state.finished_at) {}

DataState Book::state() const {
  return {dataset_, begun_.intervals(), lacking_.spans(), finished_at_};
}

EpochCount Book::count() const {
  return {begun_.size() - lacking_.num_epochs(), finished_at_, lacking_.num_epochs(),
          dataset_.is_stream ? 0 : lacking_.size()};
}

void Book::Begin(int64_t epoch) {
  if (begun_.Contains(epoch)) return;
  begun_.Add({epoch, epoch + 1});
  const Span whole = {epoch, 0, EndOfEpoch(dataset_)};
  lacking_.Add(whole);
  free_.Add(whole);
}

std::optional<int64_t> Book::ForgottenEpoch(const BatchRequest& request) const {
  if (EndOfEpoch(dataset_) == 0) return std::nullopt;
  IntervalSet known(request.epochs);
  known.Add({request.epoch, request.epoch + 1});
  for (const Interval& begun : begun_.intervals()) known.Remove(begun);
  const std::vector<Interval> forgotten = known.Within({0, request.epoch + 1});
  return forgotten.empty() ? std::nullopt : std::optional(forgotten.front().begin);
}

bool Book::HasFree(const BatchRequest& request) {
  if (!free_.empty() && free_.front().epoch <= request.epoch) return true;
  const std::optional<int64_t> epoch = ForgottenEpoch(request);
  if (epoch) Begin(*epoch);
  return epoch.has_value();
}

bool Book::IsCounted(const BatchRequest& request) const {
  return (lacking_.empty() || lacking_.front().epoch > request.epoch) && !ForgottenEpoch(request);
}

bool Book::IsUntrained(const SpanSet& spans) const {
  SpanSet of_begun_epochs;
  for (const Span& span : spans.spans()) {
    if (begun_.Contains(span.epoch)) of_begun_epochs.Add(span);
  }
  return lacking_.Contains(of_begun_epochs) &&
         std::ranges::all_of(unpublished_, [&](const auto& entry) {
           return entry.second.Intersect(spans).empty();
         });
}

void Book::Withhold(const SpanSet& spans) {
  if (spans.empty()) return;
  for (const int64_t epoch : spans.epochs()) Begin(epoch);
  for (auto& [name, reader] : readers_) {
    const SpanSet lost = reader.kept.Intersect(spans);
    reader.has_lost_some |= !lost.empty();
    reader.kept.Remove(lost);
    reader.queued.Remove(spans);
  }
  free_.Remove(spans);
}

void Book::Count(const SpanSet& spans, int64_t step) {
  Withhold(spans);
  unpublished_[step].Add(spans);
}

void Book::Uncount(const std::string& worker, const SpanSet& spans, int64_t step) {
  unpublished_[step].Remove(spans);
  const auto reader = readers_.find(worker);
  (reader == readers_.end() ? free_ : reader->second.kept).Add(lacking_.Intersect(spans));
}

void Book::Strike(const SpanSet& spans) {
  const int64_t unfinished = lacking_.num_epochs();
  lacking_.Remove(spans);
  if (lacking_.num_epochs() < unfinished) finished_at_ = published_;
}

void Book::Publish(int64_t step) {
  published_ = step;
  while (!unpublished_.empty() && unpublished_.begin()->first < step) {
    Strike(unpublished_.extract(unpublished_.begin()).mapped());
  }
}

SpanSet Book::Take(const SpanSet& spans) {
  SpanSet taken = free_.Intersect(spans);
  free_.Remove(taken);
  return taken;
}

void Book::Free(const std::string& worker, const SpanSet& spans) {
  const auto reader = readers_.find(worker);
  if (reader == readers_.end()) return;
  for (SpanSet* held : {&reader->second.kept, &reader->second.queued}) {
    free_.Add(held->Intersect(spans));
    held->Remove(spans);
  }
}

void Book::Forget(const std::string& worker) {
  const auto reader = readers_.extract(worker);
  if (reader.empty()) return;
  free_.Add(reader.mapped().kept);
  free_.Add(reader.mapped().queued);
}

BatchGrant Book::Exchange(const std::string& worker, const BatchRequest& request, int64_t workers,
                          bool is_out, absl::Time now) {
  const SpanSet absent(request.absent);
  Withhold(absent);
  Strike(absent);

  Reader& reader = readers_[worker];
  reader.last_asked = now;
  free_.Add(std::exchange(reader.kept, {}));
  free_.Add(std::exchange(reader.queued, {}));
  for (const Span& span : request.kept) Begin(span.epoch);
  const SpanSet kept(request.kept);
  reader.kept = Take(kept);
  reader.has_lost_some = reader.kept != kept;
  reader.queued = Take(SpanSet(request.queued));

  workers = std::max<int64_t>(workers, std::ssize(readers_));
  BatchGrant grant;
  if (!dataset_.is_stream) {
    DealBatches(reader, request, workers);
  } else if (request.wanted > 0) {
    const int64_t before = reader.queued.size();
    DealFiles(reader, request, workers, is_out);
    if (is_out && reader.queued.size() == before) grant.is_last = DealScraps(reader, request);
  }
  grant.queued = reader.queued.spans();
  grant.epochs = begun_.intervals();
  return grant;
}

// Without the share, the first worker to come would prefetch the whole of a short epoch, and a slow
// one would be left to train alone on all that it had prefetched.
void Book::DealBatches(Reader& reader, const BatchRequest& request, int64_t workers) {
  const int64_t size = dataset_.batch_size;
  if (request.wanted > 0) HasFree(request);
  const int64_t left = SpanSet(lacking_.spans(request.epoch)).size() / size;
  const int64_t share = std::max<int64_t>(1, left / workers);

  SpanSet queued = std::exchange(reader.queued, {});
  int64_t held = 0;
  const auto keep_first_of = [&](SpanSet& source, int64_t most) {
    Span span = source.front();
    const int64_t batches = std::min((span.size() + size - 1) / size, most);
    span.end = std::min(span.end, span.begin + batches * size);
    source.Remove(span);
    reader.queued.Add(span);
    held += batches;
  };
  while (!queued.empty() && held < share) keep_first_of(queued, share - held);
  free_.Add(queued);
  const int64_t goal = std::min(share, held + request.wanted);
  while (held < goal && HasFree(request)) keep_first_of(free_, goal - held);
}

void Book::DealFiles(Reader& reader, const BatchRequest& request, int64_t workers, bool is_out) {
  HasFree(request);
  const int64_t share = CountFiles(lacking_, request.epoch) / workers;
  int64_t room = std::min(request.wanted, share - CountFiles(reader.queued, request.epoch));
  if (is_out) room = std::max<int64_t>(room, 1);
  // What stale pushes have freed comes last, by when it has joined up and needs less rereading.
  const auto is_unread = [&](const Span& span) {
    return span.epoch <= request.epoch && span.end >= EndOfFile(span.begin);
  };
  const auto fills_a_batch = [&](const Span& span) {
    return span.epoch <= request.epoch && span.size() >= dataset_.batch_size;
  };
  while (room > 0) {
    std::optional<Span> span = free_.Find(is_unread);
    if (!span) span = free_.Find(fills_a_batch);
    if (span) {
      span->end = std::min(span->end, EndOfFile(span->begin));
      reader.queued.Add(Take(SpanSet({*span})));
      --room;
    } else if (const std::optional<int64_t> epoch = ForgottenEpoch(request)) {
      Begin(*epoch);
    } else {
      return;
    }
  }
}

// The ends of files are pooled, so that an epoch has one short batch and not one for each worker.
bool Book::DealScraps(Reader& reader, const BatchRequest& request) {
  free_.Add(std::exchange(reader.queued, {}));
  for (const int64_t epoch : free_.epochs()) {
    if (epoch > request.epoch) break;
    const SpanSet scraps = free_.Of(epoch);
    const bool is_short = scraps.size() < dataset_.batch_size;
    const bool more_may_come = std::ranges::any_of(readers_, [&](const auto& entry) {
      const Reader& other = entry.second;
      return !other.queued.Of(epoch).empty() || (other.has_lost_some && !other.kept.empty());
    });
    if (is_short && more_may_come) continue;
    reader.queued = Take(scraps);
    return is_short;
  }
  return false;
}

}  // namespace gradpool
