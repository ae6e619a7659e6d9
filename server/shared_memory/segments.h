// The shared memory and the shortcuts that clients on this host have handed to the server.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "base/system/descriptor.h"
#include "base/threads/mutex.h"
#include "server/network/poller.h"
#include "wire/shared_memory/segment.h"

namespace gradpool::v1 {
class SharedMemoryOffer;
}

namespace gradpool::server {

class ShortcutEnd;

// A segment stays until it is detached or its client's socket closes, and after that for as long as
// a call holds it. Its id is known only to its client, and is all that a call needs. Thread-safe.
class Segments {
 public:
  // `poller` serves the shortcuts.
  static absl::StatusOr<std::unique_ptr<Segments>> Start(Poller& poller);
  ~Segments();

  // Only for a client that has passed the gate.
  void Offer(v1::SharedMemoryOffer& offer) const;
  // Null if there is none.
  std::shared_ptr<const wire::Segment> Find(uint64_t id);
  // The same, for one caller only. It must not outlive this.
  std::unique_ptr<ShortcutEnd> TakeShortcut(uint64_t id);

 private:
  struct Client {
    Descriptor socket;
    bool is_admitted = false;
    uint64_t shortcut = 0;  // Its id, if that is what it is to be.
    std::set<uint64_t> ids;
  };

  explicit Segments(Poller& poller);
  void Watch();
  void ReadSockets() ABSL_LOCKS_EXCLUDED(reading_);
  void AcceptClients() ABSL_EXCLUSIVE_LOCKS_REQUIRED(reading_);
  // False if the client is to be dropped.
  bool Admit(Client& client, std::string_view greeting) ABSL_EXCLUSIVE_LOCKS_REQUIRED(reading_);
  bool ReadFrom(Client& client) ABSL_EXCLUSIVE_LOCKS_REQUIRED(reading_);
  void Attach(Client& client, uint64_t id, const Descriptor& file);
  void Detach(uint64_t id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(reading_);
  void Drop(int socket) ABSL_EXCLUSIVE_LOCKS_REQUIRED(reading_);
  Descriptor Forget(int socket) ABSL_EXCLUSIVE_LOCKS_REQUIRED(reading_);
  std::shared_ptr<const wire::Segment> Known(uint64_t id);

  Poller& poller_;
  const std::string name_;
  const std::string password_;
  const std::string countersign_;
  Descriptor listener_;
  Descriptor events_;
  Descriptor stop_;
  std::thread watcher_;

  Mutex reading_;  // Before `mu_`.
  std::map<int, Client> clients_ ABSL_GUARDED_BY(reading_);
  std::deque<int> strangers_ ABSL_GUARDED_BY(reading_);  // Not admitted, oldest first.
  // To be unmapped once the lock is released, since that can take long.
  std::vector<std::shared_ptr<const wire::Segment>> detached_ ABSL_GUARDED_BY(reading_);

  Mutex mu_;
  absl::flat_hash_map<uint64_t, std::shared_ptr<const wire::Segment>> all_ ABSL_GUARDED_BY(mu_);
};

}  // namespace gradpool::server
