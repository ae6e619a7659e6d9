// Where the primaries are, in a cluster whose daemons share an etcd.
#pragma once

#include <grpcpp/completion_queue.h>

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/threads/mutex.h"
#include "gradpool/v1/service.pb.h"
#include "wire/network/channel.h"

namespace gradpool::client {

// Clients never ask etcd. Every daemon tells what it knows of the seats, and the highest term wins.
// Heartbeats bring that as a rule; when they or a call fail, the directory asks every daemon that
// it has heard of. It has no thread. Thread-safe. Create it with std::make_shared.
class Directory : public std::enable_shared_from_this<Directory> {
 public:
  Directory(std::vector<wire::Address> given, std::shared_ptr<wire::Credentials> credentials);
  ~Directory();

  // Follows the shard's primary. Each has a connection of its own.
  std::shared_ptr<wire::Channel> ChannelTo(int shard);
  wire::Address AddressOf(int shard) const;
  // The first of the given addresses at which something has answered, if only to refuse.
  std::optional<wire::Address> first_to_answer() const;

  // What the daemon at `address` has said.
  void Hear(const wire::Address& address, const v1::DescribeServerResponse& answer);
  void Hear(const v1::PresenceResponse& heartbeat);
  // Asks the daemons, and waits for up to `timeout` unless there is news sooner.
  void Look(absl::Duration timeout);

 private:
  class ShardChannel;
  struct Question;

  struct Dialled {
    std::shared_ptr<wire::Channel> channel;
    absl::Time when;
    bool is_new = true;  // No question on it has ended yet.
  };
  struct Known {
    v1::ShardSeats seats;
    // The last few that were named in this term. A late answer may name one that is dead, and
    // must not make the living one forgotten.
    std::vector<std::string> standbys;
    absl::Time attested;
    uint64_t moves = 0;
  };

  void Hear(const google::protobuf::RepeatedPtrField<v1::ShardSeats>& all)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  wire::Address Reach(const std::string& advertised) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Notes which daemon a given address leads to: none, if `advertised` is empty.
  void Relate(const wire::Address& address, const std::string& advertised)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  uint64_t news() const;
  void Ask();
  void Collect(Question& question);

  const std::vector<wire::Address> given_;
  const std::shared_ptr<wire::Credentials> credentials_;

  // These belong to the one thread that is looking.
  std::atomic<bool> is_looking_ = false;
  grpc::CompletionQueue queue_;
  std::map<std::string, Dialled> channels_;  // By address, as is the next.
  std::map<std::string, std::unique_ptr<Question>> questions_;
  absl::Time next_round_ = absl::InfinitePast();

  mutable Mutex mu_;
  std::map<int, Known> shards_ ABSL_GUARDED_BY(mu_);
  // A given address is known to work from here, which the daemon's own may not, as behind a tunnel.
  std::map<std::string, std::string> advertised_at_given_ ABSL_GUARDED_BY(mu_);
  std::optional<wire::Address> first_to_answer_ ABSL_GUARDED_BY(mu_);
  uint64_t news_ ABSL_GUARDED_BY(mu_) = 0;
  absl::Time last_heartbeat_ ABSL_GUARDED_BY(mu_) = absl::InfinitePast();
  bool is_in_doubt_ ABSL_GUARDED_BY(mu_) = false;  // A stream has broken since then.
};

}  // namespace gradpool::client
