// The streams over which the shards that --shards lists send each other notes.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "gradpool/server.h"
#include "server/cluster/peers.h"

namespace gradpool::wire {
class Credentials;
}

namespace gradpool::server {

inline constexpr char kShardService[] = "gradpool.v1.ShardService";
inline constexpr char kNotesMethod[] = "/gradpool.v1.ShardService/Notes";

// Has a thread for each shard that it sends to.
class FixedPeers final : public Peers {
 public:
  struct Listeners {
    // One at a time for each shard.
    std::function<void(int shard, const v1::Note&)> on_note;
    // A shard is another process than it was, and has lost all that it had been sent.
    std::function<void(int shard)> on_restart;
  };

  // The options are valid. A lone server has no peers. Nothing is sent before Start.
  FixedPeers(const ServerOptions& options, std::shared_ptr<wire::Credentials> credentials,
             Listeners listeners);
  ~FixedPeers() override;

  void Start();
  // Gives the notes that are queued a moment to go out, and sends no more.
  void Stop();

  void Send(int shard, const v1::Note& note) override;
  absl::Status Receive(const v1::NotesRequest& request, v1::NotesResponse& response);

  std::string NameOf(int shard) const override;

 private:
  class Peer;

  std::string FindTrouble(absl::Duration silence, absl::Time since) const override;

  const ServerOptions options_;
  const std::shared_ptr<wire::Credentials> credentials_;
  const Listeners listeners_;
  const uint64_t boot_;
  std::map<int, std::unique_ptr<Peer>> peers_;
};

}  // namespace gradpool::server
