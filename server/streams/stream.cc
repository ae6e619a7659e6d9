#include "server/streams/stream.h"

#include <chrono>
#include <utility>
#include <vector>

#include "wire/network/channel.h"

namespace gradpool::server {

void OpenStreams::TakeOverLane(uint64_t lane, Stream& stream) {
  std::shared_ptr<Stream> previous;
  {
    MutexLock lock(mu_);
    if (lane == stream.lane_) return;
    lanes_.erase(std::exchange(stream.lane_, lane));
    if (lane == 0) return;
    Stream*& holder = lanes_[lane];
    if (holder != nullptr) {
      previous = all_.at(holder).lock();
      holder->lane_ = 0;
    }
    holder = &stream;
  }
  if (previous) previous->context_.TryCancel();
}

void OpenStreams::ShutDown() {
  std::vector<std::shared_ptr<Stream>> open;
  {
    MutexLock lock(mu_);
    shutting_down_ = true;
    for (const auto& [key, stream] : all_) open.push_back(stream.lock());
  }
  for (const auto& stream : open) {
    if (stream) stream->Run([stream] { stream->OnShutdown(); });
  }
}

void OpenStreams::WaitUntilNone() {
  MutexLock lock(mu_);
  while (!all_.empty()) none_.Wait(mu_);
}

Stream::Stream(Daemon& daemon, OpenStreams& streams)
    : daemon_(daemon),
      streams_(streams),
      strand_(std::make_shared<Strand>(daemon.runtime.executor)),
      write_alarm_(daemon.runtime.clock) {
  MutexLock lock(streams_.mu_);
  streams_.all_[this];
}

Stream::~Stream() {
  MutexLock lock(streams_.mu_);
  streams_.lanes_.erase(lane_);
  streams_.all_.erase(this);
  if (streams_.all_.empty()) streams_.none_.NotifyAll();
}

void Stream::Listen(absl::FunctionRef<void(grpc::ServerContext*, Rpc*, Completion*)> request,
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
      &context_, &rpc_,
      new Completion([self = shared_from_this(), closed, accepted = std::move(accepted)](bool ok) {
        if (!ok) return delete closed;  // gRPC never returns it for a call that did not begin.
        accepted();
        self->Run([self] { self->Accepted(); });
      }));
}

void Stream::Accepted() {
  const absl::StatusOr<Access> access = streams_.gate_.Admit(context_, needed_access());
  if (!access.ok()) return Finish(access.status());
  access_ = *access;
  bool shutting_down = false;
  {
    MutexLock lock(streams_.mu_);
    streams_.all_[this] = weak_from_this();
    shutting_down = streams_.shutting_down_;
  }
  shutting_down ? Finish(ShuttingDown()) : Begin();
}

Completion* Stream::OnStrand(Completion then) {
  return new Completion([self = shared_from_this(), then = std::move(then)](bool ok) mutable {
    self->Run([then = std::move(then), ok] { then(ok); });
  });
}

void Stream::Run(std::function<void()> task, size_t bytes) {
  strand_->Run([self = shared_from_this(), task = std::move(task)] { task(); }, bytes);
}

std::function<void()> Stream::IfAlive(std::function<void()> task) {
  return [weak = weak_from_this(), task = std::move(task)] {
    if (const auto self = weak.lock()) self->Run(task);
  };
}

void Stream::Read(std::function<void(const grpc::ByteBuffer*)> done) {
  if (!is_open()) return;
  rpc_.Read(&incoming_, OnStrand([this, done = std::move(done)](bool ok) {
    grpc::ByteBuffer message;
    message.Swap(&incoming_);
    if (is_open()) done(ok ? &message : nullptr);
  }));
}

void Stream::Write(const grpc::ByteBuffer& message, std::function<void()> done) {
  if (!is_open()) return;
  writing_ = true;
  write_began_ = Now();
  write_alarm_.NoLaterThan(write_began_ + daemon_.options.stall_timeout);
  rpc_.Write(message, OnStrand([this, done = std::move(done)](bool ok) {
               writing_ = false;
               if (!ok) return context_.TryCancel();
               final_status_ ? SendFinalStatus() : done();
             }));
}

void Stream::CheckOnWrite() {
  write_alarm_.Clear();
  if (!writing_) return;
  const absl::Time cut_off = write_began_ + daemon_.options.stall_timeout;
  Now() >= cut_off ? context_.TryCancel() : write_alarm_.NoLaterThan(cut_off);
}

void Stream::Finish(const absl::Status& status) {
  if (!is_open()) return;
  final_status_ = status;
  if (!writing_) SendFinalStatus();
}

void Stream::SendFinalStatus() {
  if (!closed_) rpc_.Finish(wire::ToGrpc(*final_status_), OnStrand([](bool) {}));
}

absl::Duration Stream::TimeLeft() const {
  if (context_.deadline() == std::chrono::system_clock::time_point::max()) {
    return absl::InfiniteDuration();
  }
  return absl::FromChrono(context_.deadline()) - absl::Now();
}

}  // namespace gradpool::server
