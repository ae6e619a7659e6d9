#include "gradpool/loader.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "base/text/text.h"
#include "client/connection.h"
#include "client/feed.h"
#include "gradpool/model.h"
#include "spec/validation.h"
#include "wire/messages/messages.h"

namespace gradpool {
namespace {

using client::Feed;
using client::Handle;

absl::StatusOr<v1::TakeBatchesResponse> TakeBatches(const Handle& handle, const Feed& feed,
                                                    const Feed::Need& need, bool wait,
                                                    const CallOptions& options) {
  client::Request request;
  v1::TakeBatchesRequest& take = *request.message.mutable_take_batches();
  take.set_name(handle.name);
  take.set_worker(handle.connection->options().worker);
  take.set_data(feed.name());
  wire::Encode(need.request, *take.mutable_batches());
  if (need.unpushed) wire::Encode(*need.unpushed, *take.mutable_unpushed());
  take.set_wait(wait);
  GP_ASSIGN_OR_RETURN(client::Answer answer, handle.Call(std::move(request), options));
  return std::move(*answer.message.mutable_take_batches());
}

}  // namespace

absl::StatusOr<Loader> Model::OpenLoader(const Dataset& dataset, const std::string& name) const {
  GP_RETURN_IF_ERROR(ValidateName(name, "a dataset's name"));
  GP_RETURN_IF_ERROR(WithContext(Validate(dataset), "data " + Quote(name)));
  MutexLock lock(handle_->mu);
  std::shared_ptr<Feed>& feed = handle_->feeds[name];
  if (feed == nullptr) feed = std::make_shared<Feed>(name, dataset);
  GP_RETURN_IF_ERROR(CheckSameDataset(name, feed->dataset(), dataset));
  return Loader(handle_, feed);
}

std::shared_ptr<client::Hand> Model::TakeHand() const {
  auto hand = std::make_shared<client::Hand>();
  MutexLock lock(handle_->mu);
  uint64_t begun_at = 0;
  for (const auto& [name, feed] : handle_->feeds) begun_at = std::max(begun_at, feed->begun_at());
  for (const auto& [name, feed] : handle_->feeds) {
    if (auto request = feed->BeginPush(begun_at))
      hand->requests.emplace_back(feed, *std::move(request));
  }
  return hand;
}

Loader::Loader(std::shared_ptr<Handle> handle, std::shared_ptr<Feed> feed)
    : handle_(std::move(handle)), feed_(std::move(feed)) {}

int64_t Loader::epoch() const { return feed_->epoch(); }
int64_t Loader::num_in_hand() const { return feed_->num_in_hand(); }
void Loader::ReadAhead(int64_t pieces, int64_t readers) const { feed_->ReadAhead(pieces, readers); }
std::optional<Piece> Loader::Plan(int64_t reader) const { return feed_->Plan(reader); }
std::optional<Batch> Loader::Draw() const { return feed_->Draw(); }
void Loader::Begin(uint64_t ticket) const { feed_->Begin(ticket); }

bool Loader::Deliver(const Piece& piece, int64_t count) const {
  return feed_->Deliver(piece.span, count);
}

absl::Status Loader::SetEpoch(int64_t epoch) const {
  if (epoch < 0 || epoch >= kMaxEpoch) {
    return InvalidArgument("the epoch is %d; it must be at least 0 and below %d", epoch, kMaxEpoch);
  }
  feed_->SetEpoch(epoch);
  return absl::OkStatus();
}

std::vector<int64_t> Loader::IndicesOf(const Piece& piece) const {
  std::vector<int64_t> indices;
  if (feed_->dataset().is_stream) return indices;
  const EpochOrder order(feed_->dataset(), piece.span.epoch);
  const int64_t end = std::min(piece.span.end, feed_->dataset().size);
  for (int64_t place = std::max<int64_t>(piece.span.begin, 0); place < end; ++place) {
    indices.push_back(order[place]);
  }
  return indices;
}

absl::StatusOr<Loader::Awaited> Loader::Await(bool wait, const std::optional<Bookmark>& unpushed,
                                              const CallOptions& options) const {
  std::optional<Feed::Need> need = feed_->NextNeed(handle_->last_result());
  if (!need) return Awaited{Awaited::Outcome::kMore};
  if (need->unpushed && unpushed) need->unpushed = unpushed;
  GP_ASSIGN_OR_RETURN(const auto response, TakeBatches(*handle_, *feed_, *need, wait, options));
  const Bookmark job = wire::Decode(response.job());
  const int64_t in_hand = num_in_hand();
  GP_ASSIGN_OR_RETURN(const Awaited::Outcome outcome,
                      feed_->Hear(*need, static_cast<BatchOutcome>(response.outcome()),
                                  wire::Decode(response.grant()), job));
  if (outcome == Awaited::Outcome::kStale && in_hand > 0) {
    MutexLock lock(handle_->mu);
    for (const auto& [name, feed] : handle_->feeds) feed->DropHand(in_hand);
  }
  return Awaited{outcome, job};
}

absl::StatusOr<std::optional<Batch>> Loader::Next(const Read& read,
                                                  const CallOptions& options) const {
  if (feed_->dataset().is_stream && !read) {
    return InvalidArgument("data %s is a stream, so Next needs a way to read it",
                           Quote(feed_->name()));
  }
  while (true) {
    GP_ASSIGN_OR_RETURN(const Awaited awaited, Await(/*wait=*/true, std::nullopt, options));
    if (awaited.outcome == Awaited::Outcome::kEnded) return std::nullopt;
    if (std::optional<Batch> batch = Draw()) {
      Begin(batch->ticket);
      batch->indices = IndicesOf(batch->pieces.front());
      return batch;
    }
    const std::optional<Piece> piece = Plan(0);
    if (!piece) continue;
    const absl::StatusOr<int64_t> count = read ? read(*piece) : piece->span.size();
    if (!count.ok()) {
      PutBack(num_in_hand(), options).IgnoreError();
      return count.status();
    }
    Deliver(*piece, *count);
  }
}

absl::Status Loader::PutBack(int64_t keep, const CallOptions& options) const {
  std::optional<BatchRequest> request = feed_->PutBack(keep);
  if (!request) return absl::OkStatus();
  return TakeBatches(*handle_, *feed_, {*std::move(request)}, /*wait=*/false, options).status();
}

}  // namespace gradpool
