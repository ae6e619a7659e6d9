#include "client/lane_pipes.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "base/threads/clock.h"
#include "wire/frames/limits.h"

namespace gradpool::client {
namespace {

constexpr absl::Duration kFirstPause = absl::Seconds(1);
constexpr absl::Duration kLongestPause = absl::Minutes(10);
// As long as gRPC waits for the answer to a ping.
constexpr absl::Duration kLongestStall = absl::Seconds(20);

}  // namespace

bool PipeHistory::MayTry() {
  MutexLock lock(mu_);
  return MonotonicNow() >= next_try_;
}

bool PipeHistory::works() {
  MutexLock lock(mu_);
  return works_;
}

void PipeHistory::NoteOpened() {
  MutexLock lock(mu_);
  works_ = true;
}

void PipeHistory::NoteTransfer() {
  MutexLock lock(mu_);
  works_ = true;
  pause_ = absl::ZeroDuration();
}

void PipeHistory::NoteFailure() {
  MutexLock lock(mu_);
  works_ = false;
  // The lanes that one fault has cut off count as one failure.
  if (MonotonicNow() < next_try_) return;
  pause_ = std::clamp(4 * pause_, kFirstPause, kLongestPause);
  next_try_ = MonotonicNow() + pause_;
}

void LanePipes::Prepare(uint64_t payload_size, absl::Time deadline,
                        absl::FunctionRef<absl::StatusOr<wire::Address>()> server) {
  if (!offer_ || MonotonicNow() >= deadline) return;
  if (!history_->is_eager && !had_large_response_ && !wire::IsForPipes(payload_size)) return;
  const v1::PipesOffer offer = *std::exchange(offer_, std::nullopt);
  if (!history_->MayTry()) return;
  const absl::StatusOr<wire::Address> address = server();
  if (address.ok() && Open(offer, *address, deadline).ok()) return history_->NoteOpened();
  pipes_.reset();
  history_->NoteFailure();
}

absl::Status LanePipes::Open(const v1::PipesOffer& offer, const wire::Address& server,
                             absl::Time deadline) {
  // Behind a proxy that ends TLS, a daemon has none of its own.
  if (history_->uses_tls && offer.key().empty()) return FailedPrecondition("no key was offered");
  pipes_.emplace();
  for (size_t i = 0; i < wire::Pipes::kCount; ++i) {
    GP_ASSIGN_OR_RETURN(auto pipe, wire::Pipe::Connect(server, offer.ticket(), offer.key()));
    pipes_->Add(std::move(pipe));
  }
  while (true) {
    GP_RETURN_IF_ERROR(pipes_->Move().status());
    if (pipes_->is_open()) return absl::OkStatus();
    const absl::Duration left = deadline - MonotonicNow();
    if (left <= absl::ZeroDuration()) return absl::DeadlineExceededError("no welcome came");
    std::vector<pollfd> awaited;
    AddAwaited(awaited);
    AwaitAny(awaited, left);
  }
}

bool LanePipes::Begin(v1::ExchangeRequest& header, bool shares_memory) {
  if (shares_memory) {
    offer_.reset();
    pipes_.reset();
  }
  header.set_wants_pipes(history_ != nullptr && !pipes_ && !offer_ && !shares_memory &&
                         history_->MayTry());
  header.set_call_in_pipes(pipes_ ? ++call_ : 0);
  header.set_payload_in_pipes(pipes_ && wire::IsForPipes(header.payload_size()));
  return header.payload_in_pipes();
}

void LanePipes::Send(const wire::PayloadWriter& payload) {
  is_used_ = true;
  pipes_->Send(call_, payload);
}

absl::Status LanePipes::OnAnswer(const v1::ExchangeResponse& frame, wire::PayloadBuffer* body) {
  if (frame.has_pipes() && history_ != nullptr) offer_ = frame.pipes();
  if (pipes_) pipes_->Stop();
  if (body == nullptr) return absl::OkStatus();
  had_large_response_ |= !body->is_whole() && wire::IsForPipes(body->size());
  if (!frame.payload_in_pipes()) return absl::OkStatus();
  if (!pipes_) return absl::InternalError("the server's response is in pipes, and there are none");
  is_used_ = true;
  last_received_ = MonotonicNow();
  pipes_->Receive(call_, *body);
  return absl::OkStatus();
}

void LanePipes::End(bool is_cut_short) {
  if (pipes_) pipes_->Stop();
  if (!std::exchange(is_used_, false)) return;
  if (!is_cut_short) return history_->NoteTransfer();
  pipes_.reset();
  history_->NoteFailure();
}

absl::StatusOr<bool> LanePipes::Move() {
  if (!is_busy()) return false;
  const bool was_receiving = is_receiving();
  GP_ASSIGN_OR_RETURN(const bool has_moved, pipes_->Move());
  if (!was_receiving) return has_moved;
  const absl::Time now = MonotonicNow();
  if (has_moved) last_received_ = now;
  if (now - last_received_ < kLongestStall) return has_moved;
  return absl::UnavailableError("its pipes have stalled");
}

void LanePipes::AddAwaited(std::vector<pollfd>& awaited) const {
  if (!pipes_) return;
  for (const wire::Pipe* pipe : pipes_->awaited())
    awaited.push_back({pipe->socket().number(), pipe->awaited()});
}

void AwaitAny(std::vector<pollfd>& sockets, absl::Duration timeout) {
  const timespec limit = absl::ToTimespec(std::max(timeout, absl::ZeroDuration()));
  ppoll(sockets.data(), sockets.size(), &limit, nullptr);
}

}  // namespace gradpool::client
