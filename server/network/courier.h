// The streams over which daemons that share an etcd send each other letters.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <set>

#include "base/threads/mutex.h"
#include "server/failover/world.h"

namespace gradpool::wire {
class Credentials;
}

namespace gradpool::server {

inline constexpr char kLettersMethod[] = "/gradpool.v1.ShardService/Letters";

// Where a letter's tensors begin.
constexpr uint64_t PaddedSize(uint64_t text_size) { return (text_size + 63) / 64 * 64; }

// It has a thread for each daemon that it writes to. The pings come from those, so a daemon that is
// only busy is not taken for lost.
class GrpcCourier final : public failover::Courier {
 public:
  struct Listeners {
    std::function<void(const failover::Contact& from, failover::Letter)> on_letter;
    std::function<void()> on_gone;
  };

  GrpcCourier(failover::Contact self, std::shared_ptr<wire::Credentials> credentials,
              Listeners listeners);
  ~GrpcCourier() override;

  // Gives the letters that are queued a moment to go out, and sends no more.
  void Stop();

  uint64_t Send(const failover::Contact& to, const failover::Letter& letter) override;
  Hearing Listen(const failover::Contact& to) override;
  void Keep(const std::set<uint64_t>& ids) override;

  // ---- For the stream on which another daemon writes ----

  uint64_t id() const { return self_.id; }
  // For any message. Returns the number of the last letter that has come from it.
  uint64_t Hear(const failover::Contact& from);
  // Does nothing for a letter that has come before.
  void Deliver(const failover::Contact& from, uint64_t number, failover::Letter letter);
  // Finds out at once whether that daemon is gone.
  void OnClosed(const failover::Contact& from);

 private:
  class Sender;

  // They last for as long as the courier, so that no letter is ever taken twice.
  struct Numbers {
    uint64_t sent = 0;
    uint64_t received = 0;
  };

  // Null once it has stopped.
  Sender* SenderTo(const failover::Contact& to) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const failover::Contact self_;
  const std::shared_ptr<wire::Credentials> credentials_;
  const Listeners listeners_;

  mutable Mutex mu_;  // Before a sender's, and the member's.
  bool has_stopped_ ABSL_GUARDED_BY(mu_) = false;
  std::map<uint64_t, Numbers> numbers_ ABSL_GUARDED_BY(mu_);
  std::map<uint64_t, std::unique_ptr<Sender>> senders_ ABSL_GUARDED_BY(mu_);
  std::vector<std::unique_ptr<Sender>> retired_ ABSL_GUARDED_BY(mu_);  // Until their threads end.
};

}  // namespace gradpool::server
