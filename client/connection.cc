#include "client/connection.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "wire/channel.h"

namespace gradpool::client {
namespace {

constexpr size_t kMostIdleLanes = 64;

}  // namespace

std::shared_ptr<Connection> Connection::Create(const wire::Address& address,
                                               ClientOptions options) {
  // In a forked child the streams are the parent's, and closing them would end its leases.
  return {new Connection(address, std::move(options)), [](Connection* connection) {
            if (wire::CheckNotForked().ok()) delete connection;
          }};
}

Connection::Connection(const wire::Address& address, ClientOptions options)
    : address_(address),
      address_text_(address.ToString()),
      options_(std::move(options)),
      channel_(wire::Dial(address)) {}

absl::Status Connection::CheckOpen() const {
  return closed_ ? absl::CancelledError("the client has been closed") : absl::OkStatus();
}

absl::StatusOr<Answer> Connection::Call(Request request, const CallOptions& options) {
  GP_RETURN_IF_ERROR(wire::CheckNotForked());
  const std::string resume_key = std::move(request.resume_key);
  std::unique_ptr<Lane> lane;
  bool resume = false;
  {
    MutexLock lock(mu_);
    GP_RETURN_IF_ERROR(CheckOpen());
    if (auto in_doubt = lanes_in_doubt_.extract(resume_key)) {
      lane = std::move(in_doubt.mapped());
      resume = true;
    } else if (idle_lanes_.empty()) {
      lane = std::make_unique<Lane>(channel_);
    } else {
      lane = std::move(idle_lanes_.back());
      idle_lanes_.pop_back();
    }
  }
  const Watcher watcher = {
      .address = address_text_,
      .timeout = std::max(options.timeout.value_or(options_.timeout), absl::ZeroDuration()),
      .check =
          [&] {
            const bool interrupted = options.interrupted && options.interrupted();
            return interrupted ? absl::CancelledError("the call was interrupted") : CheckOpen();
          },
      .warn = [this](const std::string& text) { options_.on_warning(text); },
      .connection_broke =
          [this] {
            if (const auto beating = presence()) beating->Hurry();
          }};
  absl::StatusOr<Answer> answer = lane->Call(std::move(request), watcher, resume);

  MutexLock lock(mu_);
  if (closed_) return answer;
  if (lane->is_in_doubt() && !resume_key.empty()) {
    lanes_in_doubt_.emplace(resume_key, std::move(lane));
  } else if (idle_lanes_.size() < kMostIdleLanes) {
    idle_lanes_.push_back(std::move(lane));
  }
  return answer;
}

std::shared_ptr<Presence> Connection::presence() {
  MutexLock lock(mu_);
  return presence_;
}

void Connection::Attend(const std::string& model) {
  {
    MutexLock lock(mu_);
    if (!presence_ && !closed_) presence_ = std::make_shared<Presence>(address_, options_.worker);
  }
  if (const auto beating = presence()) beating->Add(model);
}

void Connection::Close() {
  if (!wire::CheckNotForked().ok()) return;
  // These are destroyed after the lock is released.
  std::shared_ptr<grpc::Channel> channel;
  std::vector<std::unique_ptr<Lane>> lanes;
  decltype(lanes_in_doubt_) lanes_in_doubt;
  std::shared_ptr<Presence> presence;
  MutexLock lock(mu_);
  closed_ = true;
  channel.swap(channel_);
  lanes.swap(idle_lanes_);
  lanes_in_doubt.swap(lanes_in_doubt_);
  presence.swap(presence_);
}

}  // namespace gradpool::client
