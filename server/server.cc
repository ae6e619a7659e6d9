#include "gradpool/server.h"

#include <algorithm>
#include <mutex>
#include <thread>
#include <tuple>
#include <utility>

#include "base/buffer.h"
#include "base/event.h"
#include "base/machine.h"
#include "base/system_clock.h"
#include "base/thread_pool.h"
#include "server/listener.h"
#include "wire/channel.h"

namespace gradpool {
namespace {

constexpr double kShareOfMemory = 0.8;
constexpr int kMostNetworkThreads = 16;
constexpr absl::Duration kLongestClose = absl::Seconds(3);
constexpr absl::Duration kHousekeepingEvery = absl::Seconds(11);

// The running parts. The order of the members is the order in which they need each other.
struct Parts {
  Parts(const ServerOptions& options, std::function<void()> request_stop)
      : budget(std::make_shared<MemoryBudget>(
            options.max_memory.value_or(UsableMemory() * kShareOfMemory))),
        pool(std::make_unique<ThreadPool>(std::max(2, UsableCores()))),
        host{options, {clock, *pool, *budget}, std::move(request_stop)} {
    KeepHouse();
  }

  ~Parts() {
    if (listener) listener->Stop();
    clock.Stop();
    pool.reset();
  }

  void KeepHouse() {
    TrimBufferPool();
    clock.At(clock.Now() + kHousekeepingEvery, [this] { KeepHouse(); });
  }

  SystemClock clock;
  std::shared_ptr<MemoryBudget> budget;
  std::unique_ptr<ThreadPool> pool;
  server::Host host;
  std::unique_ptr<server::Listener> listener;
};

absl::Status Validate(const ServerOptions& options, const wire::Address& address) {
  if (!address.IsLoopback() && !options.insecure) {
    return InvalidArgument(
        "%s is not a loopback address, and gradpool has no authentication: anyone who can reach it "
        "could read and change the models. Pass --insecure if the network is trusted",
        address.ToString());
  }
  if (options.max_memory == 0) return InvalidArgument("--max-memory is 0; it must be more");
  if (std::min(options.stall_timeout, options.notice_every) <= absl::ZeroDuration()) {
    return InvalidArgument("stall_timeout and notice_every must be more than 0");
  }
  return absl::OkStatus();
}

}  // namespace

class Server::Impl {
 public:
  absl::Status Start(const ServerOptions& options) {
    GP_RETURN_IF_ERROR(wire::CheckNotForked());
    GP_ASSIGN_OR_RETURN(wire::Address address, wire::Address::Parse(options.listen));
    GP_RETURN_IF_ERROR(Validate(options, address));
    auto parts = std::make_unique<Parts>(options, [stop = stop_] { stop->Set(); });
    const int threads = std::clamp(UsableCores(), 2, kMostNetworkThreads);
    GP_ASSIGN_OR_RETURN(parts->listener, server::Listener::Start(address, threads, parts->host));
    address.port = parts->listener->port();
    address_ = address.ToString();
    keeper_ = std::thread([parts = std::move(parts), stop = stop_, stopped = stopped_]() mutable {
      stop->WaitFor(absl::InfiniteDuration());
      parts.reset();
      stopped->Set();
    });
    return absl::OkStatus();
  }

  ~Impl() {
    if (!keeper_.joinable()) return;
    Close() ? keeper_.join() : keeper_.detach();
  }

  const std::string& address() const { return address_; }

  void Wait() {
    stop_->WaitFor(absl::InfiniteDuration());
    Close();
  }

  // gRPC cannot close a connection in the middle of a write to a frozen client until TCP gives up.
  // The keeper is then left to finish by itself.
  bool Close() {
    stop_->Set();
    std::call_once(closing_, [this] { stopped_->WaitFor(kLongestClose); });
    return stopped_->WaitFor(absl::ZeroDuration());
  }

 private:
  std::string address_;
  const std::shared_ptr<Event> stop_ = std::make_shared<Event>();
  const std::shared_ptr<Event> stopped_ = std::make_shared<Event>();
  std::once_flag closing_;
  std::thread keeper_;  // Owns the parts, and takes them down.
};

absl::StatusOr<Server> Server::Start(const ServerOptions& options) {
  auto impl = std::make_unique<Impl>();
  GP_RETURN_IF_ERROR(impl->Start(options));
  return Server(std::move(impl));
}

Server::Server(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Server::Server(Server&&) noexcept = default;
Server& Server::operator=(Server&&) noexcept = default;

Server::~Server() {
  // Its threads did not come along into a forked child.
  if (!wire::CheckNotForked().ok()) std::ignore = impl_.release();
}

const std::string& Server::address() const { return impl_->address(); }

absl::Status Server::Wait() {
  GP_RETURN_IF_ERROR(wire::CheckNotForked());
  impl_->Wait();
  return absl::OkStatus();
}

void Server::Close() {
  if (wire::CheckNotForked().ok()) impl_->Close();
}

}  // namespace gradpool
