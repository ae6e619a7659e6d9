#include "server/saving/archive.h"

#include <algorithm>
#include <set>
#include <type_traits>
#include <utility>
#include <vector>

#include "base/memory/out_of_memory.h"
#include "base/random.h"
#include "base/text/log.h"
#include "base/text/text.h"
#include "server/cluster/leader.h"

namespace gradpool::server {
namespace {

using checkpoint::Listed;

absl::StatusOr<Hosted> RestoreAccumulator(SavedAccumulator saved, const Runtime& runtime) {
  if (saved.sparse) return HostedSparse::Restore(std::move(saved), RandomId(), runtime);
  return HostedDense::Restore(std::move(saved), RandomId(), runtime);
}

std::vector<std::string> LeaseHolders(const Registry& registry, const std::string& name) {
  std::vector<std::string> holders;
  const auto model = registry.FindModel(name);
  if (!model.ok()) return holders;
  for (const WorkerInfo& worker : (*model)->Info().workers) {
    if (worker.holds_lease) holders.push_back(worker.name);
  }
  return holders;
}

}  // namespace

absl::StatusOr<Listed> Archive::Save(const std::string& tag, bool is_interim,
                                     const KeepWaiting& keep_waiting) {
  GP_ASSIGN_OR_RETURN(int64_t number, folder_->NextNumber());
  number = std::max(number, least_number_);
  absl::StatusOr<Listed> saved = Write(number, tag, is_interim, keep_waiting);
  if (!saved.ok()) {
    v1::Chore discard;
    discard.set_discard(number);
    chores_.Tell(std::move(discard));
    folder_->Discard(number);
    // Other shards may still be removing its folder while the next checkpoint is written.
    least_number_ = number + 1;
  }
  const bool is_short_of_room = absl::IsResourceExhausted(saved.status());
  const absl::Status pruned =
      saved.ok() || is_short_of_room ? Prune(is_short_of_room) : absl::OkStatus();
  if (!pruned.ok()) {
    Log(LogLevel::kWarning,
        absl::StrFormat("older checkpoints were not removed: %s", pruned.message()));
  }
  if (saved.ok()) return saved;
  return WithContext(saved.status(), absl::StrFormat("checkpoint %d was not written", number));
}

bool Archive::IsSurelyNewest(const Listed& checkpoint) {
  const absl::StatusOr<std::vector<Listed>> all = folder_->List();
  return host_.shard.count == 1 && all.ok() && !all->empty() &&
         all->front().manifest == checkpoint.manifest;
}

absl::StatusOr<Listed> Archive::Write(int64_t number, const std::string& tag, bool is_interim,
                                      const KeepWaiting& keep_waiting) {
  Freezer freezer;
  for (const auto& entry : host_.registry.All()) {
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
  chores_.Ask(std::move(write));
  const absl::StatusOr<std::string> own = freezer.Write(*folder_, number, keep_waiting);
  // Also after a failure, or a slow shard could fall ever further behind.
  const absl::StatusOr<std::vector<v1::Done>> others = chores_.Await(keep_waiting);
  GP_RETURN_IF_ERROR(own.status());
  GP_RETURN_IF_ERROR(others.status());
  std::vector<std::string> receipts = {*own};
  others_room_ = UINT64_MAX;
  for (const v1::Done& done : *others) {
    receipts.push_back(done.receipt());
    others_room_ = std::min(others_room_, done.room());
  }
  return folder_->Commit(number, receipts, tag, is_interim);
}

checkpoint::Retention Archive::RetentionOf(const std::vector<Listed>& all, bool is_short_of_room) {
  const int64_t newest = host_.options.keep_checkpoints;
  if (is_short_of_room) {
    // The least valuable make room for the next attempt.
    const uint64_t used = checkpoint::BytesWithNoTag(all);
    return {newest, used - std::min(used, all.front().bytes), /*at_least=*/newest};
  }
  if (host_.options.max_disk) return {newest, *host_.options.max_disk};
  // The shards' parts are of about one size.
  return {newest, std::min(folder_->Room(), others_room_) / 2, /*at_least=*/newest};
}

void Archive::WarnIfMaxDiskIsTight(uint64_t bytes_each) {
  const ServerOptions& options = host_.options;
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

absl::Status Archive::Prune(bool is_short_of_room) {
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
  chores_.Tell(std::move(chore));
  return folder_->Prune(keep, newest.number);
}

absl::StatusOr<Listed> Archive::TakeBack(const checkpoint::Wish& wish,
                                         const KeepWaiting& keep_waiting,
                                         absl::FunctionRef<absl::Status()> before_replacing) {
  GP_ASSIGN_OR_RETURN(const std::vector<Listed> all, folder_->List());
  GP_ASSIGN_OR_RETURN(Listed source, checkpoint::ChooseSource(all, wish));
  const uint64_t identity = RandomId();
  v1::Chore chore;
  v1::Restore& restore = *chore.mutable_take_back();
  restore.set_checkpoint(source.number);
  restore.set_manifest(*source.manifest);
  restore.set_only(wish.name);
  (*restore.mutable_models())[wish.name] = identity;
  chores_.Ask(chore);
  const auto objects = UnlessOutOfMemory([&] { return Load(restore); });
  absl::Status status = objects.status();
  status.Update(chores_.Await(keep_waiting).status());
  if (absl::IsResourceExhausted(status) && host_.registry.Find(wish.name).ok()) {
    status = Failure(status.code(),
                     "%s. There must be room beside what it replaces, so delete that first",
                     status.message());
  }
  taking_back_from_ = source.number;
  if (status.ok()) status = before_replacing();
  taking_back_from_.reset();

  const auto announce = [&](Decision::Kind kind) {
    if (host_.leader) host_.leader->ShardingOf(identity).announce({kind});
  };
  if (!status.ok()) {
    announce(Decision::Kind::kForget);
    return status;
  }
  host_.registry.Replace(wish.name, objects->at(wish.name),
                         [&] { announce(Decision::Kind::kAdopt); });
  return source;
}

absl::StatusOr<Archive::Restored> Archive::Restore(const KeepWaiting& keep_waiting) {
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
      Quote(host_.options.data_dir), first_damage);
}

void Archive::SetAside(int64_t number) {
  v1::Chore chore;
  chore.set_set_aside(number);
  chores_.Tell(std::move(chore));
  const absl::Status status = folder_->SetAside(number);
  Log(LogLevel::kWarning, status.ok() ? absl::StrFormat("checkpoint %d has been set aside", number)
                                      : absl::StrFormat("checkpoint %d was not set aside: %s",
                                                        number, status.message()));
}

absl::StatusOr<Archive::Restored> Archive::RestoreFrom(std::optional<Listed> from,
                                                       const KeepWaiting& keep_waiting) {
  v1::Restore restore;
  restore.set_saves(folder_.has_value());
  if (from) {
    restore.set_checkpoint(from->number);
    restore.set_manifest(*from->manifest);
    for (const auto& [name, step] : from->steps) (*restore.mutable_models())[name] = RandomId();
  }
  chores_.AskToRestore(restore);
  Restored restored = {.from = std::move(from)};
  if (restored.from) {
    AwaitEmptyMemory(host_.runtime.budget);
    GP_ASSIGN_OR_RETURN(restored.objects, UnlessOutOfMemory([&] { return Load(restore); }));
  }
  GP_ASSIGN_OR_RETURN(const std::vector<v1::Done> answers, chores_.Await(keep_waiting));
  for (const v1::Done& done : answers)
    least_number_ = std::max(least_number_, done.next_checkpoint());
  return restored;
}

absl::StatusOr<std::map<std::string, Hosted>> Archive::Load(const v1::Restore& restore) {
  GP_ASSIGN_OR_RETURN(checkpoint::Contents contents,
                      folder_->Read(restore.checkpoint(), restore.manifest(), restore.only()));
  std::map<std::string, Hosted> objects;
  for (auto& [name, saved] : contents.models) {
    const uint64_t identity = restore.models().at(name);
    // The workers of an old checkpoint may be long gone, and its first step would wait for them.
    if (!restore.only().empty()) saved.records.lease_holders = LeaseHolders(host_.registry, name);
    const auto model =
        HostedModel::Restore(std::move(saved), identity, host_.runtime,
                             host_.leader ? host_.leader->ShardingOf(identity) : Sharding());
    if (!model.ok()) return WithContext(model.status(), "model " + Quote(name));
    objects.emplace(name, *model);
  }
  for (auto& [name, saved] : contents.accumulators) {
    const absl::StatusOr<Hosted> accumulator = RestoreAccumulator(std::move(saved), host_.runtime);
    if (!accumulator.ok())
      return WithContext(AsDamage(accumulator.status()), "accumulator " + Quote(name));
    objects.emplace(name, *accumulator);
  }
  return objects;
}

}  // namespace gradpool::server
