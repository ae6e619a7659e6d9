#include "server/cluster/leader.h"

#include <algorithm>
#include <utility>

#include "base/retry.h"
#include "base/text/text.h"

namespace gradpool::cluster {
namespace {

template <typename... Args>
absl::Status TryAgain(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return Retryable(Failure(absl::StatusCode::kUnavailable, format, args...));
}

void Encode(const Decision& decision, v1::Flush& flush) {
  flush.set_count(decision.count);
  flush.set_step(decision.update->step);
  if (decision.update->max_norm) flush.set_max_norm(*decision.update->max_norm);
  for (const auto& [owner, values] : decision.update->hyperparameters) {
    (*flush.mutable_hyperparameters())[owner].mutable_values()->insert(values.begin(),
                                                                       values.end());
  }
}

}  // namespace

std::shared_ptr<Leader> Leader::Create(int shards, Clock& clock, absl::Duration patience,
                                       Send send) {
  std::shared_ptr<Leader> leader(new Leader(shards, clock, patience, std::move(send)));
  MutexLock lock(leader->mu_);
  leader->alarm_.OnRing([weak = std::weak_ptr(leader)] {
    const auto self = weak.lock();
    if (self == nullptr) return;
    self->Locked([&](Later& later) {
      self->mu_.AssertHeld();
      self->AbortStalled(later);
    });
  });
  return leader;
}

Leader::Leader(int shards, Clock& clock, absl::Duration patience, Send send)
    : shards_(shards), clock_(clock), patience_(patience), send_(std::move(send)), alarm_(clock) {}

void Leader::Locked(absl::FunctionRef<void(Later&)> change) {
  Later later;
  {
    MutexLock lock(mu_);
    change(later);
  }
  for (const auto& task : later) task();
}

void Leader::BeginEpoch(uint64_t epoch) {
  Locked([&](Later& later) {
    mu_.AssertHeld();
    epoch_ = epoch;
    norms_.clear();
    for (auto entry = gatherings_.begin(); entry != gatherings_.end();) {
      entry->second.outcome.failure = TryAgain("the cluster is recovering");
      std::fill(entry->second.parts.begin() + 1, entry->second.parts.end(), Part::kAbsent);
      Settle(entry++, later);
    }
  });
}

Leader::Gatherings::iterator Leader::Hear(const Ticket& ticket) {
  const auto entry = gatherings_.try_emplace(ticket).first;
  Gathering& gathering = entry->second;
  gathering.parts.resize(shards_, Part::kAbsent);
  gathering.models.resize(shards_);
  gathering.digests.resize(shards_);
  gathering.last_news = clock_.Now();
  alarm_.NoLaterThan(gathering.last_news + patience_);
  return entry;
}

void Leader::Receive(int shard, const v1::Note& note) {
  Locked([&](Later& later) {
    mu_.AssertHeld();
    if (note.epoch() != epoch_) return;
    if (note.has_squares()) return AddSquares(note.model(), shard, note.squares(), later);
    const auto entry = Hear(TicketOf(note));
    Gathering& gathering = entry->second;
    Part& part = gathering.parts[shard];
    if (note.has_begun()) {
      part = std::max(part, Part::kArriving);
    } else if (note.has_receipt()) {
      part = Part::kWhole;
      gathering.models[shard] = note.model();
      gathering.digests[shard] = note.receipt().digest();
      gathering.outcome.refusal.Update(Decode(note.receipt().outcome()));
      const v1::Receipt& receipt = note.receipt();
      gathering.outcome.size.Add(
          {receipt.squares(), receipt.overflow(), receipt.overflow_unless_clipped()});
    } else {
      if (part == Part::kArriving) part = Part::kAbsent;
      gathering.outcome.failure.Update(TryAgain("shard %d has lost its part of the call", shard));
    }
    Settle(entry, later);
  });
}

absl::Status Leader::Begin(const CallId& call, uint64_t model, uint64_t digest, OnGathered done) {
  if (call.lane == 0) return InvalidArgument("a split call needs a lane");
  MutexLock lock(mu_);
  Gathering& gathering = Hear(TicketOf(call))->second;
  if (gathering.parts[0] != Part::kAbsent) {
    return absl::AbortedError("this attempt of the call is in progress already");
  }
  gathering.parts[0] = Part::kArriving;
  gathering.models[0] = model;
  gathering.digests[0] = digest;
  gathering.done = std::move(done);
  return absl::OkStatus();
}

void Leader::Gather(const CallId& call) {
  Locked([&](Later& later) {
    mu_.AssertHeld();
    const auto entry = Hear(TicketOf(call));
    entry->second.parts[0] = Part::kWhole;
    Settle(entry, later);
  });
}

void Leader::Settle(Gatherings::iterator entry, Later& later) {
  Gathering& gathering = entry->second;
  absl::Status& failure = gathering.outcome.failure;
  if (gathering.parts[0] == Part::kAbsent) {
    if (!failure.ok()) Close(entry);
    return;
  }
  if (!gathering.done) return;
  if (failure.ok()) {
    if (std::ranges::count(gathering.parts, Part::kWhole) < shards_) return;
    if (std::ranges::count(gathering.digests, gathering.digests[0]) < shards_) {
      failure = InvalidArgument(
          "the parts of this call differ in their method, name, weight, step or spec");
    } else if (std::ranges::count(gathering.models, gathering.models[0]) < shards_) {
      failure = TryAgain("a shard has yet to hear of this model");
    }
  }
  later.emplace_back([done = std::exchange(gathering.done, nullptr), outcome = gathering.outcome] {
    done(outcome);
  });
}

void Leader::End(const CallId& call) {
  OnGathered unused;  // Destroyed after the lock is released.
  MutexLock lock(mu_);
  const auto entry = gatherings_.find(TicketOf(call));
  unused = std::move(entry->second.done);
  Close(entry);
}

void Leader::Close(Gatherings::iterator entry) {
  const std::vector<Part>& parts = entry->second.parts;
  v1::Note note = NoteAbout(entry->first);
  note.set_close(parts[0] != Part::kAbsent);
  // A receipt that is still on its way will begin a gathering of its own, and be closed with that.
  for (int shard = 1; shard < shards_; ++shard) {
    if (parts[shard] == Part::kWhole) send_(shard, note);
  }
  gatherings_.erase(entry);
}

void Leader::AbortStalled(Later& later) {
  alarm_.Clear();
  const absl::Time now = clock_.Now();
  for (auto next = gatherings_.begin(); next != gatherings_.end();) {
    const auto entry = next++;
    Gathering& gathering = entry->second;
    const bool has_begun = gathering.parts[0] != Part::kAbsent && !gathering.done;
    // Each shard cuts off a part that stalls while it is arriving, and says so.
    if (has_begun || std::ranges::count(gathering.parts, Part::kArriving) > 0) continue;
    if (now < gathering.last_news + patience_) {
      alarm_.NoLaterThan(gathering.last_news + patience_);
      continue;
    }
    gathering.outcome.failure =
        TryAgain("shard %d's part of the call did not come within %s",
                 std::ranges::find(gathering.parts, Part::kAbsent) - gathering.parts.begin(),
                 FormatSeconds(patience_));
    Settle(entry, later);
  }
}

std::vector<int> Leader::Missing(const CallId& call) const {
  std::vector<int> missing;
  MutexLock lock(mu_);
  const auto entry = gatherings_.find(TicketOf(call));
  for (int shard = 1; entry != gatherings_.end() && shard < shards_; ++shard) {
    if (entry->second.parts[shard] != Part::kWhole) missing.push_back(shard);
  }
  return missing;
}

Sharding Leader::ShardingOf(uint64_t model) {
  const auto self = shared_from_this();
  const auto sum_squares = [self, model](double squares, std::function<void(double)> resume) {
    self->Locked([&](Later& later) {
      self->mu_.AssertHeld();
      self->norms_[model].resume = std::move(resume);
      self->AddSquares(model, 0, squares, later);
    });
  };
  return {{0, shards_}, sum_squares, [self, model](const Decision& decision) {
            self->Announce(model, decision);
          }};
}

void Leader::AddSquares(uint64_t model, int shard, double squares, Later& later) {
  Norm& norm = norms_[model];
  norm.squares[shard] = squares;
  if (std::ssize(norm.squares) < shards_) return;
  double total = 0;
  for (const auto& [from, share] : norm.squares) total += share;
  v1::Note note;
  note.set_model(model);
  note.set_total_squares(total);
  Broadcast(note);
  later.emplace_back([resume = std::move(norm.resume), total] { resume(total); });
  norms_.erase(model);
}

void Leader::Announce(uint64_t model, const Decision& decision) {
  using enum Decision::Kind;
  v1::Note note = NoteAbout(TicketOf(decision.call), model);
  switch (decision.kind) {
    case kCreate:
      note.set_create(true);
      break;
    case kAdd:
      note.set_add(decision.discount);
      note.mutable_outdated()->Assign(decision.outdated.begin(), decision.outdated.end());
      break;
    case kDrop:
      note.set_drop(true);
      break;
    case kFlush:
      Encode(decision, *note.mutable_flush());
      break;
    case kAssign:
      note.set_assign(true);
      break;
    case kEdit:
      note.set_edit(true);
      break;
    case kLoad:
      note.set_load(true);
      break;
    case kServe:
      note.set_serve(true);
      break;
    case kSave:
      note.set_save(true);
      break;
    case kAdopt:
      note.set_adopt(true);
      break;
    case kForget: {
      note.set_forget(true);
      MutexLock lock(mu_);
      norms_.erase(model);
    }
  }
  Broadcast(note);
}

void Leader::Broadcast(const v1::Note& note) const {
  for (int shard = 1; shard < shards_; ++shard) send_(shard, note);
}

}  // namespace gradpool::cluster
