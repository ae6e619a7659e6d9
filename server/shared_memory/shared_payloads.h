// What one call on an Exchange has to do with shared memory.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "gradpool/v1/service.pb.h"
#include "server/shared_memory/segments.h"
#include "wire/frames/payload.h"

namespace gradpool::server {

class SharedPayloads {
 public:
  SharedPayloads() = default;
  // Finds the segments that the header names. `segments` is null if the server shares no memory.
  SharedPayloads(Segments* segments, const v1::ExchangeRequest& header);

  // Fails if the request cannot be read. If it is Aborted, the client is to send it again.
  const absl::Status& status() const { return status_; }

  bool has_request() const { return request_ != nullptr; }
  // Each requires has_request, and ends it.
  wire::PayloadReader LendRequest();
  absl::StatusOr<wire::PayloadReader> CopyRequest(Executor& executor);

  // For a handler that writes its reply in place. It must hold the inbox while it does.
  std::weak_ptr<const std::span<std::byte>> inbox() const { return inbox_; }
  // For before a failure is sent. False if a handler holds the inbox: the client must then
  // get no answer, for it would use that memory again.
  bool TakeInboxBack();

  bool InboxTakes(uint64_t bytes) const;
  // Requires InboxTakes. False if the payload's loan has been taken back.
  bool FillInbox(const wire::PayloadWriter& payload, Executor& executor);

  // For the frame that has the response or the failure. It lets go of the segments.
  void Conclude(v1::ExchangeResponse& frame);

 private:
  absl::Status FindRequest(const v1::ExchangeRequest& header);
  std::shared_ptr<const wire::Segment> Find(uint64_t id);

  Segments* segments_ = nullptr;
  absl::Status status_;
  bool wants_offer_ = false;
  bool segment_unknown_ = false;
  std::shared_ptr<const wire::LentPayload> request_;
  std::weak_ptr<const wire::LentPayload> lent_;
  std::shared_ptr<const std::span<std::byte>> inbox_;
  bool inbox_is_filled_ = false;
};

}  // namespace gradpool::server
