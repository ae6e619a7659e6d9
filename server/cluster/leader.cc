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

void Leader::BeginGeneration(uint64_t generation) {
  Locked([&](Later& later) {
    mu_.AssertHeld();
    generation_ = generation;
    norms_.clear();
    for (auto entry = gatherings_.begin(); entry != gatherings_.end();) {
      entry->second.failure = TryAgain("the cluster is recovering");
      std::fill(entry->second.parts.begin() + 1, entry->second.parts.end(), Seen::kAbsent);
      Settle(entry++, later);
    }
  });
}

Leader::Gatherings::iterator Leader::Hear(const AttemptId& attempt) {
  const auto entry = gatherings_.try_emplace(attempt).first;
  Gathering& gathering = entry->second;
  gathering.parts.resize(shards_, Seen::kAbsent);
  gathering.models.resize(shards_);
  gathering.digests.resize(shards_);
  gathering.last_news = clock_.Now();
  alarm_.NoLaterThan(gathering.last_news + patience_);
  return entry;
}

void Leader::Receive(int shard, const v1::Note& note) {
  Locked([&](Later& later) {
    mu_.AssertHeld();
    if (note.generation() != generation_) return;
    if (note.has_squares()) return AddSquares(note.model(), shard, note.squares(), later);
    const auto entry = Hear(AttemptOf(note));
    Gathering& gathering = entry->second;
    Seen& part = gathering.parts[shard];
    if (note.has_begun()) {
      part = std::max(part, Seen::kArriving);
    } else if (note.has_receipt()) {
      part = Seen::kWhole;
      gathering.models[shard] = note.model();
      gathering.digests[shard] = note.receipt().digest();
      gathering.found.Add(Decode(note.receipt()));
    } else {
      if (part == Seen::kArriving) part = Seen::kAbsent;
      gathering.failure.Update(TryAgain("shard %d has lost its part of the call", shard));
    }
    Settle(entry, later);
  });
}

absl::Status Leader::Begin(const CallId& call, uint64_t model, uint64_t digest, OnGathered done) {
  if (call.lane == 0) return InvalidArgument("a split call needs a lane");
  MutexLock lock(mu_);
  Gathering& gathering = Hear(AttemptOf(call))->second;
  if (gathering.parts[0] != Seen::kAbsent) {
    return absl::AbortedError("this attempt of the call is in progress already");
  }
  gathering.parts[0] = Seen::kArriving;
  gathering.models[0] = model;
  gathering.digests[0] = digest;
  gathering.done = std::move(done);
  return absl::OkStatus();
}

void Leader::Gather(const CallId& call) {
  Locked([&](Later& later) {
    mu_.AssertHeld();
    const auto entry = Hear(AttemptOf(call));
    entry->second.parts[0] = Seen::kWhole;
    Settle(entry, later);
  });
}

void Leader::Settle(Gatherings::iterator entry, Later& later) {
  Gathering& gathering = entry->second;
  absl::Status& failure = gathering.failure;
  if (gathering.parts[0] == Seen::kAbsent) {
    if (!failure.ok()) Close(entry);
    return;
  }
  if (!gathering.done) return;
  if (failure.ok()) {
    if (std::ranges::count(gathering.parts, Seen::kWhole) < shards_) return;
    if (std::ranges::count(gathering.digests, gathering.digests[0]) < shards_) {
      failure = InvalidArgument(
          "the parts of this call differ in their method, name, weight, step or spec");
    } else if (std::ranges::count(gathering.models, gathering.models[0]) < shards_) {
      failure = TryAgain("a shard has yet to hear of this model");
    }
  }
  later.emplace_back([done = std::exchange(gathering.done, nullptr),
                      found = failure.ok() ? absl::StatusOr<Findings>(gathering.found) : failure] {
    done(found);
  });
}

void Leader::End(const CallId& call) {
  OnGathered unused;  // Destroyed after the lock is released.
  MutexLock lock(mu_);
  const auto entry = gatherings_.find(AttemptOf(call));
  unused = std::move(entry->second.done);
  Close(entry);
}

void Leader::Close(Gatherings::iterator entry) {
  const std::vector<Seen>& parts = entry->second.parts;
  v1::Note note = NoteAbout(entry->first);
  note.set_close(parts[0] != Seen::kAbsent);
  // A receipt that is still on its way will begin a gathering of its own, and be closed with that.
  for (int shard = 1; shard < shards_; ++shard) {
    if (parts[shard] == Seen::kWhole) send_(shard, note);
  }
  gatherings_.erase(entry);
}

void Leader::AbortStalled(Later& later) {
  alarm_.Clear();
  const absl::Time now = clock_.Now();
  for (auto next = gatherings_.begin(); next != gatherings_.end();) {
    const auto entry = next++;
    Gathering& gathering = entry->second;
    const bool has_begun = gathering.parts[0] != Seen::kAbsent && !gathering.done;
    // Each shard cuts off a part that stalls while it is arriving, and says so.
    if (has_begun || std::ranges::count(gathering.parts, Seen::kArriving) > 0) continue;
    if (now < gathering.last_news + patience_) {
      alarm_.NoLaterThan(gathering.last_news + patience_);
      continue;
    }
    gathering.failure =
        TryAgain("shard %d's part of the call did not come within %s",
                 std::ranges::find(gathering.parts, Seen::kAbsent) - gathering.parts.begin(),
                 FormatSeconds(patience_));
    Settle(entry, later);
  }
}

std::vector<int> Leader::Missing(const CallId& call) const {
  std::vector<int> missing;
  MutexLock lock(mu_);
  const auto entry = gatherings_.find(AttemptOf(call));
  for (int shard = 1; entry != gatherings_.end() && shard < shards_; ++shard) {
    if (entry->second.parts[shard] != Seen::kWhole) missing.push_back(shard);
  }
  return missing;
}

HostedModel::Ties Leader::TiesOf(uint64_t model) {
  if (shards_ == 1) return {};
  const auto self = shared_from_this();
  const auto sum_squares = [self, model](double squares, std::function<void(double)> resume) {
    self->Locked([&](Later& later) {
      self->mu_.AssertHeld();
      self->norms_[model].resume = std::move(resume);
      self->AddSquares(model, 0, squares, later);
    });
  };
  const auto announce = [self, model](const Record& record) {
    for (const Order& order : record.orders) self->Announce(model, order);
  };
  return {{{0, shards_}, sum_squares}, announce};
}

void Leader::AddSquares(uint64_t model, int shard, double squares, Later& later) {
  Norm& norm = norms_[model];
  norm.squares[shard] = squares;
  if (std::ssize(norm.squares) < shards_) return;
  double total = 0;
  for (const auto& [from, share] : norm.squares) total += share;
  v1::Note note = NoteAbout({}, model);
  note.set_total_squares(total);
  Broadcast(note);
  later.emplace_back([resume = std::move(norm.resume), total] { resume(total); });
  norms_.erase(model);
}

void Leader::AnnounceCreation(uint64_t model, const CallId& call) const {
  v1::Note note = NoteAbout(AttemptOf(call), model);
  note.set_create(true);
  Broadcast(note);
}

void Leader::AnnounceAdoption(uint64_t model) const {
  v1::Note note = NoteAbout({}, model);
  note.set_adopt(true);
  Broadcast(note);
}

void Leader::Announce(uint64_t model, const Order& order) {
  v1::Note note = NoteAbout(AttemptOf(order.call), model);
  Encode(order, *note.mutable_order());
  Broadcast(note);
  if (order.kind != Order::Kind::kForget) return;
  MutexLock lock(mu_);
  norms_.erase(model);
}

void Leader::Broadcast(const v1::Note& note) const {
  for (int shard = 1; shard < shards_; ++shard) send_(shard, note);
}

}  // namespace gradpool::cluster
