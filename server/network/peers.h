// The streams over which shard 0 and each other shard send each other notes.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "gradpool/server.h"

namespace gradpool::v1 {
class NotesRequest;
class NotesResponse;
class Note;
}  // namespace gradpool::v1

namespace gradpool::wire {
class Credentials;
}

namespace gradpool::server {

inline constexpr char kShardService[] = "gradpool.v1.ShardService";
inline constexpr char kNotesMethod[] = "/gradpool.v1.ShardService/Notes";

// Between two processes, notes arrive in order and each once, however often the connection breaks.
// Has a thread for each shard that it sends to. Thread-safe.
class Peers {
 public:
  struct Listeners {
    // One at a time for each shard.
    std::function<void(int shard, const v1::Note&)> on_note;
    // A shard is another process than it was, and has lost all that it had been sent.
    std::function<void(int shard)> on_restart;
  };

  // The options are valid. A lone server has no peers. Nothing is sent before Start.
  Peers(const ServerOptions& options, std::shared_ptr<wire::Credentials> credentials,
        Listeners listeners);
  ~Peers();

  void Start();
  // Gives the notes that are queued a moment to go out, and sends no more.
  void Stop();

  // Only queues.
  void Send(int shard, const v1::Note& note);
  absl::Status Receive(const v1::NotesRequest& request, v1::NotesResponse& response);

  // "shard 2 at 10.0.0.7:7411".
  std::string NameOf(int shard) const;
  // What a follower answers a call that is for shard 0.
  absl::Status OnlyForShard0() const;
  // Names the shards with which either direction has been silent for this long, and why. Empty if
  // there are none. Silence before `since` does not count.
  std::string Trouble(absl::Duration silence = absl::Seconds(1.5),
                      absl::Time since = absl::InfinitePast()) const;

 private:
  class Peer;

  const ServerOptions options_;
  const std::shared_ptr<wire::Credentials> credentials_;
  const Listeners listeners_;
  const uint64_t boot_;
  std::map<int, std::unique_ptr<Peer>> peers_;
};

}  // namespace gradpool::server
