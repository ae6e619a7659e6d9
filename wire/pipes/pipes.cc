#include "wire/pipes/pipes.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "base/status.h"

namespace gradpool::wire {

void Pipes::Add(std::unique_ptr<Pipe> pipe) {
  if (ways_.size() < kCount) ways_.emplace_back().pipe = std::move(pipe);
}

bool Pipes::is_open() const {
  return ways_.size() == kCount &&
         std::ranges::all_of(ways_, [](const Way& way) { return way.pipe->is_greeted(); });
}

void Pipes::Send(uint64_t call, PayloadWriter payload) {
  Stop();
  call_ = call;
  outgoing_ = std::move(payload);
  sent_ = 0;
}

void Pipes::Receive(uint64_t call, PayloadBuffer& buffer) {
  Stop();
  call_ = call;
  incoming_ = &buffer;
  has_come_.assign((buffer.size() + kChunkBytes - 1) / kChunkBytes, false);
}

void Pipes::Stop() {
  for (Way& way : ways_) {
    way.is_wanted_in = false;
    if (!std::exchange(way.is_wanted_out, false)) continue;
    // A chunk that has begun must be finished, and its slices would keep the whole payload.
    for (grpc::Slice& slice : way.unsent) slice = grpc::Slice(slice.begin(), slice.size());
  }
  outgoing_.reset();
  incoming_ = nullptr;
}

absl::StatusOr<bool> Pipes::Move() {
  bool has_moved = false;
  for (Way& way : ways_) {
    absl::StatusOr<bool> moved = false;
    if (!way.pipe->is_greeted()) {
      GP_RETURN_IF_ERROR(way.pipe->Greet());
      moved = way.pipe->is_greeted();
    } else if (is_sending()) {
      moved = SendOn(way);
    } else if (is_receiving() && !incoming_->is_whole() && !way.has_ended) {
      moved = ReceiveOn(way);
    }
    GP_RETURN_IF_ERROR(moved.status());
    has_moved |= *moved;
  }
  const auto has_more = [&](const Way& way) { return HasMoreToSend(way); };
  if (is_receiving() ? incoming_->is_whole() : std::ranges::none_of(ways_, has_more)) Stop();
  return has_moved;
}

bool Pipes::HasMoreToSend(const Way& way) const {
  return outgoing_ && (way.is_wanted_out || sent_ < outgoing_->size());
}

std::vector<const Pipe*> Pipes::awaited() const {
  std::vector<const Pipe*> pipes;
  for (const Way& way : ways_) {
    if (!way.pipe->is_greeted() || (is_receiving() && !way.has_ended) || HasMoreToSend(way))
      pipes.push_back(way.pipe.get());
  }
  return pipes;
}

std::vector<const Pipe*> Pipes::all() const {
  std::vector<const Pipe*> pipes(ways_.size());
  std::ranges::transform(ways_, pipes.begin(), [](const Way& way) { return way.pipe.get(); });
  return pipes;
}

absl::Status Pipes::LoadNextChunk(Way& way) {
  const uint64_t end = std::min(sent_ + kChunkBytes, outgoing_->size());
  auto slices = outgoing_->Slices(sent_, end);
  if (!slices) return absl::AbortedError("the payload's loan has been taken back");
  const ChunkHeader header = {call_, static_cast<uint32_t>(sent_ / kChunkBytes),
                              static_cast<uint32_t>(end - sent_)};
  way.unsent.emplace_back(&header, sizeof header);
  std::ranges::move(*slices, std::back_inserter(way.unsent));
  way.is_wanted_out = true;
  sent_ = end;
  return absl::OkStatus();
}

absl::StatusOr<bool> Pipes::SendOn(Way& way) {
  if (!HasMoreToSend(way)) return false;
  if (way.unsent.empty()) GP_RETURN_IF_ERROR(LoadNextChunk(way));
  for (bool has_moved = false; !way.unsent.empty(); has_moved = true) {
    absl::InlinedVector<iovec, 8> pieces;
    for (const grpc::Slice& slice : way.unsent) {
      const size_t skipped = pieces.empty() ? way.sent_of_first : 0;
      pieces.push_back({const_cast<uint8_t*>(slice.begin()) + skipped, slice.size() - skipped});
    }
    GP_ASSIGN_OR_RETURN(const size_t written, way.pipe->Write({pieces.data(), pieces.size()}));
    if (written == 0) return has_moved;
    way.sent_of_first += written;
    for (; !way.unsent.empty() && way.sent_of_first >= way.unsent.front().size();
         way.unsent.pop_front()) {
      way.sent_of_first -= way.unsent.front().size();
    }
  }
  way.is_wanted_out = false;
  return true;
}

absl::Status Pipes::CheckArriving(Way& way) {
  const auto [call, index, size] = way.arriving;
  if (call != call_) return absl::OkStatus();
  if (index >= has_come_.size() || has_come_[index] ||
      size != std::min<uint64_t>(kChunkBytes, incoming_->size() - uint64_t{index} * kChunkBytes)) {
    return InvalidArgument("a pipe has a chunk %d of %d bytes, which a payload of %d does not lack",
                           index, size, incoming_->size());
  }
  has_come_[index] = way.is_wanted_in = true;
  return absl::OkStatus();
}

absl::StatusOr<bool> Pipes::ReceiveOn(Way& way) {
  constexpr size_t kHeaderBytes = sizeof(ChunkHeader);
  std::array<std::byte, 16 << 10> unwanted;
  for (size_t total = 0; total < kChunkBytes;) {
    const bool is_in_header = way.received < kHeaderBytes;
    const size_t left = kHeaderBytes + (is_in_header ? 0 : way.arriving.size) - way.received;
    std::span<std::byte> into(unwanted.data(), std::min(left, unwanted.size()));
    if (is_in_header) {
      into = std::as_writable_bytes(std::span(&way.arriving, 1)).last(left);
    } else if (way.is_wanted_in) {
      const uint64_t end = uint64_t{way.arriving.index} * kChunkBytes + way.arriving.size;
      into = {incoming_->data() + end - left, left};
    }
    const absl::StatusOr<size_t> outcome = way.pipe->Read(into);
    // A sender that stops closes all its pipes, while some may still hold its last chunks.
    way.has_ended = !outcome.ok() && way.received == 0;
    if (way.has_ended && !std::ranges::all_of(ways_, &Way::has_ended)) return true;
    GP_ASSIGN_OR_RETURN(const size_t read, outcome);
    if (read == 0) return total > 0;
    total += read;
    way.received += read;
    if (way.is_wanted_in) incoming_->NoteFilled(read);
    if (way.received == kHeaderBytes) GP_RETURN_IF_ERROR(CheckArriving(way));
    if (way.received == kHeaderBytes + way.arriving.size) {
      way.received = 0;
      way.is_wanted_in = false;
      break;
    }
  }
  return true;
}

}  // namespace gradpool::wire
