#include "gradpool/loader.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "base/text/text.h"
#include "client/connection.h"
#include "client/feed.h"
#include "client/pushes.h"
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

std::shared_ptr<client::Backlog> BacklogOf(const std::shared_ptr<Handle>& handle) {
  MutexLock lock(handle->mu);
  if (auto local_steps = handle->local_steps.lock()) return local_steps;
  return {handle, &handle->sum};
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

std::shared_ptr<client::Hand> Model::TakeHand() const { return client::TakeHand(*handle_); }

Loader::Loader(std::shared_ptr<Handle> handle, std::shared_ptr<Feed> feed)
    : handle_(std::move(handle)), feed_(std::move(feed)) {}

int64_t Loader::epoch() const { return feed_->epoch(); }
int64_t Loader::num_in_hand() const { return feed_->num_in_hand(); }
void Loader::ReadAhead(int64_t pieces, int64_t readers, int64_t ranks) const {
  feed_->ReadAhead(pieces, readers, ranks);
}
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
  const std::shared_ptr<client::Backlog> backlog = BacklogOf(handle_);
  GP_RETURN_IF_ERROR(backlog->AwaitBatches(options));
  need = feed_->NextNeed(handle_->last_result());
  if (!need) return Awaited{Awaited::Outcome::kMore};
  if (need->unpushed && unpushed) need->unpushed = unpushed;
  const bool has_backlog = !backlog->empty();
  // The server knows nothing of a backlog, and so is then only asked whether a batch is free.
  GP_ASSIGN_OR_RETURN(const auto response,
                      TakeBatches(*handle_, *feed_, has_backlog ? Feed::Need{need->request} : *need,
                                  wait && !has_backlog, options));
  const Bookmark job = wire::Decode(response.job());
  auto answer = static_cast<BatchOutcome>(response.outcome());
  if (has_backlog && answer == BatchOutcome::kBusy && need->unpushed)
    answer = BatchOutcome::kAwaited;
  if (answer == BatchOutcome::kAwaited) backlog->PushWithNextStep();
  const int64_t in_hand = num_in_hand();
  GP_ASSIGN_OR_RETURN(const Awaited::Outcome outcome,
                      feed_->Hear(*need, answer, wire::Decode(response.grant()), job));
  if (outcome == Awaited::Outcome::kStale && in_hand > 0) {
    MutexLock lock(handle_->mu);
    for (const auto& [name, feed] : handle_->feeds) feed->DropHand(in_hand);
  }
  if (outcome == Awaited::Outcome::kBusy && wait) {
    GP_RETURN_IF_ERROR(backlog->Push(*handle_, options));
    return Await(wait, unpushed, options);
  }
  // Gradients that are in hand were computed from the variables as they are.
  if (num_in_hand() == 0)
    GP_RETURN_IF_ERROR(backlog->CatchUp(job, answer == BatchOutcome::kCounted, options));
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
  GP_RETURN_IF_ERROR(BacklogOf(handle_)->AwaitBatches(options));
  std::optional<BatchRequest> request = feed_->PutBack(keep);
  if (!request) return absl::OkStatus();
  return TakeBatches(*handle_, *feed_, {*std::move(request)}, /*wait=*/false, options).status();
}

}  // namespace gradpool
