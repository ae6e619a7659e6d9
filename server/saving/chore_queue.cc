#include "server/saving/chore_queue.h"

#include <utility>

#include "base/retry.h"
#include "base/text/log.h"
#include "server/cluster/follower.h"
#include "server/cluster/peers.h"

namespace gradpool::server {
namespace {

// Unless it is patient, a shard that is to exit stops waiting for shard 0 once that has been silent
// for this long.
constexpr absl::Duration kSilenceThatEndsLeaving = absl::Seconds(4);

v1::Note LeavingNote() {
  v1::Note note;
  note.set_leaving(true);
  return note;
}

}  // namespace

ChoreQueue::ChoreQueue(Daemon& daemon, Disk disk) : daemon_(daemon), disk_(std::move(disk)) {
  daemon.follower = std::make_shared<cluster::Follower>(
      daemon.shard, daemon.registry,
      [peers = daemon.peers](const v1::Note& note) { peers->Send(0, note); },
      [this](const std::string& name) { return freezer_->Expect(name); });
}

void ChoreQueue::Start() {
  thread_ = std::thread([this] {
    while (std::optional<Queued> queued = Next()) {
      const absl::StatusOr<std::string> receipt = Do(*queued);
      if (!receipt.ok() && !absl::IsCancelled(receipt.status()))
        Log(LogLevel::kError, std::string(receipt.status().message()));
      if (queued->chore.id() != 0 && CheckWanted(queued->generation).ok())
        Report(queued->chore, receipt);
    }
  });
}

absl::Status ChoreQueue::Stop(const Departure& departure) {
  // If it is for good, shard 0 has told the clients so.
  const absl::Status reason = Retryable(ShuttingDown());
  daemon_.follower->Close(reason);
  absl::Status sealed = AwaitSeal(departure);
  thread_.join();
  disk_.folder().reset();
  daemon_.follower->BeginGeneration(0, reason);
  return sealed;
}

void ChoreQueue::OnNote(const v1::Note& note) {
  if (!note.has_chore()) return daemon_.follower->Receive(note);
  const v1::Chore& chore = note.chore();
  if (chore.has_stop()) return daemon_.request_stop([](const absl::Status&) {});
  if (chore.has_restore()) {
    daemon_.follower->BeginGeneration(
        note.generation(), Retryable(absl::UnavailableError("the cluster is recovering")));
    freezer_ = std::make_unique<Freezer>();
  }
  Queued queued = {note.generation(), chore};
  if (chore.has_write()) queued.freezer = std::exchange(freezer_, std::make_unique<Freezer>());

  MutexLock lock(mu_);
  if (chore.has_restore()) {
    generation_ = note.generation();
    sealed_.reset();
  }
  // A seal does not wait its turn: the chore before it may be waiting for a shard that is down.
  if (chore.has_sealed()) {
    sealed_ = cluster::Decode(chore.sealed());
  } else if (!stopping_) {
    queue_.push_back(std::move(queued));
  }
  changed_.NotifyAll();
}

void ChoreQueue::OnRestart() {
  MutexLock lock(mu_);
  // What was not saved is lost already.
  if (!sealed_) sealed_ = absl::OkStatus();
  if (!IsFinal(*sealed_)) sealed_ = absl::DataLossError(sealed_->message());
  changed_.NotifyAll();
}

void ChoreQueue::OnGeneration(uint64_t generation) {
  freezer_ = std::make_unique<Freezer>();
  MutexLock lock(mu_);
  generation_ = generation;
  // The leader may be another, which knows of no seal and would train on.
  sealed_.reset();
  if (is_leaving_) daemon_.peers->Send(0, LeavingNote());
}

absl::Status ChoreQueue::AwaitSeal(const Departure& departure) {
  const absl::Time began = MonotonicNow();
  MutexLock lock(mu_);
  // It may be that of a stop which was called off.
  if (sealed_ && !IsFinal(*sealed_) && !departure.for_good) sealed_.reset();
  is_leaving_ = true;
  if (!sealed_) daemon_.peers->Send(0, LeavingNote());
  if (!sealed_ && (daemon_.options.data_dir.empty() || generation_ == 0))
    sealed_ = absl::OkStatus();
  while (!sealed_ || (!IsFinal(*sealed_) && departure.is_patient())) {
    const std::string trouble = daemon_.peers->Trouble(kSilenceThatEndsLeaving, began);
    if (departure.is_superseded) {
      sealed_ = absl::OkStatus();
    } else if (!trouble.empty() && !departure.is_patient()) {
      sealed_ = absl::UnavailableError("there is no last checkpoint: " + trouble);
    } else {
      changed_.WaitFor(mu_, absl::Milliseconds(100));
    }
  }
  stopping_ = true;
  changed_.NotifyAll();
  return *sealed_;
}

std::optional<ChoreQueue::Queued> ChoreQueue::Next() {
  MutexLock lock(mu_);
  while (queue_.empty() && !stopping_) changed_.Wait(mu_);
  if (queue_.empty()) return std::nullopt;
  Queued first = std::move(queue_.front());
  queue_.pop_front();
  return first;
}

absl::Status ChoreQueue::CheckWanted(uint64_t generation) {
  MutexLock lock(mu_);
  return generation == generation_ && !stopping_ ? absl::OkStatus()
                                                 : absl::CancelledError("it is no longer wanted");
}

absl::StatusOr<std::string> ChoreQueue::Do(Queued& queued) {
  const auto& [generation, chore, freezer] = queued;
  const KeepWaiting is_wanted = std::bind_front(&ChoreQueue::CheckWanted, this, generation);
  if (chore.has_restore() || chore.has_write()) GP_RETURN_IF_ERROR(is_wanted());
  GP_ASSIGN_OR_RETURN(Disk::Result result, disk_.Do(chore, freezer.get(), is_wanted));
  if (chore.has_restore()) daemon_.follower->Open(generation, result.objects);
  if (chore.has_take_back()) daemon_.follower->Offer(generation, result.objects);
  return std::move(result.receipt);
}

void ChoreQueue::Report(const v1::Chore& chore, const absl::StatusOr<std::string>& receipt) {
  v1::Note note;
  v1::Done& done = *note.mutable_done();
  done.set_id(chore.id());
  done.set_receipt(receipt.value_or(""));
  if (disk_.folder()) done.set_next_checkpoint(disk_.folder()->NextNumber().value_or(0));
  if (receipt.ok() && chore.has_write()) done.set_room(disk_.folder()->Room());
  cluster::Encode(receipt.status(), *done.mutable_outcome());
  daemon_.peers->Send(0, note);
}

}  // namespace gradpool::server
