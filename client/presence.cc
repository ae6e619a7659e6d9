#include "client/presence.h"

#include <algorithm>
#include <utility>

#include "base/clock.h"
#include "base/status.h"
#include "gradpool/v1/service.pb.h"
#include "wire/channel.h"
#include "wire/frame.h"
#include "wire/pipe.h"

namespace gradpool::client {
namespace {

using wire::Pipe;

constexpr absl::Duration kLongestAdd = absl::Seconds(1);
constexpr absl::Duration kShortestInterval = absl::Milliseconds(1);
// Between attempts to connect, and between looks at whether to stop.
constexpr absl::Duration kPause = absl::Milliseconds(100);
// The worker's next call reports a refusal, and only new credentials can end it.
constexpr absl::Duration kPauseAfterRefusal = absl::Seconds(1);

}  // namespace

Presence::Presence(std::shared_ptr<wire::Channel> channel, std::string worker,
                   std::function<void()> keep_house)
    : channel_(std::move(channel)),
      worker_(std::move(worker)),
      keep_house_(std::move(keep_house)),
      thread_([this] { Run(); }) {}

Presence::~Presence() {
  {
    MutexLock lock(mu_);
    stopping_ = true;
  }
  changed_.NotifyAll();
  thread_.join();
}

void Presence::Add(const std::string& model) {
  const absl::Time deadline = MonotonicNow() + kLongestAdd;
  MutexLock lock(mu_);
  models_.insert(model);
  const uint64_t mine = ++wanted_;
  changed_.NotifyAll();
  while (heard_ < mine && MonotonicNow() < deadline)
    changed_.WaitFor(mu_, deadline - MonotonicNow());
}

void Presence::Hurry() {
  MutexLock lock(mu_);
  ++wanted_;
  changed_.NotifyAll();
}

bool Presence::IsStopping() {
  MutexLock lock(mu_);
  return stopping_;
}

void Presence::Run() {
  std::unique_ptr<Pipe> pipe;
  absl::Time due = absl::InfinitePast();
  uint64_t sent = 0;
  while (true) {
    std::set<std::string> models;
    {
      // It sleeps here and not in gRPC, where it would be woken for the other threads' messages.
      MutexLock lock(mu_);
      while (!stopping_ && sent == wanted_ && MonotonicNow() < due) {
        changed_.WaitFor(mu_, due - MonotonicNow());
      }
      if (stopping_) return;
      sent = wanted_;
      models = models_;
    }
    const bool is_new = pipe == nullptr;
    if (is_new) pipe = std::make_unique<Pipe>(std::vector{channel_}, wire::kPresenceMethod);
    const absl::StatusOr<absl::Duration> interval = Beat(*pipe, models);
    due = MonotonicNow() + interval.value_or(absl::ZeroDuration());
    if (!interval.ok()) {
      if (absl::IsUnauthenticated(interval.status())) due += kPauseAfterRefusal;
      pipe.reset();
      if (is_new && !IsStopping()) Pipe::Pause(kPause);
      continue;
    }
    keep_house_();
    MutexLock lock(mu_);
    heard_ = sent;
    changed_.NotifyAll();
  }
}

absl::StatusOr<absl::Duration> Presence::Beat(Pipe& pipe, const std::set<std::string>& models) {
  v1::PresenceRequest request;
  request.set_worker(worker_);
  request.mutable_models()->Assign(models.begin(), models.end());
  for (bool sent = false; !IsStopping();) {
    if (!sent && pipe.is_writable()) {
      pipe.Write(wire::MakeFrame(request));
      sent = true;
    }
    const Pipe::Event event = pipe.Next(kPause);
    if (event.kind == Pipe::Event::Kind::kBroken) return event.status;
    if (event.kind != Pipe::Event::Kind::kMessage) continue;
    v1::PresenceResponse response;
    GP_RETURN_IF_ERROR(wire::ParseMessage(event.message, response));
    return std::max(absl::Seconds(response.interval_seconds()), kShortestInterval);
  }
  return absl::CancelledError("the client has been closed");
}

}  // namespace gradpool::client
