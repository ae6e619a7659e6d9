#include "server/cluster/follower.h"

#include <utility>

#include "base/retry.h"

namespace gradpool::cluster {

Follower::Follower(Shard shard, server::Registry& registry, Send send, OnSave on_save)
    : shard_(shard), registry_(registry), send_(std::move(send)), on_save_(std::move(on_save)) {
  registry_.Clear(
      Retryable(Failure(absl::StatusCode::kUnavailable,
                        "shard %d has started, and has yet to hear from shard 0", shard.index)));
}

void Follower::BeginGeneration(uint64_t generation, const absl::Status& reason) {
  MutexLock changing(changing_);
  registry_.Clear(closed_.ok() ? reason : closed_);
  offered_ = {};
  decltype(staged_) staged;
  decltype(models_) models;
  {
    MutexLock lock(mu_);
    generation_ = generation;
    staged.swap(staged_);
    models.swap(models_);
    norms_.clear();
  }
  for (const auto& [attempt, call] : staged) call->closed(reason);
}

void Follower::Open(uint64_t generation, const server::Objects& models) {
  MutexLock changing(changing_);
  if (generation != generation_) return;
  for (const auto& [name, model] : models) Install({name, *server::AsModel(model)});
  if (closed_.ok()) registry_.Reopen({});
}

void Follower::Offer(uint64_t generation, const server::Objects& models) {
  MutexLock changing(changing_);
  if (generation != generation_) return;
  for (const auto& [name, model] : models) offered_ = {name, *server::AsModel(model)};
}

void Follower::Close(const absl::Status& reason) {
  MutexLock changing(changing_);
  registry_.Close(closed_ = reason);
}

void Follower::Install(const Named& model) {
  {
    MutexLock lock(mu_);
    models_[model.second->identity()] = model;
  }
  registry_.Replace(model.first, model.second, [] {});
}

HostedModel::Ties Follower::TiesOf(uint64_t model) {
  const auto sum_squares = [weak = weak_from_this(), model](double squares,
                                                            std::function<void(double)> resume) {
    const auto self = weak.lock();
    if (self == nullptr) return;
    MutexLock lock(self->mu_);
    if (!self->models_.contains(model)) return;
    self->norms_[model] = std::move(resume);
    v1::Note note = NoteAbout({}, model);
    note.set_squares(squares);
    self->Tell(std::move(note));
  };
  return {{shard_, sum_squares}};
}

void Follower::Tell(v1::Note note) {
  note.set_generation(generation_);
  send_(note);
}

void Follower::ReportBroken(uint64_t model) {
  v1::Note note = NoteAbout({}, model);
  note.set_broken(true);
  MutexLock lock(mu_);
  Tell(std::move(note));
}

void Follower::Begin(const CallId& call) {
  v1::Note note = NoteAbout(AttemptOf(call));
  note.set_begun(true);
  MutexLock lock(mu_);
  Tell(std::move(note));
}

absl::Status Follower::Stage(const CallId& call, StagedCall staged) {
  v1::Note note = NoteAbout(AttemptOf(call), staged.model ? staged.model->identity() : 0);
  Encode(staged.part.found, *note.mutable_receipt());
  note.mutable_receipt()->set_digest(staged.digest);
  const auto kept = std::make_shared<StagedCall>(std::move(staged));
  MutexLock lock(mu_);
  GP_RETURN_IF_ERROR(registry_.status());
  if (!staged_.emplace(AttemptOf(call), kept).second)
    return absl::AbortedError("this attempt of the call is in progress already");
  Tell(std::move(note));
  return absl::OkStatus();
}

void Follower::Withdraw(const CallId& call, bool was_staged) {
  MutexLock lock(mu_);
  if (was_staged && !staged_.contains(AttemptOf(call))) return;
  v1::Note note = NoteAbout(AttemptOf(call));
  note.set_withdrawn(true);
  Tell(std::move(note));
}

size_t Follower::num_staged() const {
  MutexLock lock(mu_);
  return staged_.size();
}

std::shared_ptr<Follower::StagedCall> Follower::FindCall(const v1::Note& note, bool remove) {
  MutexLock lock(mu_);
  const auto found = staged_.find(AttemptOf(note));
  if (found == staged_.end()) return nullptr;
  return remove ? std::move(staged_.extract(found).mapped()) : found->second;
}

// A call or a model that a note names may be missing only if this process is newer than the note,
// and then a new generation is about to begin.
void Follower::Receive(const v1::Note& note) {
  if (note.has_order()) {
    Apply(note);
  } else if (note.has_total_squares()) {
    decltype(norms_)::node_type norm;
    {
      MutexLock lock(mu_);
      norm = norms_.extract(note.model());
    }
    if (norm) norm.mapped()(note.total_squares());
  } else if (note.has_adopt()) {
    MutexLock changing(changing_);
    if (offered_.second && offered_.second->identity() == note.model())
      Install(std::exchange(offered_, {}));
  } else if (const auto call = FindCall(note, /*remove=*/note.has_close()); call == nullptr) {
    return;
  } else if (note.has_create()) {
    MutexLock changing(changing_);
    if (call->create) Install({call->name, std::exchange(call->create, {})(note.model())});
  } else if (!note.close()) {
    call->closed(Retryable(absl::UnavailableError("shard 0's part of the call did not come")));
  } else if (call->model == nullptr) {
    call->closed(absl::OkStatus());
  } else {
    // Behind the call's work, so that no client can run further ahead of this shard than one call.
    call->model->engine().strand().Run(std::bind_front(call->closed, absl::OkStatus()));
  }
}

void Follower::Apply(const v1::Note& note) {
  const Order order = Decode(note.order());
  if (order.kind == Order::Kind::kForget) return Forget(note.model());
  Named named;
  {
    MutexLock lock(mu_);
    const auto found = models_.find(note.model());
    if (found == models_.end()) return;
    named = found->second;
  }
  Engine& engine = named.second->engine();
  if (order.kind == Order::Kind::kFlush) {
    engine.Apply(order, nullptr);
  } else if (order.kind == Order::Kind::kSave) {
    Part freeze = engine.StageFreeze(on_save_(named.first));
    engine.Apply(order, &freeze);
  } else if (const auto call = FindCall(note, /*remove=*/order.kind == Order::Kind::kServe)) {
    // A stale Step is served whatever was wrong with its part, but this one could not be read.
    if (order.kind == Order::Kind::kServe && !call->part.serve)
      return call->closed(call->part.found.refusal);
    engine.Apply(order, &call->part);
    call->part.growth.Release();
  }
  engine.strand().Drain();
}

void Follower::Forget(uint64_t model) {
  MutexLock changing(changing_);
  if (offered_.second && offered_.second->identity() == model) offered_ = {};
  decltype(models_)::node_type gone;
  {
    MutexLock lock(mu_);
    gone = models_.extract(model);
    norms_.erase(model);
  }
  if (!gone) return;
  registry_.DeleteModel(gone.mapped().first, model);
  gone.mapped().second->Abandon(absl::NotFoundError("it has been deleted"));
}

}  // namespace gradpool::cluster
