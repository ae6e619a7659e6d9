#include "client/connection.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "absl/strings/str_join.h"
#include "base/memory/buffer.h"
#include "base/status.h"
#include "base/text/text.h"
#include "base/threads/clock.h"
#include "client/attempt.h"
#include "client/lane_pipes.h"
#include "client/shared_memory.h"
#include "wire/frames/codecs.h"
#include "wire/messages/any_request.h"
#include "wire/network/channel.h"

namespace gradpool::client {
namespace {

constexpr size_t kMostIdleLanes = 64;
constexpr absl::Duration kLongestLastPush = absl::Seconds(30);

std::string GivenOr(const std::string& given, const char* variable) {
  const char* value = std::getenv(variable);
  return given.empty() && value != nullptr ? value : given;
}

absl::StatusOr<std::shared_ptr<wire::Credentials>> OpenCredentials(const ClientOptions& options) {
  wire::Credentials::Sources sources = {
      .token = GivenOr(options.token, "GRADPOOL_TOKEN"),
      .cert_file = GivenOr(options.cert_file, "GRADPOOL_CERT_FILE"),
      .key_file = GivenOr(options.key_file, "GRADPOOL_KEY_FILE"),
      .ca_file = GivenOr(options.ca_file, "GRADPOOL_CA_FILE")};
  if (sources.token.empty()) sources.token_file = GivenOr("", "GRADPOOL_TOKEN_FILE");
  if (sources.cert_file.empty() != sources.key_file.empty()) {
    return InvalidArgument("a client certificate needs both a cert file and a key file");
  }
  if (!sources.cert_file.empty() && sources.ca_file.empty()) {
    return InvalidArgument("a client certificate needs TLS, which a CA file turns on");
  }
  return wire::Credentials::Open(std::move(sources));
}

// Sets an option that was not given from its variable, if that is set.
template <typename T>
absl::Status ReadVariable(const char* variable, absl::StatusOr<T> parse(std::string_view),
                          std::optional<T>& option) {
  const std::string text = GivenOr("", variable);
  if (option || text.empty()) return absl::OkStatus();
  const absl::StatusOr<T> parsed = parse(text);
  if (parsed.ok()) option = *parsed;
  return WithContext(parsed.status(), variable);
}

Request Hello() {
  Request hello;
  hello.message.mutable_describe_server()->set_brief(true);
  return hello;
}

Presence::OnBeat Housekeeping(const std::vector<Peer>& peers,
                              std::shared_ptr<Directory> directory) {
  return [peers, directory = std::move(directory)](const v1::PresenceResponse& heartbeat) {
    if (directory) directory->Hear(heartbeat);
    TrimBufferPool();
    for (const Peer& peer : peers) {
      if (const auto pool = peer.memory ? peer.memory->pool() : nullptr) pool->Trim();
    }
  };
}

// Before the token is sent to any of them.
void WarnOfPlainText(const std::vector<wire::Address>& addresses,
                     const wire::Credentials& credentials, const ClientOptions& options) {
  const auto remote = std::ranges::find_if_not(addresses, &wire::Address::IsLoopback);
  if (remote == addresses.end() || credentials.uses_tls()) return;
  if (credentials.secrets()->token.empty()) return;
  options.on_warning(
      absl::StrFormat("the token goes to %s in plain text, which anyone on the way can read; use "
                      "TLS, with a CA file",
                      remote->ToString()));
}

std::string ListOf(const std::vector<wire::Address>& addresses) {
  return absl::StrJoin(addresses, ",",
                       [](std::string* out, const wire::Address& one) { *out += one.ToString(); });
}

absl::StatusOr<wire::Address> AwaitFirstAnswer(const std::vector<wire::Address>& given,
                                               Directory& directory, const CallOptions& call) {
  if (given.size() == 1) return given.front();
  const absl::Time deadline = MonotonicNow() + call.timeout.value();
  do {
    directory.Look(kCheckEvery);
    if (const std::optional<wire::Address> first = directory.first_to_answer()) return *first;
    if (call.interrupted && call.interrupted())
      return absl::CancelledError("the call was interrupted");
  } while (MonotonicNow() < deadline);
  return Failure(absl::StatusCode::kUnavailable,
                 "timed out after %s: cannot reach a server at any of %s",
                 FormatSeconds(*call.timeout), ListOf(given));
}

}  // namespace

absl::StatusOr<std::shared_ptr<Connection>> Connection::Open(
    const std::vector<wire::Address>& given, ClientOptions options, const CallOptions& call) {
  GP_RETURN_IF_ERROR(ReadVariable("GRADPOOL_TRANSPORT", ParseTransport, options.transport));
  GP_RETURN_IF_ERROR(ReadVariable("GRADPOOL_COMPRESSION", ParseCompression, options.compression));
  if (!options.compression) options.compression.emplace();
  GP_RETURN_IF_ERROR(wire::Validate(*options.compression));
  GP_ASSIGN_OR_RETURN(auto credentials, OpenCredentials(options));
  WarnOfPlainText(given, *credentials, options);
  auto directory = std::make_shared<Directory>(given, credentials);
  GP_ASSIGN_OR_RETURN(const wire::Address address, AwaitFirstAnswer(given, *directory, call));
  // In a forked child the streams are the parent's, and closing them would end its leases.
  std::shared_ptr<Connection> connection(
      new Connection(given, address, std::move(options), std::move(credentials)),
      [](Connection* closed) {
        if (wire::CheckNotForked().ok()) delete closed;
      });
  GP_RETURN_IF_ERROR(connection->FindShards(std::move(directory), call));
  if (connection->options().transport == Transport::kSharedMemory)
    GP_RETURN_IF_ERROR(connection->CheckSharesMemory());
  // A second call opens the pipes that the first was offered, so `transport` is true from the
  // start.
  if (connection->options().transport == Transport::kNetwork)
    connection->Call(Hello(), call).IgnoreError();
  return connection;
}

Connection::Connection(const std::vector<wire::Address>& given, const wire::Address& address,
                       ClientOptions options, std::shared_ptr<wire::Credentials> credentials)
    : address_text_(ListOf(given)),
      options_(std::move(options)),
      credentials_(std::move(credentials)),
      addresses_{address},
      peers_{NewPeer(wire::Dial(address, credentials_), "the server at " + address.ToString())} {}

std::string Connection::AddressOf(int shard) const {
  return (directory_ ? directory_->AddressOf(shard) : addresses_[shard]).ToString();
}

Peer Connection::NewPeer(std::shared_ptr<wire::Channel> channel, std::string name,
                         Shard shard) const {
  Peer peer = {std::move(channel), std::move(name), shard};
  if (options_.transport == Transport::kGrpc) return peer;
  const bool is_network = options_.transport == Transport::kNetwork;
  peer.pipes = std::make_shared<PipeHistory>(credentials_->uses_tls(), /*is_eager=*/is_network);
  if (!is_network) peer.memory = std::make_shared<SharedMemory>();
  return peer;
}

std::vector<Peer> Connection::peers() {
  MutexLock lock(mu_);
  return peers_;
}

Transport Connection::transport() {
  if (!wire::CheckNotForked().ok()) return Transport::kGrpc;
  const auto shares = [](const Peer& peer) { return peer.memory && peer.memory->pool(); };
  if (std::ranges::any_of(peers(), shares)) return Transport::kSharedMemory;
  const auto has_pipes = [](const Peer& peer) { return peer.pipes && peer.pipes->works(); };
  return std::ranges::any_of(peers(), has_pipes) ? Transport::kNetwork : Transport::kGrpc;
}

absl::Status Connection::CheckSharesMemory() {
  for (const Peer& peer : peers()) {
    if (peer.memory->pool()) continue;
    return FailedPrecondition(
        "the transport is shm, but there is no shared memory with %s: %s. With auto, the network "
        "would take over",
        peer.name, peer.memory->trouble().message());
  }
  return absl::OkStatus();
}

absl::Status Connection::FindShards(std::shared_ptr<Directory> directory,
                                    const CallOptions& options) {
  const absl::Time deadline = MonotonicNow() + options.timeout.value_or(options_.timeout);
  const Request hello = Hello();
  GP_ASSIGN_OR_RETURN(const Answer answer, Call(hello, options));
  const v1::DescribeServerResponse& given = answer.message.describe_server();
  if (given.shards_size() < 2 && given.seats().empty()) return absl::OkStatus();
  const int count = std::max(given.shards_size(), given.seats_size());

  std::vector<wire::Address> addresses;
  std::vector<Peer> peers;
  for (const std::string& listed : given.shards()) {
    // The address that was given is known to work from here.
    const bool was_given = peers.size() == given.shard();
    GP_ASSIGN_OR_RETURN(addresses.emplace_back(),
                        wire::Address::Parse(was_given ? AddressOf(0) : listed));
    peers.push_back(
        NewPeer(wire::Dial(addresses.back(), credentials_),
                absl::StrFormat("shard %d at %s", peers.size(), addresses.back().ToString()),
                {static_cast<int>(peers.size()), count}));
  }
  if (!given.seats().empty()) {
    directory_ = std::move(directory);
    directory_->Hear(addresses_.front(), given);
    for (int shard = 0; shard < count; ++shard) {
      addresses.push_back(directory_->AddressOf(shard));
      peers.push_back(NewPeer(directory_->ChannelTo(shard),
                              absl::StrFormat("the primary of shard %d", shard), {shard, count}));
    }
  }
  if (addresses_.front().IsLoopback()) WarnOfPlainText(addresses, *credentials_, options_);
  addresses_.swap(addresses);
  {
    MutexLock lock(mu_);
    peers_.swap(peers);
    idle_lanes_.clear();
  }
  // They bring the address of each new standby.
  if (directory_) StartHeartbeats();
  const bool needs_all =
      options_.require_all_shards || options_.transport == Transport::kSharedMemory;
  for (int shard = 0; needs_all && shard < count; ++shard) {
    GP_RETURN_IF_ERROR(
        Call(hello, {deadline - MonotonicNow(), options.interrupted}, shard).status());
  }
  return absl::OkStatus();
}

absl::Status Connection::CheckOpen() const {
  return closed_ ? absl::CancelledError("the client has been closed") : absl::OkStatus();
}

absl::StatusOr<Answer> Connection::Call(Request request, const CallOptions& options, int shard) {
  std::vector<Request> requests;
  requests.push_back(std::move(request));
  GP_ASSIGN_OR_RETURN(std::vector<Answer> answers, Send(shard, std::move(requests), options));
  return std::move(answers.front());
}

absl::StatusOr<std::vector<Answer>> Connection::CallAll(std::vector<Request> requests,
                                                        const CallOptions& options) {
  requests.front().is_whole = requests.size() == 1;
  const int to = requests.front().is_whole ? 0 : kAllShards;
  return Send(to, std::move(requests), options);
}

absl::StatusOr<std::vector<Answer>> Connection::Send(int to, std::vector<Request> requests,
                                                     const CallOptions& options) {
  GP_RETURN_IF_ERROR(wire::CheckNotForked());
  const std::string resume_key = std::move(requests.front().resume_key);
  std::unique_ptr<Lane> lane;
  bool resume = false;
  {
    MutexLock lock(mu_);
    GP_RETURN_IF_ERROR(CheckOpen());
    if (auto in_doubt = lanes_in_doubt_.extract(resume_key)) {
      lane = std::move(in_doubt.mapped());
      resume = true;
    } else if (auto& idle = idle_lanes_[to]; !idle.empty()) {
      lane = std::move(idle.back());
      idle.pop_back();
    } else {
      lane = std::make_unique<Lane>(to == kAllShards ? peers_ : std::vector{peers_[to]});
    }
  }
  const Watcher watcher = {
      .timeout = std::max(options.timeout.value_or(options_.timeout), absl::ZeroDuration()),
      .check =
          [&] {
            const bool interrupted = options.interrupted && options.interrupted();
            return interrupted ? absl::CancelledError("the call was interrupted") : CheckOpen();
          },
      .warn = [this](const std::string& text) { options_.on_warning(text); },
      .pause =
          [this](absl::Duration pause) {
            if (const auto beating = presence()) beating->Hurry();
            directory_ ? directory_->Look(pause) : wire::ClientStreams::Pause(pause);
          },
      .chunk_size = chunk_size_};
  absl::StatusOr<std::vector<Answer>> answers = lane->Call(std::move(requests), watcher, resume);

  MutexLock lock(mu_);
  if (closed_) return answers;
  if (lane->is_in_doubt() && !resume_key.empty()) {
    lanes_in_doubt_.emplace(resume_key, std::move(lane));
  } else if (idle_lanes_[to].size() < kMostIdleLanes) {
    idle_lanes_[to].push_back(std::move(lane));
  }
  return answers;
}

std::shared_ptr<Presence> Connection::presence() {
  MutexLock lock(mu_);
  return presence_;
}

void Connection::StartHeartbeats() {
  MutexLock lock(mu_);
  if (presence_ || closed_) return;
  presence_ = std::make_shared<Presence>(
      directory_ ? directory_->ChannelTo(0) : wire::Dial(addresses_.front(), credentials_),
      options_.worker, Housekeeping(peers_, directory_));
}

std::shared_ptr<const void> Connection::Attend(const std::string& model) {
  StartHeartbeats();
  const auto beating = presence();
  return beating ? beating->Add(model) : nullptr;
}

void Connection::Register(const std::shared_ptr<Handle>& model) {
  MutexLock lock(mu_);
  std::erase_if(models_, std::mem_fn(&std::weak_ptr<Handle>::expired));
  models_.push_back(model);
}

void Connection::Close() {
  if (!wire::CheckNotForked().ok()) return;
  std::vector<std::weak_ptr<Handle>> models;
  {
    MutexLock lock(mu_);
    models.swap(models_);
  }
  for (const std::weak_ptr<Handle>& weak : models) {
    if (const std::shared_ptr<Handle> model = weak.lock()) model->PushLast();
  }
  // These are destroyed after the lock is released.
  std::vector<Peer> peers;
  decltype(idle_lanes_) lanes;
  decltype(lanes_in_doubt_) lanes_in_doubt;
  std::shared_ptr<Presence> presence;
  MutexLock lock(mu_);
  closed_ = true;
  peers.swap(peers_);
  lanes.swap(idle_lanes_);
  lanes_in_doubt.swap(lanes_in_doubt_);
  presence.swap(presence_);
}

void Handle::PushLast() {
  if (sum.empty() || !wire::CheckNotForked().ok()) return;
  const ClientOptions& options = connection->options();
  const absl::Status pushed = sum.PushLast(*this, {std::min(options.timeout, kLongestLastPush)});
  if (!pushed.ok())
    options.on_warning("the last gradients were not pushed: " + std::string(pushed.message()));
}

absl::StatusOr<Answer> Handle::Call(Request request, const CallOptions& options) const {
  std::vector<Request> requests;
  requests.push_back(std::move(request));
  GP_ASSIGN_OR_RETURN(std::vector<Answer> answers, CallAll(std::move(requests), options));
  return std::move(answers.front());
}

absl::StatusOr<std::vector<Answer>> Handle::CallAll(std::vector<Request> requests,
                                                    const CallOptions& options) const {
  wire::CallOf(requests.front().message)->set_origin(origin);
  auto answers = connection->CallAll(std::move(requests), options);
  const int64_t steps = reached_step;
  if (!absl::IsNotFound(answers.status()) || steps == 0) return answers;
  return Failure(
      absl::StatusCode::kNotFound,
      "%s. The %d %s that this worker knew of %s lost, unless `gradpool restore` lists a "
      "checkpoint that has the model, or the daemon had another --data-dir before",
      answers.status().message(), steps, steps == 1 ? "step" : "steps", steps == 1 ? "is" : "are");
}

}  // namespace gradpool::client
