// Sizes that client and server agree on.
#pragma once

#include <cstddef>
#include <cstdint>

namespace gradpool::wire {

// Well below the 4 MiB that a stock gRPC client accepts.
inline constexpr uint64_t kChunkBytes = uint64_t{2} << 20;
inline constexpr uint64_t kSmallestChunkBytes = uint64_t{32} << 10;
// What a client uses until its link has shown its speed. Less says that the link is slow.
inline constexpr uint64_t kFirstChunkBytes = uint64_t{128} << 10;
// A payload up to this size rides with its header, which saves a round trip.
inline constexpr uint64_t kEagerPayloadBytes = uint64_t{5} << 18;

// One that cannot ride with its header goes through pipes, if the stream has any.
constexpr bool IsForPipes(uint64_t payload_size) { return payload_size > kEagerPayloadBytes; }

// A smaller payload is cheaper to send along with its header than through shared memory.
inline constexpr uint64_t kLeastSharedBytes = uint64_t{4} << 10;
// A response of this size is written past the caches. Every worker gets one, and together they
// would push the model out.
inline constexpr uint64_t kLargeForAnInbox = uint64_t{512} << 10;

inline constexpr int kMaxRequestBytes = 16 << 20;
inline constexpr uint64_t kMaxUnaryResponseBytes = uint64_t{256} << 20;

// Status text travels in trailers, and gRPC replaces a status whose text is too long.
inline constexpr size_t kMaxStatusBytes = 1000;

}  // namespace gradpool::wire
