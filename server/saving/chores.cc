#include "server/saving/chores.h"

#include <utility>

#include "absl/strings/str_join.h"
#include "base/random.h"
#include "server/cluster/leader.h"
#include "server/cluster/peers.h"

namespace gradpool::server {

void Chores::Ask(v1::Chore chore) {
  if (chore.has_restore()) daemon_.leader->BeginGeneration(generation_ = RandomId());
  chore.set_id(RandomId());
  {
    MutexLock lock(mu_);
    asked_ = chore.id();
    answers_.clear();
  }
  Tell(std::move(chore));
}

void Chores::Tell(v1::Chore chore) {
  v1::Note note;
  note.set_generation(generation_);
  *note.mutable_chore() = std::move(chore);
  for (int shard = 1; shard < daemon_.shard.count; ++shard) daemon_.peers->Send(shard, note);
}

void Chores::Receive(int shard, const v1::Done& done) {
  MutexLock lock(mu_);
  if (done.id() == asked_) answers_[shard] = done;
  answered_.NotifyAll();
}

std::string Chores::Missing() const {
  std::vector<std::string> names;
  MutexLock lock(mu_);
  for (int shard = 1; shard < daemon_.shard.count; ++shard) {
    if (!answers_.contains(shard)) names.push_back(daemon_.peers->NameOf(shard));
  }
  return absl::StrJoin(names, " and ");
}

absl::StatusOr<std::vector<v1::Done>> Chores::Await(const KeepWaiting& keep_waiting) {
  const size_t followers = daemon_.shard.count - 1;
  std::map<int, v1::Done> answers;
  while (answers.size() < followers) {
    GP_RETURN_IF_ERROR(keep_waiting());
    MutexLock lock(mu_);
    if (answers_.size() < followers) answered_.WaitFor(mu_, absl::Milliseconds(50));
    if (answers_.size() == followers) answers = answers_;
  }
  std::vector<v1::Done> all;
  for (const auto& [shard, done] : answers) {
    GP_RETURN_IF_ERROR(WithContext(cluster::Decode(done.outcome()), daemon_.peers->NameOf(shard)));
    all.push_back(done);
  }
  return all;
}

}  // namespace gradpool::server
