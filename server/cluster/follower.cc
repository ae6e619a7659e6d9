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
  registry_.Replace(model.first, {model.second}, absl::OkStatus).IgnoreError();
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

std::shared_ptr<Follower::StagedCall> Follower::FindCall(const AttemptId& attempt, bool remove) {
  MutexLock lock(mu_);
  const auto found = staged_.find(attempt);
  if (found == staged_.end()) return nullptr;
  return remove ? std::move(staged_.extract(found).mapped()) : found->second;
}

// A call or a model that a note names may be missing only if this process is newer than the note,
// and then a new generation is about to begin.
void Follower::Receive(const v1::Note& note) {
  const CallId about = {note.lane(), note.sequence(), note.attempt()};
  if (note.has_order()) {
    Order order = Decode(note.order());
    order.call = about;
    Apply(note.model(), order);
  } else if (note.has_total_squares()) {
    decltype(norms_)::node_type norm;
    {
      MutexLock lock(mu_);
      norm = norms_.extract(note.model());
    }
    if (norm) norm.mapped()(note.total_squares());
  } else if (note.has_adopt()) {
    Adopt(note.model());
  } else if (note.has_create()) {
    Create(note.model(), about);
  } else if (const auto call = FindCall(AttemptOf(about), /*remove=*/true); call == nullptr) {
    return;
  } else if (!note.close()) {
    call->closed(Retryable(absl::UnavailableError("shard 0's part of the call did not come")));
  } else if (call->model == nullptr) {
    call->closed(absl::OkStatus());
  } else {
    // Behind the call's work, so that no client can run further ahead of this shard than one call.
    call->model->engine().strand().Run(std::bind_front(call->closed, absl::OkStatus()));
  }
}

void Follower::Create(uint64_t model, const CallId& call) {
  const std::shared_ptr<StagedCall> staged = FindCall(AttemptOf(call), /*remove=*/false);
  MutexLock changing(changing_);
  if (staged && staged->create) Install({staged->name, std::exchange(staged->create, {})(model)});
}

void Follower::Adopt(uint64_t model) {
  MutexLock changing(changing_);
  if (offered_.second && offered_.second->identity() == model) Install(std::exchange(offered_, {}));
}

Follower::Named Follower::FindNamed(uint64_t model) const {
  MutexLock lock(mu_);
  const auto found = models_.find(model);
  return found == models_.end() ? Named() : found->second;
}

std::shared_ptr<HostedModel> Follower::Find(uint64_t model) const {
  return FindNamed(model).second;
}

std::shared_ptr<Part> Follower::PartFor(uint64_t model, const Order& order) {
  using enum Order::Kind;
  if (order.stands_alone() || order.kind == kCopy || order.kind == kForget) return nullptr;
  if (order.kind == kSave) {
    const auto [name, saved] = FindNamed(model);
    return std::make_shared<Part>(saved->engine().StageFreeze(on_save_(name)));
  }
  const auto call = FindCall(AttemptOf(order.call), /*remove=*/order.kind == kServe);
  if (call == nullptr) return nullptr;
  if (order.kind != kServe || call->part.serve) return {call, &call->part};
  // A stale Step is served whatever was wrong with its part, but this one could not be read.
  call->closed(call->part.found.refusal);
  return nullptr;
}

void Follower::Apply(uint64_t model, const Order& order) {
  if (order.kind == Order::Kind::kForget) return Forget(model);
  const std::shared_ptr<HostedModel> hosted = Find(model);
  if (hosted == nullptr) return;
  std::shared_ptr<Part> part = PartFor(model, order);
  if (part || order.stands_alone()) hosted->engine().Apply(order, part.get());
  if (part) std::exchange(part, nullptr)->growth.Release();
  hosted->engine().strand().Drain();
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
