#include "client/shared_transfer.h"

#include <algorithm>
#include <utility>

#include "base/memory/buffer.h"
#include "base/memory/copy.h"
#include "base/status.h"
#include "wire/frames/limits.h"
#include "wire/messages/any_request.h"

namespace gradpool::client {
namespace {

// Empty for a method that is seldom called. A segment costs more to make than one use of it saves.
std::string NameOfFrequentCall(const v1::AnyRequest& request) {
  using Any = v1::AnyRequest;
  const auto named = [&](const std::string& name) {
    return static_cast<char>(request.method_case()) + name;
  };
  switch (request.method_case()) {
    case Any::kApply:
      return named(request.apply().name());
    case Any::kTake:
      return named(request.take().name());
    case Any::kPush:
      return named(request.push().name());
    case Any::kPull:
      return named(request.pull().name());
    case Any::kStep:
      return named(request.step().push().name());
    case Any::kDeposit:
      return named(request.deposit().push().name());
    case Any::kLookup:
      return named(request.lookup().name());
    case Any::kTakeGradient:
      return named(request.take_gradient().name());
    case Any::kAssign:
      return named(request.assign().name());
    case Any::kEdit:
      return named(request.edit().name());
    default:
      return "";
  }
}

std::shared_ptr<SegmentPool> PoolFor(SharedMemory& memory, v1::AnyRequest& request) {
  auto pool = memory.pool();
  if (!pool || wire::CallOf(request)->attempt() == 0) return pool;
  pool->Probe();
  return memory.pool();
}

}  // namespace

SharedTransfer::SharedTransfer(SharedMemory& memory, const wire::PayloadWriter& payload,
                               uint64_t expected_bytes, v1::ExchangeRequest& header)
    : memory_(memory),
      pool_(PoolFor(memory, *header.mutable_request())),
      wants_offer_(!pool_ && memory.WantsOffer()),
      is_lookup_(header.request().has_lookup()) {
  header.clear_extents();
  header.clear_inbox();
  header.set_wants_shared_memory(wants_offer_);
  if (!pool_) return;
  pool_->Trim();
  call_ = NameOfFrequentCall(header.request());
  if (call_.empty()) return;
  // Before the staging, so that it is the last result's segment, and each segment keeps its role.
  const uint64_t expected = std::max(expected_bytes, memory.ExpectedBytes(call_));
  if (expected >= wire::kLeastSharedBytes) inbox_ = pool_->Rent(expected);
  if (inbox_) header.set_inbox(inbox_->id);
  if (payload.size() >= wire::kLeastSharedBytes) Stage(payload, header);
}

SharedTransfer::~SharedTransfer() {
  if (staging_) staging_->is_spoiled = true;
  if (inbox_) inbox_->is_spoiled = true;
  for (const auto& buffer : buffers_) buffer->StopSharing();
  for (const auto& result : results_) StopSharingResult(result.get());
}

v1::Extent SharedTransfer::FindInPlace(const wire::PayloadWriter::Piece& piece, uint64_t size) {
  v1::Extent extent;
  extent.set_size(size);
  if (!piece.rounding && !FindInBuffers(piece.data, extent)) FindInResults(piece.data, extent);
  return extent;
}

bool SharedTransfer::FindInBuffers(const std::byte* data, v1::Extent& extent) {
  if (buffers_.empty() || !buffers_.back()->Has(data, extent.size())) {
    const auto buffer = SharedBuffer::Holding(data);
    const uint64_t id = buffer && buffer->Has(data, extent.size()) ? buffer->AttachTo(pool_) : 0;
    if (id == 0) return false;
    std::erase(buffers_, buffer);
    buffers_.push_back(buffer);
    last_buffer_id_ = id;
  }
  extent.set_segment(last_buffer_id_);
  extent.set_offset(data - buffers_.back()->data());
  return true;
}

void SharedTransfer::FindInResults(const std::byte* data, v1::Extent& extent) {
  auto result = UseResultAt(data, [&](const SegmentPool::Rental& rental) {
    const uint64_t offset = data - rental.segment->data();
    if (rental.pool.lock() != pool_ || extent.size() > rental.segment->size() - offset) return;
    extent.set_segment(rental.id);
    extent.set_offset(offset);
  });
  if (extent.segment() != 0 && std::ranges::count(results_, result) == 0)
    results_.push_back(std::move(result));
}

void SharedTransfer::Stage(const wire::PayloadWriter& payload, v1::ExchangeRequest& header) {
  auto& extents = *header.mutable_extents();
  const auto& pieces = payload.pieces();
  uint64_t staged = 0;
  for (size_t i = 0; i < pieces.size(); ++i) {
    // With the padding that follows it.
    const uint64_t end = i + 1 < pieces.size() ? pieces[i + 1].offset : payload.size();
    v1::Extent extent = FindInPlace(pieces[i], end - pieces[i].offset);
    if (extent.segment() == 0) {
      // It stays as well aligned as it is in the payload.
      extent.set_offset(staged + (pieces[i].offset - staged) % kBufferAlignment);
      staged = extent.offset() + extent.size();
    }
    v1::Extent* last = extents.empty() ? nullptr : &*extents.rbegin();
    if (last != nullptr && last->segment() == extent.segment() &&
        last->offset() + last->size() == extent.offset()) {
      last->set_size(last->size() + extent.size());
    } else {
      extents.Add(std::move(extent));
    }
  }
  if (staged == 0) return;
  staging_ = pool_->Rent(std::max(staged, wire::kLeastSharedBytes));
  if (!staging_) {
    buffers_.clear();
    results_.clear();
    return extents.Clear();
  }
  uint64_t begin = 0;
  for (v1::Extent& extent : extents) {
    if (extent.segment() == 0) {
      extent.set_segment(staging_->id);
      payload.CopyTo(begin, begin + extent.size(), staging_->segment->data() + extent.offset(),
                     InlineExecutor(), /*past_caches=*/staged >= kTooLargeForCaches);
    }
    begin += extent.size();
  }
}

absl::StatusOr<std::shared_ptr<std::byte>> SharedTransfer::OnAnswer(
    const v1::ExchangeResponse& frame) {
  if (std::exchange(wants_offer_, false))
    memory_.OnOffer(frame.has_offer() ? &frame.offer() : nullptr);
  if (pool_ && frame.segment_unknown()) pool_->Break();
  if (!frame.still_reading()) {
    staging_ = nullptr;
    buffers_.clear();
    results_.clear();
  }
  auto inbox = std::move(inbox_);
  if (!frame.has_response()) return nullptr;
  if (!call_.empty()) memory_.NoteBytes(call_, frame.payload_size());
  if (!frame.payload_in_inbox()) return nullptr;
  const uint64_t size = frame.payload_size();
  if (!inbox || size > inbox->segment->size())
    return absl::InternalError("the server's response does not fit in the inbox that it names");
  // A few rows must not keep a whole model's worth of memory, nor a batch's many lookups the
  // segments that its step needs.
  if (size >= inbox->segment->size() / 4 && !(is_lookup_ && pool_->IsMostlyRented()))
    return HandOver(std::move(inbox));
  std::shared_ptr<std::byte> copy = AllocateBuffer(size);
  std::copy_n(inbox->segment->data(), size, copy.get());
  return copy;
}

}  // namespace gradpool::client
