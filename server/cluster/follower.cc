#include "server/cluster/follower.h"

#include <utility>

#include "base/retry.h"

namespace gradpool::cluster {
namespace {

Parameters::Update UpdateOf(const v1::Flush& flush) {
  Parameters::Update update = {.step = flush.step()};
  if (flush.has_max_norm()) update.max_norm = flush.max_norm();
  for (const auto& [owner, values] : flush.hyperparameters()) {
    update.hyperparameters[owner] = {values.values().begin(), values.values().end()};
  }
  return update;
}

}  // namespace

Follower::Follower(Shard shard, const Runtime& runtime, Send send, OnSave on_save)
    : shard_(shard),
      runtime_(runtime),
      send_(std::move(send)),
      on_save_(std::move(on_save)),
      closed_(Retryable(Failure(absl::StatusCode::kUnavailable,
                                "shard %d has started, and has yet to hear from shard 0",
                                shard.index))) {}

void Follower::BeginEpoch(uint64_t epoch, const absl::Status& reason) {
  decltype(staged_) staged;
  decltype(models_) models;
  decltype(offered_) offered;
  {
    MutexLock lock(mu_);
    epoch_ = epoch;
    if (!is_final_) closed_ = reason;
    staged.swap(staged_);
    models.swap(models_);
    offered.swap(offered_);
    by_name_.clear();
    norms_.clear();
  }
  for (const auto& [ticket, part] : staged) part->closed(reason);
  for (const auto& [identity, model] : models) model.second->Abandon(reason);
}

void Follower::Open(uint64_t epoch, std::map<std::string, Share> models) {
  MutexLock lock(mu_);
  if (epoch != epoch_) return;
  if (!is_final_) closed_ = absl::OkStatus();
  by_name_.swap(models);
  for (const auto& [name, share] : by_name_) models_[share.identity] = {name, share.engine};
}

void Follower::Offer(uint64_t epoch, std::string name, Share share) {
  decltype(offered_) other = {std::move(name),
                              std::move(share)};  // Destroyed after the lock is released.
  MutexLock lock(mu_);
  if (epoch == epoch_) offered_.swap(other);
}

void Follower::SettleOffer(const v1::Note& note) {
  decltype(offered_) offered;  // Destroyed after the lock is released.
  MutexLock lock(mu_);
  if (offered_.second.identity != note.model()) return;
  offered.swap(offered_);
  if (!note.has_adopt()) return;
  models_[note.model()] = {offered.first, offered.second.engine};
  by_name_[offered.first] = offered.second;
}

void Follower::ReportBroken(uint64_t model) {
  v1::Note note;
  note.set_model(model);
  note.set_broken(true);
  MutexLock lock(mu_);
  Tell(std::move(note));
}

void Follower::Close(const absl::Status& reason) {
  MutexLock lock(mu_);
  closed_ = reason;
  is_final_ = true;
}

Sharding Follower::ShardingOf(uint64_t model) {
  return {shard_,
          [weak = weak_from_this(), model](double squares, std::function<void(double)> resume) {
            const auto self = weak.lock();
            if (self == nullptr) return;
            MutexLock lock(self->mu_);
            if (!self->models_.contains(model)) return;
            self->norms_[model] = std::move(resume);
            v1::Note note;
            note.set_model(model);
            note.set_squares(squares);
            self->Tell(std::move(note));
          }};
}

absl::StatusOr<Share> Follower::Find(const std::string& name) const {
  MutexLock lock(mu_);
  GP_RETURN_IF_ERROR(closed_);
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? Share() : found->second;
}

std::map<std::string, Share> Follower::All() const {
  MutexLock lock(mu_);
  return by_name_;
}

size_t Follower::num_staged() const {
  MutexLock lock(mu_);
  return staged_.size();
}

void Follower::Tell(v1::Note note) {
  note.set_epoch(epoch_);
  send_(note);
}

void Follower::Begin(const CallId& call) {
  v1::Note note = NoteAbout(TicketOf(call));
  note.set_begun(true);
  MutexLock lock(mu_);
  Tell(std::move(note));
}

absl::Status Follower::Stage(const CallId& call, Part part) {
  v1::Note note = NoteAbout(TicketOf(call), part.share.identity);
  Encode(part.refusal, *note.mutable_receipt()->mutable_outcome());
  note.mutable_receipt()->set_digest(part.digest);
  if (part.push) {
    const PushSize& size = part.push->gradient.size;
    note.mutable_receipt()->set_squares(size.squares);
    note.mutable_receipt()->set_overflow(size.overflow);
    note.mutable_receipt()->set_overflow_unless_clipped(size.overflow_unless_clipped);
  }
  const auto kept = std::make_shared<Part>(std::move(part));
  MutexLock lock(mu_);
  GP_RETURN_IF_ERROR(closed_);
  if (!staged_.emplace(TicketOf(call), kept).second) {
    return absl::AbortedError("this attempt of the call is in progress already");
  }
  Tell(std::move(note));
  return absl::OkStatus();
}

void Follower::Withdraw(const CallId& call, bool was_staged) {
  MutexLock lock(mu_);
  if (was_staged && !staged_.contains(TicketOf(call))) return;
  v1::Note note = NoteAbout(TicketOf(call));
  note.set_withdrawn(true);
  Tell(std::move(note));
}

void Follower::Receive(const v1::Note& note) {
  if (note.has_close()) return ClosePart(note);
  if (note.has_adopt()) return SettleOffer(note);
  if (note.has_forget()) SettleOffer(note);
  if (note.has_flush() || note.has_save() || note.has_forget() || note.has_total_squares()) {
    return ChangeModel(note);
  }
  std::shared_ptr<Part> part;
  {
    MutexLock lock(mu_);
    // If it is not there, this process is newer than the note, and a new epoch is about to begin.
    const auto found = staged_.find(TicketOf(note));
    if (found == staged_.end()) return;
    part = found->second;
    // Nothing follows a read, and its answer need not be reported as a withdrawal.
    if (note.has_serve()) staged_.erase(found);
  }
  if (note.has_create() && part->creation) {
    return Create(note.model(), *std::exchange(part->creation, std::nullopt));
  }
  if (part->share.engine == nullptr) return;
  UsePart(note, *part);
  part->share.engine->strand().Drain();
}

void Follower::Create(uint64_t model, Part::Creation creation) {
  absl::StatusOr<Charge> footprint = Engine::ChargeFor(creation.spec, shard_, runtime_.budget);
  if (!footprint.ok()) {
    // There was room when the receipt was given, and it is too late to refuse.
    footprint = runtime_.budget.StoreNothing();
    const ModelSpec share =
        Placement(creation.spec, shard_.count).ShareOf(creation.spec, shard_.index);
    footprint->ForceResize(Parameters::FootprintOf(share).stored);
  }
  const auto engine =
      std::make_shared<Engine>(creation.spec, std::move(creation.pieces.value),
                               *std::move(footprint), ShardingOf(model), model, runtime_);
  MutexLock lock(mu_);
  models_[model] = {creation.name, engine};
  by_name_[creation.name] = {model, engine};
}

void Follower::UsePart(const v1::Note& note, Part& part) {
  Engine& engine = *part.share.engine;
  if (note.has_add() && part.push) {
    part.push->gradient.discount = note.add();
    for (const std::string& buffer : note.outdated()) part.push->gradient.gradients.erase(buffer);
    engine.Add({}, *part.push);
  }
  if (note.has_assign() && part.assignment) engine.Assign(std::move(part.assignment));
  if (note.has_edit() && part.edit) engine.Edit(std::move(part.edit));
  if (note.has_load() && part.state)
    engine.Load(std::move(part.state), part.state_step, note.model());
  if (note.has_serve() && part.serve) engine.WithStore(std::move(part.serve), part.bytes);
  part.push.reset();
  part.growth.Release();
}

void Follower::ClosePart(const v1::Note& note) {
  decltype(staged_)::node_type entry;
  {
    MutexLock lock(mu_);
    entry = staged_.extract(TicketOf(note));
  }
  if (entry.empty()) return;
  const Part& part = *entry.mapped();
  if (!note.close()) {
    return part.closed(
        Retryable(absl::UnavailableError("shard 0's part of the call did not come")));
  }
  if (part.share.engine == nullptr) return part.closed(absl::OkStatus());
  // Behind the call's work, so that no client can run further ahead of this shard than one call.
  part.share.engine->strand().Run([closed = part.closed] { closed(absl::OkStatus()); });
}

void Follower::ChangeModel(const v1::Note& note) {
  std::string name;
  std::shared_ptr<Engine> engine;
  std::function<void(double)> resume;
  {
    MutexLock lock(mu_);
    const auto found = models_.find(note.model());
    if (found == models_.end()) return;
    std::tie(name, engine) = found->second;
    if (note.has_total_squares() || note.has_forget()) {
      if (auto norm = norms_.extract(note.model())) resume = std::move(norm.mapped());
    }
    if (note.has_forget()) {
      models_.erase(found);
      // A new model may have taken the name already.
      const auto named = by_name_.find(name);
      if (named != by_name_.end() && named->second.engine == engine) by_name_.erase(named);
    }
  }
  if (note.flush().count() > 0) engine->Flush(note.flush().count(), UpdateOf(note.flush()));
  if (note.has_save()) on_save_(name, *engine);
  if (note.has_total_squares() && resume) resume(note.total_squares());
  if (note.has_forget()) engine->Abandon(absl::NotFoundError("it has been deleted"));
  engine->strand().Drain();
}

}  // namespace gradpool::cluster
