#include "server/shared_memory/shared_payloads.h"

#include <utility>

#include "base/status.h"
#include "wire/frames/frame.h"
#include "wire/frames/limits.h"

namespace gradpool::server {

SharedPayloads::SharedPayloads(Segments* segments, const v1::ExchangeRequest& header)
    : segments_(segments), wants_offer_(header.wants_shared_memory()) {
  if (!header.extents().empty()) status_ = FindRequest(header);
  if (header.inbox() == 0) return;
  const auto segment = Find(header.inbox());
  if (!segment || !segment->is_writable()) return;
  // With a count of holders of its own, which tells whether a handler has it.
  const auto held = std::make_shared<std::pair<std::span<std::byte>, decltype(segment)>>(
      std::span(segment->data(), segment->size()), segment);
  inbox_ = {held, &held->first};
}

std::shared_ptr<const wire::Segment> SharedPayloads::Find(uint64_t id) {
  auto segment = segments_ != nullptr ? segments_->Find(id) : nullptr;
  segment_unknown_ |= segment == nullptr;
  return segment;
}

absl::Status SharedPayloads::FindRequest(const v1::ExchangeRequest& header) {
  wire::LentPayload request;
  for (const v1::Extent& extent : header.extents()) {
    auto segment = Find(extent.segment());
    if (!segment) return absl::AbortedError("the server has no such segment of shared memory");
    if (extent.offset() > segment->size() || extent.size() > segment->size() - extent.offset()) {
      return InvalidArgument(
          "an extent has %d bytes from offset %d, but its segment only %d in all", extent.size(),
          extent.offset(), segment->size());
    }
    if (extent.size() > header.payload_size() - request.size()) break;
    const std::byte* data = segment->data() + extent.offset();
    request.extents.push_back({request.size() + extent.size(), data, std::move(segment)});
  }
  if (request.size() != header.payload_size() ||
      std::ssize(request.extents) < header.extents_size())
    return InvalidArgument("payload_size is %d, and its extents must add up to that",
                           header.payload_size());
  request_ = std::make_shared<const wire::LentPayload>(std::move(request));
  return absl::OkStatus();
}

wire::PayloadReader SharedPayloads::LendRequest() {
  lent_ = request_;
  return wire::PayloadReader(std::move(request_));
}

absl::StatusOr<wire::PayloadReader> SharedPayloads::CopyRequest(Executor& executor) {
  const auto request = std::move(request_);
  GP_ASSIGN_OR_RETURN(auto buffer, wire::PayloadBuffer::Allocate(request->size()));
  std::shared_ptr<std::byte> copy = buffer.Release();
  executor.ParallelFor(request->size(), wire::kChunkBytes, [&](size_t begin, size_t end) {
    request->CopyTo(begin, end, copy.get() + begin);
  });
  return wire::PayloadReader(std::move(copy), request->size());
}

bool SharedPayloads::TakeInboxBack() {
  const auto lent = inbox();
  inbox_ = nullptr;
  return lent.expired();
}

bool SharedPayloads::InboxTakes(uint64_t bytes) const {
  return inbox_ && bytes >= wire::kLeastSharedBytes && bytes <= inbox_->size();
}

bool SharedPayloads::FillInbox(const wire::PayloadWriter& payload, Executor& executor) {
  inbox_is_filled_ = payload.CopyTo(0, payload.size(), inbox_->data(), executor,
                                    /*past_caches=*/payload.size() >= wire::kLargeForAnInbox);
  return inbox_is_filled_;
}

void SharedPayloads::Conclude(v1::ExchangeResponse& frame) {
  if (wants_offer_ && segments_ != nullptr) segments_->Offer(*frame.mutable_offer());
  frame.set_segment_unknown(segment_unknown_);
  frame.set_still_reading(lent_.lock() != nullptr);
  frame.set_payload_in_inbox(inbox_is_filled_);
  *this = {};
}

}  // namespace gradpool::server
