#include "server/sessions/session.h"

#include <chrono>
#include <utility>
#include <vector>

#include "wire/network/channel.h"

namespace gradpool::server {

void Sessions::TakeOverLane(uint64_t lane, Session& session) {
  std::shared_ptr<Session> previous;
  {
    MutexLock lock(mu_);
    if (lane == session.lane_) return;
    lanes_.erase(std::exchange(session.lane_, lane));
    if (lane == 0) return;
    Session*& holder = lanes_[lane];
    if (holder != nullptr) {
      previous = all_.at(holder).lock();
      holder->lane_ = 0;
    }
    holder = &session;
  }
  if (previous) previous->context_.TryCancel();
}

void Sessions::ShutDown() {
  std::vector<std::shared_ptr<Session>> open;
  {
    MutexLock lock(mu_);
    shutting_down_ = true;
    for (const auto& [key, session] : all_) open.push_back(session.lock());
  }
  for (const auto& session : open) {
    if (session) session->Run([session] { session->OnShutdown(); });
  }
}

void Sessions::WaitUntilNone() {
  MutexLock lock(mu_);
  while (!all_.empty()) none_.Wait(mu_);
}

Session::Session(Host& host, Sessions& sessions)
    : host_(host),
      sessions_(sessions),
      strand_(std::make_shared<Strand>(host.runtime.executor)),
      write_alarm_(host.runtime.clock) {
  MutexLock lock(sessions_.mu_);
  sessions_.all_[this];
}

Session::~Session() {
  MutexLock lock(sessions_.mu_);
  sessions_.lanes_.erase(lane_);
  sessions_.all_.erase(this);
  if (sessions_.all_.empty()) sessions_.none_.NotifyAll();
}

void Session::Listen(absl::FunctionRef<void(grpc::ServerContext*, Stream*, Completion*)> request,
                     std::function<void()> accepted) {
  // The client then sends its call again.
  strand_->OnOutOfMemory([weak = weak_from_this()] {
    if (const auto self = weak.lock()) self->context_.TryCancel();
  });
  write_alarm_.OnRing(IfAlive([this] { CheckOnWrite(); }));
  Completion* closed = OnStrand([this](bool) {
    closed_ = true;
    OnClosed();
  });
  context_.AsyncNotifyWhenDone(closed);
  request(
      &context_, &stream_,
      new Completion([self = shared_from_this(), closed, accepted = std::move(accepted)](bool ok) {
        if (!ok) return delete closed;  // gRPC never returns it for a call that did not begin.
        accepted();
        self->Run([self] { self->Accepted(); });
      }));
}

void Session::Accepted() {
  const absl::StatusOr<Access> access = sessions_.gate_.Admit(context_, needed_access());
  if (!access.ok()) return Finish(access.status());
  access_ = *access;
  bool shutting_down = false;
  {
    MutexLock lock(sessions_.mu_);
    sessions_.all_[this] = weak_from_this();
    shutting_down = sessions_.shutting_down_;
  }
  shutting_down ? Finish(ShuttingDown()) : Begin();
}

Completion* Session::OnStrand(Completion then) {
  return new Completion([self = shared_from_this(), then = std::move(then)](bool ok) mutable {
    self->Run([then = std::move(then), ok] { then(ok); });
  });
}

void Session::Run(std::function<void()> task, size_t bytes) {
  strand_->Run([self = shared_from_this(), task = std::move(task)] { task(); }, bytes);
}

std::function<void()> Session::IfAlive(std::function<void()> task) {
  return [weak = weak_from_this(), task = std::move(task)] {
    if (const auto self = weak.lock()) self->Run(task);
  };
}

void Session::Read(std::function<void(const grpc::ByteBuffer*)> done) {
  if (!is_open()) return;
  stream_.Read(&incoming_, OnStrand([this, done = std::move(done)](bool ok) {
    grpc::ByteBuffer message;
    message.Swap(&incoming_);
    if (is_open()) done(ok ? &message : nullptr);
  }));
}

void Session::Write(const grpc::ByteBuffer& message, std::function<void()> done) {
  if (!is_open()) return;
  writing_ = true;
  write_began_ = Now();
  write_alarm_.NoLaterThan(write_began_ + host_.options.stall_timeout);
  stream_.Write(message, OnStrand([this, done = std::move(done)](bool ok) {
                  writing_ = false;
                  if (!ok) return context_.TryCancel();
                  final_status_ ? SendFinalStatus() : done();
                }));
}

void Session::CheckOnWrite() {
  write_alarm_.Clear();
  if (!writing_) return;
  const absl::Time cut_off = write_began_ + host_.options.stall_timeout;
  Now() >= cut_off ? context_.TryCancel() : write_alarm_.NoLaterThan(cut_off);
}

void Session::Finish(const absl::Status& status) {
  if (!is_open()) return;
  final_status_ = status;
  if (!writing_) SendFinalStatus();
}

void Session::SendFinalStatus() {
  if (!closed_) stream_.Finish(wire::ToGrpc(*final_status_), OnStrand([](bool) {}));
}

absl::Duration Session::TimeLeft() const {
  if (context_.deadline() == std::chrono::system_clock::time_point::max()) {
    return absl::InfiniteDuration();
  }
  return absl::FromChrono(context_.deadline()) - absl::Now();
}

}  // namespace gradpool::server
