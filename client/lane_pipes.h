// The client's end of one stream's pipes, and what it has learned of pipes to that server.
#pragma once

#include <poll.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "base/threads/mutex.h"
#include "gradpool/v1/service.pb.h"
#include "wire/pipes/pipes.h"

namespace gradpool::client {

// Shared by all lanes to one server. A proxy may let only gRPC through, so after each failure calls
// do without pipes for longer. Thread-safe.
class PipeHistory {
 public:
  // If `is_eager`, pipes are opened before any payload has shown a need for them.
  PipeHistory(bool uses_tls, bool is_eager) : uses_tls(uses_tls), is_eager(is_eager) {}

  const bool uses_tls;
  const bool is_eager;

  bool MayTry();
  // Whether the last that were opened have not failed since.
  bool works();

  void NoteOpened();
  void NoteTransfer();
  void NoteFailure();

 private:
  Mutex mu_;
  bool works_ ABSL_GUARDED_BY(mu_) = false;
  absl::Duration pause_ ABSL_GUARDED_BY(mu_);
  absl::Time next_try_ ABSL_GUARDED_BY(mu_) = absl::InfinitePast();
};

// Not thread-safe.
class LanePipes {
 public:
  // `history` is null if the transport has no pipes.
  explicit LanePipes(PipeHistory* history) : history_(history) {}

  // Before a call. Opens them if they have been offered, and this payload or an earlier response is
  // large. If that fails or takes until `deadline`, the call goes on without them.
  void Prepare(uint64_t payload_size, absl::Time deadline,
               absl::FunctionRef<absl::StatusOr<wire::Address>()> server);

  // Sets the header's fields that concern pipes. True if the payload is to go through them, by
  // a Send once the server has room for it.
  bool Begin(v1::ExchangeRequest& header, bool shares_memory);
  void Send(const wire::PayloadWriter& payload);
  // For the frame that has the response or the failure. `body` is the former's, and empty.
  absl::Status OnAnswer(const v1::ExchangeResponse& frame, wire::PayloadBuffer* body);
  // After each attempt. One that was cut off or timed out counts against any pipes that it used.
  void End(bool is_cut_short);

  // As wire::Pipes::Move. It also fails if a response has stalled.
  absl::StatusOr<bool> Move();
  // Adds what to wait for when nothing has moved.
  void AddAwaited(std::vector<pollfd>& awaited) const;

  bool is_busy() const { return pipes_ && (pipes_->is_sending() || pipes_->is_receiving()); }
  bool is_receiving() const { return pipes_ && pipes_->is_receiving(); }
  uint64_t sent() const { return pipes_ ? pipes_->sent() : 0; }
  absl::Time last_received() const { return last_received_; }

 private:
  absl::Status Open(const v1::PipesOffer& offer, const wire::Address& server, absl::Time deadline);

  PipeHistory* const history_;
  std::optional<v1::PipesOffer> offer_;
  std::optional<wire::Pipes> pipes_;
  bool had_large_response_ = false;
  uint64_t call_ = 0;
  bool is_used_ = false;  // By the attempt in progress.
  absl::Time last_received_ = absl::InfinitePast();
};

// Returns when one of the sockets is ready, or after `timeout`.
void AwaitAny(std::vector<pollfd>& sockets, absl::Duration timeout);

}  // namespace gradpool::client
