// The server's end of one stream's pipes.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/threads/mutex.h"
#include "gradpool/v1/service.pb.h"
#include "server/daemon.h"
#include "wire/pipes/pipes.h"

namespace gradpool::server {

// It has a ticket for as long as it lives. Not thread-safe.
class PipesEnd : public wire::Pipes {
 public:
  // `wake` is called, on any thread, when it may be worth calling Advance.
  PipesEnd(Daemon& daemon, std::function<void()> wake);
  ~PipesEnd();
  PipesEnd(const PipesEnd&) = delete;
  PipesEnd& operator=(const PipesEnd&) = delete;

  void Offer(v1::PipesOffer& offer) const;

  // As Move, for a few chunks and with the pipes that have arrived. True if there is more to do at
  // once, and otherwise `wake` is called when there is.
  absl::StatusOr<bool> Advance();

 private:
  struct Arrivals {
    Mutex mu;
    std::vector<Descriptor> sockets ABSL_GUARDED_BY(mu);
  };

  Daemon& daemon_;
  const std::function<void()> wake_;
  const std::shared_ptr<Arrivals> arrivals_ = std::make_shared<Arrivals>();
  std::string key_;  // Empty if the daemon has no TLS.
  uint64_t ticket_ = 0;
};

}  // namespace gradpool::server
