// Whether a client has shared memory with one of its shards, over restarts of that shard.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "base/threads/mutex.h"
#include "client/segment_pool.h"

namespace gradpool::client {

// Thread-safe.
class SharedMemory {
 public:
  // Null if there is none that works.
  std::shared_ptr<SegmentPool> pool();
  // Why there is none.
  absl::Status trouble();

  // As Channel::moves. The pool of a server that has been left may be frozen, and is given up.
  void NoteMoves(uint64_t moves);

  // Whether a call that has found no pool should ask for an offer.
  bool WantsOffer();
  // The answer to such a call. The offer is null if it had none.
  void OnOffer(const v1::SharedMemoryOffer* offer);

  // A response does not announce its size, so an inbox is sized by the last ones to the same call.
  uint64_t ExpectedBytes(const std::string& call);
  void NoteBytes(const std::string& call, uint64_t bytes);

 private:
  Mutex opening_;  // Before `mu_`.
  Mutex mu_;
  std::shared_ptr<SegmentPool> pool_ ABSL_GUARDED_BY(mu_);
  absl::Status trouble_ ABSL_GUARDED_BY(mu_) = absl::UnavailableError("it has not been reached");
  std::string last_socket_ ABSL_GUARDED_BY(mu_);
  absl::Time next_try_ ABSL_GUARDED_BY(mu_) = absl::InfinitePast();  // With that socket.
  uint64_t moves_ ABSL_GUARDED_BY(mu_) = 0;
  bool is_lost_ ABSL_GUARDED_BY(mu_) = false;  // Since the last offer; it may have restarted.
  std::map<std::string, uint64_t> expected_bytes_ ABSL_GUARDED_BY(mu_);
};

}  // namespace gradpool::client
