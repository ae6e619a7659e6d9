#include "server/membership.h"

#include <unistd.h>

#include <array>
#include <climits>
#include <utility>

#include "base/random.h"
#include "base/text/log.h"
#include "server/network/auth.h"
#include "server/saving/checkpointer.h"
#include "server/saving/chore_queue.h"

namespace gradpool::server {
namespace {

constexpr absl::Duration kLookAtMemberEvery = absl::Milliseconds(5);
// For what needs only etcd and the other daemon to answer.
constexpr absl::Duration kLongestAgreement = absl::Seconds(3);

std::string Advertised(const ServerOptions& options, wire::Address bound) {
  if (!options.advertise.empty())
    return wire::Address::Parse(options.advertise, bound.port)->ToString();
  std::array<char, HOST_NAME_MAX + 1> host = {};
  if ((bound.host == "0.0.0.0" || bound.host == "::") &&
      gethostname(host.data(), HOST_NAME_MAX) == 0)
    bound.host = host.data();
  return bound.ToString();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Membership>> Membership::Open(Daemon& daemon, const Gate& gate,
                                                             const wire::Address& bound,
                                                             Departure& departure) {
  std::unique_ptr<Membership> self(new Membership(daemon, departure));
  GP_ASSIGN_OR_RETURN(self->etcd_, Etcd::Open(daemon.options));
  const failover::Contact contact = {RandomId(), Advertised(daemon.options, bound)};
  self->courier_ = std::make_unique<GrpcCourier>(
      contact, gate.credentials(),
      GrpcCourier::Listeners{[&daemon](const failover::Contact& from, failover::Letter letter) {
                               daemon.member->Receive(from, std::move(letter));
                             },
                             [&daemon] { daemon.member->Reconsider(); }});
  self->member_ = std::make_shared<failover::Member>(daemon, contact, *self->thread_,
                                                     *self->courier_, *self->etcd_, self->Hooks());
  daemon.peers = daemon.member = self->member_.get();
  daemon.courier = self->courier_.get();
  self->member_->Start();
  return self;
}

failover::Member::Hooks Membership::Hooks() {
  return {.on_promoted =
              [this](bool has_state) {
                filing_thread_->Post([this] { mirror_->Close(); });
                if (chores_ == nullptr) daemon_.checkpointer->OnPromoted(has_state);
              },
          .on_loss =
              [this](uint64_t generation, const std::vector<int>& shards) {
                daemon_.checkpointer->OnLoss(generation, shards);
              },
          .on_new_standby = [this] { daemon_.checkpointer->Soon(); },
          .on_generation = [this](uint64_t generation) { chores_->OnGeneration(generation); },
          .on_note =
              [this](int shard, const v1::Note& note) {
                chores_ != nullptr ? chores_->OnNote(note)
                                   : daemon_.checkpointer->OnNote(shard, note);
              },
          .on_filing =
              [this](failover::letter::Filing filing, failover::OnFiled done) {
                filing_thread_->Post([this, filing = std::move(filing), done = std::move(done)] {
                  done(mirror_->Do(filing));
                });
              },
          .on_stop = [this] { daemon_.request_stop([](const absl::Status&) {}); },
          .on_over =
              [this](const absl::Status& failure) {
                failure_ = failure;
                departure_.is_superseded = true;
                over_.Set();
              }};
}

void Membership::Tie(std::shared_ptr<checkpoint::Folder> folder, ChoreQueue* chores) {
  mirror_ = std::make_unique<Mirror>(daemon_, std::move(folder));
  chores_ = chores;
}

absl::Status Membership::Start() {
  etcd_->Start(member_->self(), [this](failover::View view) { member_->Hear(std::move(view)); });
  const absl::Time deadline = MonotonicNow() + kLongestAgreement;
  while (!member_->standing()->is_placed && MonotonicNow() < deadline) {
    absl::Status status = etcd_->status();
    if (absl::IsUnauthenticated(status) || absl::IsPermissionDenied(status)) return status;
    absl::SleepFor(kLookAtMemberEvery);
  }
  return absl::OkStatus();
}

void Membership::Leave() {
  if (departure_.for_good && member_->is_primary()) return;
  member_->Leave([this] { alone_.Set(); });
  const absl::Time began = MonotonicNow();
  bool has_told = false;
  while (!over_.WaitFor(kLookAtMemberEvery) && !alone_.WaitFor(absl::ZeroDuration())) {
    if (MonotonicNow() < began + kLongestAgreement) continue;
    if (!departure_.is_patient()) break;
    if (std::exchange(has_told, true)) continue;
    Log(LogLevel::kWarning,
        "this daemon exits once its shard can do without it, which waits for etcd or for a standby "
        "to catch up");
  }
  if (!member_->is_primary()) End();
  // A shard that has just been taken over cannot be saved until all shards have agreed on it.
  while (!is_over() && daemon_.registry.is_paused() && MonotonicNow() < began + kLongestAgreement)
    absl::SleepFor(kLookAtMemberEvery);
}

void Membership::Vacate() {
  member_->Vacate(/*stops_standby=*/departure_.for_good);
  over_.WaitFor(kLongestAgreement);
  End();
}

void Membership::End() {
  member_->End(absl::OkStatus());
  over_.WaitFor(absl::InfiniteDuration());
}

void Membership::Close() {
  End();
  thread_.reset();
  filing_thread_.reset();
  mirror_.reset();
  courier_->Stop();
  etcd_.reset();
}

}  // namespace gradpool::server
