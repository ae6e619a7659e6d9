#include "client/directory.h"

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/generic/generic_stub.h>

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/threads/clock.h"
#include "wire/frames/frame.h"
#include "wire/network/client_streams.h"

namespace gradpool::client {
namespace {

// Long enough for a far link's handshakes.
constexpr absl::Duration kLongestQuestion = absl::Seconds(3);
// Rounds of questions come ever more seldom, the longer the heartbeats have brought no seats.
constexpr absl::Duration kShortestRound = absl::Milliseconds(10);
constexpr absl::Duration kLongestRound = absl::Milliseconds(250);
constexpr int kRoundsInSilence = 40;
constexpr absl::Duration kHeartbeatVouchesFor = absl::Seconds(1);
// After this a lower term is believed, since terms begin anew with a new etcd.
constexpr absl::Duration kTermIsBelievedFor = absl::Seconds(10);
constexpr absl::Duration kRedialAliasAfter = absl::Seconds(1);
constexpr size_t kStandbysRemembered = 4;

bool IsAmong(const std::vector<wire::Address>& all, const wire::Address& address) {
  return std::ranges::count(all, address.ToString(), &wire::Address::ToString) > 0;
}

}  // namespace

class Directory::ShardChannel final : public wire::Channel {
 public:
  ShardChannel(std::shared_ptr<Directory> directory, int shard)
      : directory_(std::move(directory)), shard_(shard) {}

  std::shared_ptr<grpc::Channel> Prepare(grpc::ClientContext& stream) override {
    // Also when a new primary has its forerunner's name, since that may now lead elsewhere.
    const uint64_t moves_now = moves();
    const wire::Address address = directory_->AddressOf(shard_);
    MutexLock lock(mu_);
    if (const std::pair target(address.ToString(), moves_now);
        std::exchange(dialled_, target) != target)
      channel_ = wire::Dial(address, directory_->credentials_);
    return channel_->Prepare(stream);
  }

  absl::Status Explain(absl::Status failure) override {
    {
      MutexLock lock(directory_->mu_);
      directory_->is_in_doubt_ = true;
    }
    MutexLock lock(mu_);
    return channel_->Explain(std::move(failure));
  }

  void LookAgain() override {
    {
      MutexLock lock(mu_);
      if (channel_) channel_->LookAgain();
    }
    {
      MutexLock lock(directory_->mu_);
      const bool is_recent = MonotonicNow() < directory_->last_heartbeat_ + kHeartbeatVouchesFor;
      if (is_recent && !directory_->is_in_doubt_) return;
    }
    directory_->Look(absl::ZeroDuration());
  }

  uint64_t moves() const override {
    MutexLock lock(directory_->mu_);
    return directory_->shards_[shard_].moves;
  }

 private:
  const std::shared_ptr<Directory> directory_;
  const int shard_;
  Mutex mu_;
  std::pair<std::string, uint64_t> dialled_ ABSL_GUARDED_BY(mu_);  // The address, and the moves.
  std::shared_ptr<wire::Channel> channel_ ABSL_GUARDED_BY(mu_);
};

struct Directory::Question {
  wire::Address address;
  std::shared_ptr<wire::Channel> channel;
  grpc::ClientContext context;
  std::unique_ptr<grpc::GenericClientAsyncResponseReader> call;
  grpc::ByteBuffer answer;
  grpc::Status status;
};

Directory::Directory(std::vector<wire::Address> given,
                     std::shared_ptr<wire::Credentials> credentials)
    : given_(std::move(given)), credentials_(std::move(credentials)) {}

Directory::~Directory() {
  for (const auto& [address, question] : questions_) question->context.TryCancel();
  queue_.Shutdown();
  void* tag = nullptr;
  for (bool ok = false; queue_.Next(&tag, &ok);) continue;
}

std::shared_ptr<wire::Channel> Directory::ChannelTo(int shard) {
  return std::make_shared<ShardChannel>(shared_from_this(), shard);
}

wire::Address Directory::Reach(const std::string& advertised) const {
  for (const auto& [given, there] : advertised_at_given_) {
    if (there == advertised) return *wire::Address::Parse(given);
  }
  // For a shard that has no daemon yet, any other says to try again.
  return wire::Address::Parse(advertised).value_or(first_to_answer_.value_or(given_.front()));
}

wire::Address Directory::AddressOf(int shard) const {
  MutexLock lock(mu_);
  return Reach(shards_.contains(shard) ? shards_.at(shard).seats.primary() : "");
}

std::optional<wire::Address> Directory::first_to_answer() const {
  MutexLock lock(mu_);
  return first_to_answer_;
}

uint64_t Directory::news() const {
  MutexLock lock(mu_);
  return news_;
}

void Directory::Hear(const wire::Address& address, const v1::DescribeServerResponse& answer) {
  MutexLock lock(mu_);
  if (!answer.advertised().empty()) Relate(address, answer.advertised());
  if (!first_to_answer_ && IsAmong(given_, address)) {
    ++news_;
    first_to_answer_ = address;
  }
  Hear(answer.seats());
}

void Directory::Relate(const wire::Address& address, const std::string& advertised) {
  if (!IsAmong(given_, address)) return;
  std::map<int, std::string> before;
  for (const auto& [shard, known] : shards_)
    before[shard] = Reach(known.seats.primary()).ToString();
  if (advertised.empty()) {
    advertised_at_given_.erase(address.ToString());
  } else {
    advertised_at_given_[address.ToString()] = advertised;
  }
  for (auto& [shard, known] : shards_) {
    if (Reach(known.seats.primary()).ToString() == before[shard]) continue;
    ++known.moves;
    ++news_;
  }
}

void Directory::Hear(const v1::PresenceResponse& heartbeat) {
  MutexLock lock(mu_);
  is_in_doubt_ = heartbeat.seats().empty();
  if (!is_in_doubt_) last_heartbeat_ = MonotonicNow();
  Hear(heartbeat.seats());
}

void Directory::Hear(const google::protobuf::RepeatedPtrField<v1::ShardSeats>& all) {
  for (int shard = 0; shard < all.size(); ++shard) {
    const v1::ShardSeats& told = all[shard];
    Known& known = shards_[shard];
    const bool is_outdated =
        told.term() < known.seats.term() && MonotonicNow() < known.attested + kTermIsBelievedFor;
    if (is_outdated || told.primary().empty()) continue;
    if (told.term() != known.seats.term() || told.primary() != known.seats.primary()) {
      known.standbys.clear();
      ++known.moves;
      ++news_;
    }
    if (!told.standby().empty()) {
      std::erase(known.standbys, told.standby());
      known.standbys.push_back(told.standby());
      if (known.standbys.size() > kStandbysRemembered) known.standbys.erase(known.standbys.begin());
    }
    known.seats = told;
    known.attested = MonotonicNow();
  }
}

void Directory::Look(absl::Duration timeout) {
  if (is_looking_.exchange(true)) return wire::ClientStreams::Pause(timeout);
  const absl::Time deadline = MonotonicNow() + timeout;
  for (const uint64_t before = news(); news() == before;) {
    if (MonotonicNow() >= next_round_) Ask();
    void* tag = nullptr;
    bool ok = false;
    const absl::Duration wait = std::min(deadline, next_round_) - MonotonicNow();
    if (queue_.AsyncNext(&tag, &ok, wire::DeadlineIn(wait)) == grpc::CompletionQueue::GOT_EVENT) {
      Collect(*static_cast<Question*>(tag));
    } else if (MonotonicNow() >= deadline) {
      break;
    }
  }
  is_looking_ = false;
}

void Directory::Ask() {
  std::map<std::string, wire::Address> addresses;
  {
    MutexLock lock(mu_);
    next_round_ = MonotonicNow() + std::clamp((MonotonicNow() - last_heartbeat_) / kRoundsInSilence,
                                              kShortestRound, kLongestRound);
    for (const wire::Address& given : given_) addresses[given.ToString()] = given;
    for (const auto& [shard, known] : shards_) {
      std::vector<std::string> named = known.standbys;
      named.push_back(known.seats.primary());
      for (const std::string& one : named) addresses[Reach(one).ToString()] = Reach(one);
    }
  }
  std::erase_if(channels_, [&](const auto& entry) { return !addresses.contains(entry.first); });
  v1::DescribeServerRequest request;
  request.set_brief(true);
  for (const auto& [text, address] : addresses) {
    if (questions_.contains(text)) continue;
    if (!channels_.contains(text))
      channels_[text] = {wire::Dial(address, credentials_), MonotonicNow()};
    Question& question = *(questions_[text] = std::make_unique<Question>());
    question.address = address;
    question.channel = channels_[text].channel;
    question.context.set_deadline(wire::DeadlineIn(kLongestQuestion));
    question.call = grpc::GenericStub(question.channel->Prepare(question.context))
                        .PrepareUnaryCall(&question.context,
                                          absl::StrCat("/", wire::kService, "/DescribeServer"),
                                          wire::MakeFrame(request), &queue_);
    question.call->StartCall();
    question.call->Finish(&question.answer, &question.status, &question);
  }
}

void Directory::Collect(Question& question) {
  v1::DescribeServerResponse answer;
  const absl::Status status = question.status.ok()
                                  ? wire::ParseMessage(question.answer, answer)
                                  : question.channel->Explain(wire::FromGrpc(question.status));
  const std::string text = question.address.ToString();
  // An old channel stays with, or reconnects to, where its name once led. That may now be another
  // daemon, as when containers come back at each other's addresses. So only a new channel tells
  // that an address is another name for a daemon, and an old one that suggests so is replaced.
  if (const auto dialled = channels_.find(text); dialled != channels_.end()) {
    const bool is_new = std::exchange(dialled->second.is_new, false);
    if (!is_new && status.ok() && answer.advertised() != text) {
      answer.clear_advertised();
      if (MonotonicNow() >= dialled->second.when + kRedialAliasAfter) channels_.erase(dialled);
    }
  }
  if (status.ok() || absl::IsUnauthenticated(status)) Hear(question.address, answer);
  if (absl::IsUnavailable(status)) {
    MutexLock lock(mu_);
    Relate(question.address, "");
  }
  questions_.erase(text);
}

}  // namespace gradpool::client
