#include "server/failover/follow.h"

#include <utility>

#include "base/text/log.h"
#include "server/cluster/follower.h"

namespace gradpool::failover {

void Follow::Receive(const Contact& from, Letter letter) {
  if (const auto* survey = std::get_if<letter::Survey>(&letter)) return OnSurvey(from, *survey);
  if (from != leader_) return;
  if (auto* shared = std::get_if<letter::Shared>(&letter)) {
    if (shared->generation == generation_) OnEntry(std::move(shared->entry));
  } else if (const auto* confirmed = std::get_if<letter::Confirmed>(&letter)) {
    if (confirmed->generation == generation_) journal_.Confirm(confirmed->index);
  } else if (const auto* note = std::get_if<letter::Note>(&letter)) {
    if (v1::Note parsed; parsed.ParseFromString(note->bytes)) events_.on_note(parsed);
  }
}

void Follow::OnSurvey(const Contact& from, const letter::Survey& survey) {
  if (survey.generation <= generation_) return;
  if (survey.shard_count != desk_.daemon.shard.count) {
    return Log(LogLevel::kError,
               absl::StrFormat("shard 0 at %s has --shard-count %d, and this daemon has %d",
                               from.address, survey.shard_count, desk_.daemon.shard.count));
  }
  leader_ = from;
  generation_ = survey.generation;
  has_cut_ = false;
  desk_.daemon.follower->BeginGeneration(generation_, FailingOver());
  desk_.courier.Send(
      leader_, letter::Surveyed{generation_, replica_.lineage, journal_.held(), journal_.last()});
  events_.on_generation(generation_);
}

void Follow::OnEntry(Entry entry) {
  const auto pending = std::make_shared<Pending>(std::move(entry));
  if (pending->entry.index != 0) journal_.Append(pending);
  if (std::holds_alternative<Entry::Decided>(pending->entry.what)) return OnDecided(pending);
  if (std::holds_alternative<Entry::Created>(pending->entry.what)) return OnCreated(pending);
  if (!std::holds_alternative<Entry::Cut>(pending->entry.what)) return;
  has_cut_ = true;
  replica_.Revive([this](const server::Registry::Entries& entries) {
    server::Objects models;
    for (const auto& [name, entry] : entries) models.emplace(name, entry.hosted);
    desk_.daemon.follower->Open(generation_, models);
  });
}

void Follow::OnDecided(const std::shared_ptr<Pending>& pending) {
  cluster::Follower& follower = *desk_.daemon.follower;
  const auto& decided = std::get<Entry::Decided>(pending->entry.what);
  const std::shared_ptr<HostedModel> model = follower.Find(decided.model);
  if (model == nullptr) return;
  for (const Order& order : decided.record.orders) {
    if (order.kind == Order::Kind::kForget) follower.Forget(decided.model);
    pending->parts.push_back(follower.PartFor(decided.model, order));
  }
  const std::vector<std::shared_ptr<Part>> parts = pending->parts;
  journal_.Prepare(pending, model->engine());
  for (const std::shared_ptr<Part>& part : parts) {
    if (part) part->growth.Release();
  }
}

void Follow::OnCreated(const std::shared_ptr<Pending>& pending) {
  cluster::Follower& follower = *desk_.daemon.follower;
  auto& [image, is_from_checkpoint, inheritance] = std::get<Entry::Created>(pending->entry.what);
  is_from_checkpoint ? follower.Adopt(image.identity)
                     : follower.Create(image.identity, image.creator);
  const std::shared_ptr<HostedModel> model = follower.Find(image.identity);
  if (model == nullptr) return;
  image.what.emplace<ModelImage>();
  journal_.PrepareCreation(pending, model->shared_engine());
}

void Follow::Advance() {
  if (!has_cut_) return;
  if (journal_.secured() > told_secured_)
    desk_.courier.Send(leader_, letter::Secured{generation_, told_secured_ = journal_.secured()});
  for (const auto& [model, squares] : replica_.TakeSquares())
    desk_.courier.Send(leader_, letter::Squares{generation_, model, squares});
}

void Follow::Tell(const v1::Note& note) const {
  if (leader_.id != 0) desk_.courier.Send(leader_, letter::Note{note.SerializeAsString()});
}

}  // namespace gradpool::failover
