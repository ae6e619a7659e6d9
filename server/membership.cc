#include "server/membership.h"

#include <unistd.h>

#include <array>
#include <climits>
#include <future>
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
constexpr absl::Duration kCheckpointWhileLeavingEvery = absl::Seconds(1);

std::string Advertised(const ServerOptions& options, wire::Address bound) {
  if (!options.advertise.empty()) bound = *wire::Address::Parse(options.advertise, bound.port);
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
                filing_thread_->Post([this] { filer_->StopFiling(); });
                if (chores_ == nullptr) daemon_.checkpointer->OnPromoted(has_state);
              },
          .on_loss = [this](const Loss& loss) { daemon_.checkpointer->OnLoss(loss); },
          .on_partner_whole =
              [this](std::function<void()> done) {
                filing_thread_->Post([this, done = std::move(done)] {
                  filer_->CopyNewest();
                  done();
                  while (filer_->CopyHistory()) continue;
                });
              },
          .on_generation = [this](uint64_t generation) { chores_->OnGeneration(generation); },
          .on_note =
              [this](int shard, const v1::Note& note) {
                chores_ != nullptr ? chores_->OnNote(note)
                                   : daemon_.checkpointer->OnNote(shard, note);
              },
          .on_filing =
              [this](failover::letter::Filing filing, failover::OnFiled done) {
                filing_thread_->Post([this, filing = std::move(filing), done = std::move(done)] {
                  done(filer_->Do(filing));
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
  filer_ = std::make_unique<Filer>(daemon_, std::move(folder));
  daemon_.filer = filer_.get();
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

absl::Status Membership::Stop(const std::function<absl::Status()>& save_and_stop) {
  Leave();
  std::future<absl::Status> stopped = std::async(std::launch::async, save_and_stop);
  absl::Status status;
  absl::Time last_progress = MonotonicNow();
  while (stopped.wait_for(absl::ToChronoMilliseconds(kLookAtMemberEvery)) !=
         std::future_status::ready) {
    const auto standing = member_->standing();
    if (departure_.is_patient() || (!standing->is_stuck && standing->delay.empty()))
      last_progress = MonotonicNow();
    if (MonotonicNow() < last_progress + kLongestAgreement || is_over()) continue;
    status = absl::UnavailableError(
        "there is no last checkpoint, since neither etcd nor a standby could confirm it");
    End();
  }
  status.Update(stopped.get());
  // Empty seats tell the next daemon that all was saved.
  if (status.ok() || departure_.for_good) {
    member_->Vacate(/*stops_standby=*/departure_.for_good);
    over_.WaitFor(kLongestAgreement);
  }
  End();
  return status;
}

void Membership::Leave() {
  if (departure_.for_good && member_->is_primary()) return;
  member_->Leave([this] { alone_.Set(); });
  const absl::Time began = MonotonicNow();
  bool has_told = false;
  while (!over_.WaitFor(kLookAtMemberEvery) && !alone_.WaitFor(absl::ZeroDuration())) {
    if (MonotonicNow() < began + kLongestAgreement) continue;
    if (!departure_.is_patient()) break;
    // Whoever has sent the signal may kill both daemons soon.
    if (chores_ == nullptr) daemon_.checkpointer->Soon();
    over_.WaitFor(kCheckpointWhileLeavingEvery);
    if (std::exchange(has_told, true)) continue;
    Log(LogLevel::kWarning,
        "this daemon exits once its shard can do without it, which waits for etcd or for a standby "
        "to catch up");
  }
  // A follower's last checkpoint would stop a cluster that its standby can still carry on.
  if (!member_->is_primary() || (chores_ != nullptr && member_->standing()->has_ready_standby &&
                                 !alone_.WaitFor(absl::ZeroDuration())))
    End();
  // A shard that has just been taken over cannot be saved until all shards have agreed on it.
  while (!is_over() && daemon_.registry.is_paused() && MonotonicNow() < began + kLongestAgreement)
    absl::SleepFor(kLookAtMemberEvery);
}

void Membership::End() {
  member_->End(absl::OkStatus());
  over_.WaitFor(absl::InfiniteDuration());
}

void Membership::Close() {
  End();
  thread_.reset();
  filing_thread_.reset();
  if (filer_) filer_->StopFiling();
  courier_->Stop();
  etcd_.reset();
}

}  // namespace gradpool::server
