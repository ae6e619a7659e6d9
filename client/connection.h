// What a Client and its handles share.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/threads/mutex.h"
#include "client/compressor.h"
#include "client/directory.h"
#include "client/lane.h"
#include "client/presence.h"
#include "client/steady_sum.h"
#include "gradpool/client.h"
#include "wire/frames/limits.h"
#include "wire/network/address.h"
#include "wire/security/credentials.h"

namespace gradpool::client {

// To a lone server or to all shards of a cluster. It gives each call in progress a lane of its own.
// Thread-safe.
class Connection {
 public:
  // Asks whichever of the addresses answers first for the other daemons. `options` has its worker
  // and its on_warning set.
  static absl::StatusOr<std::shared_ptr<Connection>> Open(const std::vector<wire::Address>& given,
                                                          ClientOptions options,
                                                          const CallOptions& call);

  // To one shard alone.
  absl::StatusOr<Answer> Call(Request request, const CallOptions& options, int shard = 0);
  // Takes a request for each shard, or one for shard 0 alone. The answers are as Lane::Call's.
  absl::StatusOr<std::vector<Answer>> CallAll(std::vector<Request> requests,
                                              const CallOptions& options);

  // Starts sending heartbeats for a model. The result is as Presence::Add's.
  std::shared_ptr<const void> Attend(const std::string& model);
  // For Close, which pushes what the models' handles have summed.
  void Register(const std::shared_ptr<Handle>& model);
  void Close();

  // As it was given.
  const std::string& address() const { return address_text_; }
  int num_shards() const { return static_cast<int>(addresses_.size()); }
  std::string AddressOf(int shard) const;
  // Null unless the daemons share an etcd.
  Directory* directory() const { return directory_.get(); }
  const ClientOptions& options() const { return options_; }
  const Compression& compression() const { return *options_.compression; }
  Transport transport();

 private:
  static constexpr int kAllShards = -1;

  Connection(const std::vector<wire::Address>& given, const wire::Address& address,
             ClientOptions options, std::shared_ptr<wire::Credentials> credentials);

  Peer NewPeer(std::shared_ptr<wire::Channel> channel, std::string name, Shard shard = {}) const;
  absl::Status FindShards(std::shared_ptr<Directory> directory, const CallOptions& options);
  void StartHeartbeats();
  absl::Status CheckSharesMemory();
  std::vector<Peer> peers();
  absl::StatusOr<std::vector<Answer>> Send(int to, std::vector<Request> requests,
                                           const CallOptions& options);
  absl::Status CheckOpen() const;
  std::shared_ptr<Presence> presence();

  const std::string address_text_;
  const ClientOptions options_;  // Its compression has a value.
  const std::shared_ptr<wire::Credentials> credentials_;
  std::vector<wire::Address> addresses_;  // Constant once it is open, as is the next.
  std::shared_ptr<Directory> directory_;
  std::atomic<bool> closed_ = false;
  std::atomic<uint64_t> chunk_size_ = wire::kFirstChunkBytes;

  Mutex mu_;
  std::vector<Peer> peers_ ABSL_GUARDED_BY(mu_);  // Empty once closed.
  // By the shard that they lead to, or kAllShards.
  std::map<int, std::vector<std::unique_ptr<Lane>>> idle_lanes_ ABSL_GUARDED_BY(mu_);
  std::multimap<std::string, std::unique_ptr<Lane>> lanes_in_doubt_ ABSL_GUARDED_BY(mu_);
  std::vector<std::weak_ptr<Handle>> models_ ABSL_GUARDED_BY(mu_);
  std::shared_ptr<Presence> presence_
      ABSL_GUARDED_BY(mu_);  // From the first model on, or with an etcd.
};

class Splitter;

// An accumulator or a model, as one client knows it.
struct Handle {
  ~Handle() { PushLast(); }
  // Pushes what it has summed, and warns if that fails.
  void PushLast();

  const std::shared_ptr<Connection> connection;
  const std::string name;
  const bool created;
  std::atomic<uint64_t> incarnation;
  const ModelSpec spec;
  const std::shared_ptr<const Splitter> splitter;  // Null but for a model on a cluster.
  const uint64_t origin = 0;
  mutable std::atomic<int64_t> reached_step = 0;  // The latest that the server has told it of.
  const std::shared_ptr<const void> attendance;
  mutable Mutex mu;
  Bookmark seen ABSL_GUARDED_BY(mu);  // Its last result.
  std::map<std::string, std::shared_ptr<Feed>> feeds ABSL_GUARDED_BY(mu);
  // Which gradient it took last.
  std::optional<int64_t> taken_step ABSL_GUARDED_BY(mu);
  uint64_t taken_under ABSL_GUARDED_BY(mu) = 0;
  Leftovers leftovers;
  std::atomic<uint64_t> last_deposit = 0;
  SteadySum sum;
  // For a Step that only sums to return: a copy of the last result, and the names that it was for.
  std::optional<Snapshot> held ABSL_GUARDED_BY(mu);
  std::optional<std::vector<std::string>> held_names ABSL_GUARDED_BY(mu);
  std::weak_ptr<Backlog> local_steps ABSL_GUARDED_BY(mu);
  std::optional<WarmStart> warm_start;           // Constant once it is open.
  std::shared_ptr<SegmentPool> result_segments;  // Only after Overlay::Prepare.

  // As Connection's, for the very model that was opened. If that is gone, they say what is lost.
  absl::StatusOr<Answer> Call(Request request, const CallOptions& options) const;
  absl::StatusOr<std::vector<Answer>> CallAll(std::vector<Request> requests,
                                              const CallOptions& options) const;

  Bookmark last_result() const {
    MutexLock lock(mu);
    return seen;
  }
};

}  // namespace gradpool::client
