#include "gradpool/server.h"

#include <algorithm>
#include <mutex>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

#include "base/memory/buffer.h"
#include "base/memory/out_of_memory.h"
#include "base/system/machine.h"
#include "base/text/log.h"
#include "base/threads/event.h"
#include "base/threads/system_clock.h"
#include "base/threads/thread_pool.h"
#include "server/cluster/follower.h"
#include "server/membership.h"
#include "server/monitoring/description.h"
#include "server/monitoring/metrics.h"
#include "server/monitoring/timeline.h"
#include "server/network/fixed_peers.h"
#include "server/network/listener.h"
#include "server/network/poller.h"
#include "server/options.h"
#include "server/saving/checkpointer.h"
#include "server/saving/chore_queue.h"
#include "server/shared_memory/segments.h"
#include "wire/network/channel.h"

namespace gradpool {
namespace {

constexpr double kShareOfMemory = 0.8;
constexpr int kMostNetworkThreads = 16;
constexpr absl::Duration kLongestClose = absl::Seconds(3);
constexpr absl::Duration kHousekeepingEvery = absl::Seconds(11);
constexpr absl::Duration kLookAtSeatEvery = absl::Milliseconds(50);
// Or a standby that has too little memory would have its primary send one image after the other.
constexpr absl::Duration kRestAfterFailure = absl::Seconds(5);

// The way from a running server to one that is gone.
struct Shutdown {
  using Callback = std::function<void(const absl::Status&)>;

  void WhenSaved(Callback callback) {
    {
      MutexLock lock(mu);
      if (!saved.WaitFor(absl::ZeroDuration())) return callbacks.push_back(std::move(callback));
    }
    callback(outcome);
  }

  void SetSaved(absl::Status status) {
    outcome = std::move(status);
    std::vector<Callback> waiting;
    {
      MutexLock lock(mu);
      saved.Set();
      waiting.swap(callbacks);
    }
    for (const Callback& callback : waiting) callback(outcome);
  }

  Event asked;
  server::Departure departure;
  absl::Status outcome;  // Set before `saved`.
  Event saved;
  Event done;
  Mutex mu;
  std::vector<Callback> callbacks ABSL_GUARDED_BY(mu);
};

// The running parts. The order of the members is the order in which they need each other.
struct Parts {
  Parts(const ServerOptions& options, const std::shared_ptr<Shutdown>& shutdown)
      : shutdown(shutdown),
        budget(std::make_shared<MemoryBudget>(
            options.max_memory.value_or(UsableMemory() * kShareOfMemory))),
        pool(std::make_unique<ThreadPool>(std::max(2, UsableCores()))),
        daemon{options,
               {clock, *pool, *budget,
                [this](uint64_t model) {
                  // The other daemon of the shard has the model whole.
                  if (membership) return daemon.member->End(OutOfMemory());
                  checkpointer ? checkpointer->OnBroken(model)
                               : daemon.follower->ReportBroken(model);
                }},
               [shutdown](Shutdown::Callback when_saved) {
                 shutdown->WhenSaved(std::move(when_saved));
                 shutdown->departure.for_good = true;
                 shutdown->departure.gives_up = true;
                 shutdown->asked.Set();
               }} {
    KeepHouse();
  }

  ~Parts() {
    // Whoever sees the listener gone may start a successor, which needs the port of the metrics.
    metrics.reset();
    if (peers) peers->Stop();
    if (membership) membership->Close();
    if (listener) listener->Stop();
    segments.reset();
    poller.reset();
    clock.Stop();
    pool.reset();
  }

  // Sets the port of `address` to the one that it has bound.
  absl::Status Start(wire::Address& address) {
    GP_ASSIGN_OR_RETURN(gate, server::Gate::Open(daemon.options));
    // Only shard 0 decides on pushes and steps.
    if (!daemon.options.timeline.empty() && daemon.shard.index == 0) {
      GP_ASSIGN_OR_RETURN(timeline, server::Timeline::Start(daemon.options.timeline));
      daemon.timeline = timeline.get();
    }
    std::unique_ptr<server::Acceptor> acceptor;
    const auto bind = [&] {
      GP_ASSIGN_OR_RETURN(acceptor, server::Acceptor::Listen(address));
      address.port = acceptor->port();
      return absl::OkStatus();
    };
    if (daemon.options.etcd.empty()) {
      FixPeers();
    } else {
      // Its member must know the port. Others bind it only once they have restored.
      GP_RETURN_IF_ERROR(bind());
      GP_ASSIGN_OR_RETURN(membership,
                          server::Membership::Open(daemon, *gate, address, shutdown->departure));
    }
    GP_ASSIGN_OR_RETURN(server::Disk disk, server::Disk::Open(daemon));
    const std::shared_ptr<checkpoint::Folder> folder = disk.folder();
    if (daemon.shard.index == 0) {
      const auto give_up = [shutdown = shutdown] { shutdown->asked.Set(); };
      GP_ASSIGN_OR_RETURN(checkpointer,
                          server::Checkpointer::Open(daemon, std::move(disk), give_up));
    } else {
      chores = std::make_unique<server::ChoreQueue>(daemon, std::move(disk));
    }
    if (membership) membership->Tie(folder, chores.get());
    if (!daemon.options.metrics.empty()) {
      const auto describe = [this] { return server::DescribeShard(daemon); };
      GP_ASSIGN_OR_RETURN(metrics, server::MetricsEndpoint::Start(daemon.options, describe));
    }
    const int threads = std::clamp(UsableCores(), 2, kMostNetworkThreads);
    GP_ASSIGN_OR_RETURN(poller, Poller::Start(threads));
    daemon.poller = poller.get();
    if (daemon.options.shared_memory) ShareMemory();
    if (!acceptor) GP_RETURN_IF_ERROR(bind());
    GP_ASSIGN_OR_RETURN(listener,
                        server::Listener::Start(std::move(acceptor), threads, daemon, *gate));
    if (membership) GP_RETURN_IF_ERROR(membership->Start());
    if (peers) peers->Start();
    checkpointer ? checkpointer->Start() : chores->Start();
    return absl::OkStatus();
  }

  // Returns when the server is asked to stop, or true when it has lost its seat before that.
  bool LosesItsSeat() const {
    const absl::Duration look_after = membership ? kLookAtSeatEvery : absl::InfiniteDuration();
    while (!shutdown->asked.WaitFor(look_after)) {
      if (membership->is_over()) return true;
    }
    return false;
  }

  absl::Status Stop() const {
    const auto stop = [this] {
      return checkpointer ? checkpointer->Stop(shutdown->departure)
                          : chores->Stop(shutdown->departure);
    };
    return membership ? membership->Stop(stop) : stop();
  }

  void FixPeers() {
    peers = std::make_unique<server::FixedPeers>(
        daemon.options, gate->credentials(),
        server::FixedPeers::Listeners{[this](int shard, const v1::Note& note) {
                                        checkpointer ? checkpointer->OnNote(shard, note)
                                                     : chores->OnNote(note);
                                      },
                                      [this](int shard) {
                                        checkpointer ? checkpointer->OnRestart(shard)
                                                     : chores->OnRestart();
                                      }});
    daemon.peers = daemon.fixed_peers = peers.get();
  }

  void ShareMemory() {
    auto started = server::Segments::Start(*poller);
    if (!started.ok()) {
      return Log(LogLevel::kWarning,
                 "there is no shared memory, so all clients will use the network: " +
                     std::string(started.status().message()));
    }
    segments = *std::move(started);
    daemon.segments = segments.get();
  }

  void KeepHouse() {
    TrimBufferPool();
    clock.At(clock.Now() + kHousekeepingEvery, [this] { KeepHouse(); });
  }

  const std::shared_ptr<Shutdown> shutdown;
  SystemClock clock;
  std::shared_ptr<MemoryBudget> budget;
  std::unique_ptr<ThreadPool> pool;
  std::unique_ptr<server::Gate> gate;
  std::unique_ptr<server::FixedPeers> peers;
  std::unique_ptr<server::Timeline> timeline;
  std::unique_ptr<Poller> poller;
  std::unique_ptr<server::Segments> segments;
  server::Daemon daemon;
  std::unique_ptr<server::Membership> membership;      // With an etcd, in place of the peers.
  std::unique_ptr<server::Checkpointer> checkpointer;  // On shard 0,
  std::unique_ptr<server::ChoreQueue> chores;          // and on the others.
  std::unique_ptr<server::MetricsEndpoint> metrics;
  std::unique_ptr<server::Listener> listener;
};

// Owns the parts, and takes them down. A daemon that has lost its seat gets new ones, on the same
// ports, so that nothing of its old life can be left over.
void Keep(std::unique_ptr<Parts> parts, wire::Address address) {
  const std::shared_ptr<Shutdown> shutdown = parts->shutdown;
  ServerOptions options = parts->daemon.options;
  if (parts->metrics) options.metrics = parts->metrics->address();
  absl::Status status;
  while (parts && parts->LosesItsSeat()) {
    const absl::Status failure = parts->membership->failure();
    if (!failure.ok())
      Log(LogLevel::kError, absl::StrCat("this daemon starts anew: ", failure.message()));
    parts->Stop().IgnoreError();
    parts.reset();
    if (shutdown->asked.WaitFor(failure.ok() ? absl::ZeroDuration() : kRestAfterFailure)) break;
    shutdown->departure.is_superseded = false;
    parts = std::make_unique<Parts>(options, shutdown);
    if (status = parts->Start(address); !status.ok()) parts.reset();
  }
  shutdown->SetSaved(parts ? parts->Stop() : status);
  parts.reset();
  shutdown->done.Set();
}

}  // namespace

class Server::Impl {
 public:
  absl::Status Start(const ServerOptions& options) {
    GP_RETURN_IF_ERROR(wire::CheckNotForked());
    GP_RETURN_IF_ERROR(server::Validate(options));
    GP_ASSIGN_OR_RETURN(wire::Address address, wire::Address::Parse(options.listen));
    auto parts = std::make_unique<Parts>(options, shutdown_);
    GP_RETURN_IF_ERROR(parts->Start(address));
    address_ = address.ToString();
    if (parts->metrics) metrics_address_ = parts->metrics->address();
    keeper_ = std::thread(Keep, std::move(parts), address);
    return absl::OkStatus();
  }

  ~Impl() {
    if (!keeper_.joinable()) return;
    Close() ? keeper_.join() : keeper_.detach();
  }

  const std::string& address() const { return address_; }
  const std::string& metrics_address() const { return metrics_address_; }

  absl::Status Wait() {
    shutdown_->saved.WaitFor(absl::InfiniteDuration());
    Close();
    return shutdown_->outcome;
  }

  void CloseWhenSaved() {
    shutdown_->departure.keeps_trying = true;
    shutdown_->asked.Set();
  }

  // gRPC cannot close a connection in the middle of a write to a frozen client until TCP gives up.
  // The keeper is then left to finish by itself.
  bool Close() {
    shutdown_->departure.gives_up = true;
    shutdown_->asked.Set();
    shutdown_->saved.WaitFor(absl::InfiniteDuration());
    std::call_once(closing_, [this] { shutdown_->done.WaitFor(kLongestClose); });
    return shutdown_->done.WaitFor(absl::ZeroDuration());
  }

 private:
  std::string address_;
  std::string metrics_address_;
  const std::shared_ptr<Shutdown> shutdown_ = std::make_shared<Shutdown>();
  std::once_flag closing_;
  std::thread keeper_;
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
const std::string& Server::metrics_address() const { return impl_->metrics_address(); }

absl::Status Server::Wait() {
  GP_RETURN_IF_ERROR(wire::CheckNotForked());
  return impl_->Wait();
}

void Server::CloseWhenSaved() {
  if (wire::CheckNotForked().ok()) impl_->CloseWhenSaved();
}

void Server::Close() {
  if (wire::CheckNotForked().ok()) impl_->Close();
}

}  // namespace gradpool
