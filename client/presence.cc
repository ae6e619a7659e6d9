#include "client/presence.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "base/threads/clock.h"
#include "gradpool/v1/service.pb.h"
#include "wire/frames/frame.h"
#include "wire/network/channel.h"
#include "wire/network/client_streams.h"

namespace gradpool::client {
namespace {

using wire::ClientStreams;

constexpr absl::Duration kLongestAdd = absl::Seconds(1);
constexpr absl::Duration kShortestInterval = absl::Milliseconds(1);
// Between attempts to connect, and between looks at whether to stop.
constexpr absl::Duration kPause = absl::Milliseconds(100);
// The worker's next call reports a refusal, and only new credentials can end it.
constexpr absl::Duration kPauseAfterRefusal = absl::Seconds(1);

}  // namespace

Presence::Presence(std::shared_ptr<wire::Channel> channel, std::string worker, OnBeat on_beat)
    : channel_(std::move(channel)),
      worker_(std::move(worker)),
      on_beat_(std::move(on_beat)),
      thread_([this] { Run(); }) {}

Presence::~Presence() {
  {
    MutexLock lock(mu_);
    stopping_ = true;
  }
  changed_.NotifyAll();
  thread_.join();
}

std::shared_ptr<const void> Presence::Add(const std::string& model) {
  const absl::Time deadline = MonotonicNow() + kLongestAdd;
  MutexLock lock(mu_);
  std::shared_ptr<const void> attendance = models_[model].lock();
  if (attendance == nullptr) models_[model] = attendance = std::make_shared<char>();
  added_.push_back(model);
  const uint64_t mine = ++wanted_;
  changed_.NotifyAll();
  while (heard_ < mine && MonotonicNow() < deadline)
    changed_.WaitFor(mu_, deadline - MonotonicNow());
  return attendance;
}

void Presence::Hurry() {
  MutexLock lock(mu_);
  due_ = absl::InfinitePast();
  changed_.NotifyAll();
}

bool Presence::IsStopping() {
  MutexLock lock(mu_);
  return stopping_;
}

void Presence::Run() {
  std::unique_ptr<ClientStreams> streams;
  while (true) {
    std::vector<std::string> models;
    uint64_t sent = 0;
    {
      // It sleeps here and not in gRPC, where it would be woken for the other threads' messages.
      MutexLock lock(mu_);
      while (!stopping_ && added_.empty() && MonotonicNow() < due_) {
        changed_.WaitFor(mu_, due_ - MonotonicNow());
      }
      if (stopping_) return;
      sent = wanted_;
      // A heartbeat that is early has only the new names, so that opening many models is linear.
      models.swap(added_);
      if (streams == nullptr || MonotonicNow() >= due_) {
        models.clear();
        for (const auto& [name, attendance] : models_) models.push_back(name);
        due_ = absl::InfiniteFuture();
      }
    }
    const bool is_new = streams == nullptr;
    if (is_new)
      streams = std::make_unique<ClientStreams>(std::vector{channel_}, wire::kPresenceMethod);
    const absl::StatusOr<v1::PresenceResponse> response = Beat(*streams, models);
    if (!response.ok()) {
      streams.reset();
      if (is_new) channel_->LookAgain();
      if (is_new && !IsStopping()) ClientStreams::Pause(kPause);
      MutexLock lock(mu_);
      due_ = MonotonicNow();
      if (absl::IsUnauthenticated(response.status())) due_ += kPauseAfterRefusal;
      continue;
    }
    on_beat_(*response);
    MutexLock lock(mu_);
    const absl::Duration interval = absl::Seconds(response->interval_seconds());
    due_ = std::min(due_, MonotonicNow() + std::max(interval, kShortestInterval));
    for (const std::string& name : response->unknown()) {
      if (models_[name].expired()) models_.erase(name);
    }
    heard_ = sent;
    changed_.NotifyAll();
  }
}

absl::StatusOr<v1::PresenceResponse> Presence::Beat(ClientStreams& streams,
                                                    const std::vector<std::string>& models) {
  v1::PresenceRequest request;
  request.set_worker(worker_);
  request.mutable_models()->Assign(models.begin(), models.end());
  for (bool sent = false; !IsStopping();) {
    if (!sent && streams.is_writable()) {
      streams.Write(wire::MakeFrame(request));
      sent = true;
    }
    const ClientStreams::Event event = streams.Next(kPause);
    if (event.kind == ClientStreams::Event::Kind::kBroken) return event.status;
    if (event.kind != ClientStreams::Event::Kind::kMessage) continue;
    v1::PresenceResponse response;
    GP_RETURN_IF_ERROR(wire::ParseMessage(event.message, response));
    return response;
  }
  return absl::CancelledError("the client has been closed");
}

}  // namespace gradpool::client
