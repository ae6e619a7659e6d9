#include "server/saving/folders.h"

#include <algorithm>
#include <set>
#include <type_traits>
#include <utility>
#include <vector>

#include "base/random.h"
#include "base/text/log.h"
#include "base/text/text.h"
#include "server/cluster/leader.h"
#include "server/failover/member.h"

namespace gradpool::server {
namespace {

using checkpoint::Listed;

}  // namespace

absl::Status Folders::DoEverywhere(const v1::Chore& chore) {
  chores_.Tell(chore);
  return disk_.Do(chore).status();
}

absl::StatusOr<Listed> Folders::Save(const std::string& tag, bool is_interim,
                                     const KeepWaiting& keep_waiting) {
  GP_RETURN_IF_ERROR(AskForNumbers(keep_waiting));
  GP_ASSIGN_OR_RETURN(int64_t number, folder_->NextNumber());
  number = std::max(number, least_number_);
  absl::StatusOr<Listed> saved = Write(number, tag, is_interim, keep_waiting);
  if (!saved.ok()) {
    v1::Chore discard;
    discard.set_discard(number);
    DoEverywhere(discard).IgnoreError();
    // Other shards may still be removing its folder while the next checkpoint is written.
    least_number_ = number + 1;
  }
  const bool is_short_of_room = absl::IsResourceExhausted(saved.status());
  absl::Status pruned =
      saved.ok() || is_short_of_room ? Prune(is_short_of_room, keep_waiting) : absl::OkStatus();
  // The standbys may not have it yet.
  if (saved.ok() && daemon_.member != nullptr && IsRetryable(pruned)) return pruned;
  if (!pruned.ok()) {
    Log(LogLevel::kWarning,
        absl::StrFormat("older checkpoints were not removed: %s", pruned.message()));
  }
  if (saved.ok()) return saved;
  return WithContext(saved.status(), absl::StrFormat("checkpoint %d was not written", number));
}

// The leader before this one may have got further than this folder shows.
absl::Status Folders::AskForNumbers(const KeepWaiting& keep_waiting) {
  if (daemon_.member == nullptr) return absl::OkStatus();
  GP_RETURN_IF_ERROR(keep_waiting());
  least_number_ = std::max<int64_t>(least_number_, daemon_.highest_checkpoint + 1);
  chores_.Ask({});
  GP_ASSIGN_OR_RETURN(const std::vector<v1::Done> answers, chores_.Await(keep_waiting));
  for (const v1::Done& done : answers)
    least_number_ = std::max(least_number_, done.next_checkpoint());
  return absl::OkStatus();
}

// So that a primary which has been deposed writes no checkpoint.
absl::Status Folders::AwaitConfirmation(const KeepWaiting& keep_waiting) const {
  if (daemon_.member == nullptr) return absl::OkStatus();
  std::future<absl::StatusOr<bool>> confirmed;
  daemon_.member->WhenConfirmed(daemon_.member->generation(),
                                [set = SetterOf(confirmed)](const absl::Status& status) {
                                  status.ok() ? set(true) : set(status);
                                });
  GP_RETURN_IF_ERROR(AwaitFuture(confirmed, keep_waiting).status());
  return keep_waiting();
}

bool Folders::IsSurelyNewest(const Listed& checkpoint) {
  if (daemon_.shard.count > 1) return false;
  const absl::StatusOr<std::vector<Listed>> all = folder_->List();
  return all.ok() && !all->empty() && all->front().manifest == checkpoint.manifest;
}

absl::StatusOr<Listed> Folders::Write(int64_t number, const std::string& tag, bool is_interim,
                                      const KeepWaiting& keep_waiting) {
  Freezer freezer;
  for (const auto& entry : daemon_.registry.All()) {
    const std::string& name = entry.first;
    const auto freeze = [&]<typename Object>(const std::shared_ptr<Object>& object) {
      if constexpr (std::is_same_v<Object, HostedModel>) {
        if (!object->Freeze(freezer.Expect(name))) freezer.Forget(name);
      } else {
        object->Save(freezer.ExpectAccumulator(name));
      }
    };
    std::visit(freeze, entry.second);
  }
  v1::Chore write;
  write.set_write(number);
  chores_.Ask(write);
  const absl::StatusOr<Disk::Result> own = disk_.Do(write, &freezer, keep_waiting);
  // Also after a failure, or a slow shard could fall ever further behind.
  const absl::StatusOr<std::vector<v1::Done>> others = chores_.Await(keep_waiting);
  GP_RETURN_IF_ERROR(own.status());
  GP_RETURN_IF_ERROR(others.status());
  std::vector<std::string> receipts = {own->receipt};
  others_room_ = UINT64_MAX;
  for (const v1::Done& done : *others) {
    receipts.push_back(done.receipt());
    others_room_ = std::min(others_room_, done.room());
  }
  GP_RETURN_IF_ERROR(AwaitConfirmation(keep_waiting));
  return folder_->Commit(number, receipts, tag, is_interim);
}

checkpoint::Retention Folders::RetentionOf(const std::vector<Listed>& all, bool is_short_of_room) {
  const int64_t newest = daemon_.options.keep_checkpoints;
  if (is_short_of_room) {
    // The least valuable make room for the next attempt.
    const uint64_t used = checkpoint::BytesWithNoTag(all);
    return {newest, used - std::min(used, all.front().bytes), /*at_least=*/newest};
  }
  if (daemon_.options.max_disk) return {newest, *daemon_.options.max_disk};
  // The shards' parts are of about one size.
  return {newest, std::min(folder_->Room(), others_room_) / 2, /*at_least=*/newest};
}

void Folders::WarnIfMaxDiskIsTight(uint64_t bytes_each) {
  const ServerOptions& options = daemon_.options;
  if (!options.max_disk || bytes_each == 0) return;
  const uint64_t fitting = std::max<uint64_t>(1, *options.max_disk / bytes_each);
  if (std::cmp_greater_equal(fitting, options.keep_checkpoints) ||
      std::exchange(has_warned_of_max_disk_, true))
    return;
  Log(LogLevel::kWarning,
      absl::StrFormat("a checkpoint takes %s, so within --max-disk %s only %d can be kept, and not "
                      "the %d of --keep-checkpoints",
                      FormatBytes(bytes_each), FormatBytes(*options.max_disk), fitting,
                      options.keep_checkpoints));
}

absl::Status Folders::Prune(bool is_short_of_room, const KeepWaiting& keep_waiting) {
  GP_ASSIGN_OR_RETURN(const std::vector<Listed> all, folder_->List());
  if (all.empty() || !all.front().manifest.ok()) return absl::OkStatus();
  const Listed& newest = all.front();
  WarnIfMaxDiskIsTight(newest.bytes);
  std::set<int64_t> keep = checkpoint::ChooseKept(all, RetentionOf(all, is_short_of_room));
  if (taking_back_from_) keep.insert(*taking_back_from_);
  v1::Chore chore;
  chore.mutable_commit()->set_checkpoint(newest.number);
  chore.mutable_commit()->set_manifest(newest.manifest.value_or(""));
  chore.mutable_commit()->mutable_keep()->Assign(keep.begin(), keep.end());
  if (daemon_.member == nullptr) return DoEverywhere(chore);
  // Each shard also copies its part to its standby, and whoever asked is to wait for that.
  chores_.Ask(chore);
  absl::Status status = disk_.Do(chore).status();
  status.Update(chores_.Await(keep_waiting).status());
  return status;
}

absl::StatusOr<Listed> Folders::TakeBack(checkpoint::Wish wish, const CallId& call,
                                         const KeepWaiting& keep_waiting,
                                         absl::FunctionRef<absl::Status()> before_replacing) {
  GP_ASSIGN_OR_RETURN(const std::vector<Listed> all, folder_->List());
  GP_RETURN_IF_ERROR(keep_waiting());
  // The newest may by now be the one that has what an earlier attempt was about to replace.
  if (const std::optional<int64_t> chosen = daemon_.registry.SourceOf(call))
    wish = {.name = wish.name, .number = chosen};
  GP_ASSIGN_OR_RETURN(Listed source, checkpoint::ChooseSource(all, wish));
  if (daemon_.member != nullptr) {
    if (daemon_.registry.WasPutBy(wish.name, call)) return source;
    daemon_.member->NoteSource(call, source.number);
  }
  const uint64_t identity = RandomId();
  v1::Chore chore;
  v1::Restore& restore = *chore.mutable_take_back();
  restore.set_checkpoint(source.number);
  restore.set_manifest(*source.manifest);
  restore.set_only(wish.name);
  (*restore.mutable_models())[wish.name] = identity;
  chores_.Ask(chore);
  const absl::StatusOr<Disk::Result> own = disk_.Do(chore);
  absl::Status status = own.status();
  status.Update(chores_.Await(keep_waiting).status());
  if (absl::IsResourceExhausted(status) && daemon_.registry.Find(wish.name).ok()) {
    status = Failure(status.code(),
                     "%s. There must be room beside what it replaces, so delete that first",
                     status.message());
  }
  taking_back_from_ = source.number;
  if (status.ok()) status = before_replacing();
  taking_back_from_.reset();

  const auto announce = [&] {
    if (daemon_.member == nullptr) {
      daemon_.leader->AnnounceAdoption(identity);
      return absl::OkStatus();
    }
    GP_RETURN_IF_ERROR(keep_waiting());
    daemon_.member->NoteCreated(wish.name, call, own->objects.at(wish.name),
                                /*is_from_checkpoint=*/true);
    return absl::OkStatus();
  };
  if (status.ok())
    status = daemon_.registry.Replace(wish.name, {own->objects.at(wish.name), call}, announce);
  if (status.ok()) return source;
  daemon_.leader->Announce(identity, {Order::Kind::kForget});
  return status;
}

absl::StatusOr<Folders::Restored> Folders::Restore(const KeepWaiting& keep_waiting) {
  if (!folder_) return RestoreFrom(std::nullopt, keep_waiting);
  GP_ASSIGN_OR_RETURN(const std::vector<Listed> all, folder_->List());
  GP_ASSIGN_OR_RETURN(const bool has_remains, folder_->HasRemains());
  if (all.empty() && !has_remains) return RestoreFrom(std::nullopt, keep_waiting);

  std::vector<int64_t> damaged;
  std::string first_damage = "each has been set aside or has lost its manifest";
  for (const Listed& one : all) {
    absl::StatusOr<Restored> restored =
        one.manifest.ok() ? RestoreFrom(one, keep_waiting) : one.manifest.status();
    if (restored.ok()) {
      for (const int64_t number : damaged) SetAside(number);
      return restored;
    }
    const std::string which = absl::StrFormat("checkpoint %d", one.number);
    if (!absl::IsDataLoss(restored.status()))
      return WithContext(restored.status(), which + " cannot be restored");
    const std::string damage =
        absl::StrFormat("%s is damaged: %s", which, restored.status().message());
    Log(LogLevel::kError, damage);
    if (damaged.empty()) first_damage = damage;
    damaged.push_back(one.number);
  }
  return Failure(
      absl::StatusCode::kDataLoss,
      "no checkpoint in %s can be restored, and starting empty would hide that (%s). Mend the "
      "folder, or choose another --data-dir",
      Quote(daemon_.options.data_dir), first_damage);
}

void Folders::SetAside(int64_t number) {
  v1::Chore chore;
  chore.set_set_aside(number);
  const absl::Status status = DoEverywhere(chore);
  Log(LogLevel::kWarning, status.ok() ? absl::StrFormat("checkpoint %d has been set aside", number)
                                      : absl::StrFormat("checkpoint %d was not set aside: %s",
                                                        number, status.message()));
}

absl::StatusOr<Folders::Restored> Folders::RestoreFrom(std::optional<Listed> from,
                                                       const KeepWaiting& keep_waiting) {
  v1::Chore chore;
  v1::Restore& restore = *chore.mutable_restore();
  restore.set_saves(folder_ != nullptr);
  restore.set_lineage(RandomId());
  if (from) {
    restore.set_checkpoint(from->number);
    restore.set_manifest(*from->manifest);
    for (const auto& [name, step] : from->steps) (*restore.mutable_models())[name] = RandomId();
  }
  chores_.Ask(chore);
  GP_ASSIGN_OR_RETURN(Disk::Result own, disk_.Do(chore));
  GP_ASSIGN_OR_RETURN(const std::vector<v1::Done> answers, chores_.Await(keep_waiting));
  for (const v1::Done& done : answers)
    least_number_ = std::max(least_number_, done.next_checkpoint());
  return Restored{std::move(own.objects), std::move(from)};
}

}  // namespace gradpool::server
