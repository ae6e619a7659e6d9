#include "model/log/job.h"

#include <algorithm>
#include <utility>

#include "base/text/text.h"
#include "spec/hyperparameters.h"
#include "spec/validation.h"

namespace gradpool {

Job::Job(std::shared_ptr<const ModelSpec> spec, uint64_t incarnation, int64_t max_workers,
         absl::Time now)
    : spec(std::move(spec)),
      max_workers(max_workers),
      incarnation(incarnation),
      origin(incarnation),
      now(now),
      settings(this->spec->settings),
      starting_hyperparameters(HyperparametersOf(*this->spec)),
      bulletin(*this->spec),
      round{.is_first = true, .began = now, .start_quorum = settings.start_quorum},
      tables(this->spec->tables) {}

SavedModel Job::Save() const {
  return {.spec = CurrentSpec(),
          .job = {.has_stepped = !round.is_first,
                  .accepted = accepted,
                  .stale = stale,
                  .lease_holders = LeaseHolders(),
                  .claims = claims,
                  .data = ledger.state(),
                  .extras = bulletin.extras(),
                  .starting_hyperparameters = starting_hyperparameters,
                  .set_at = bulletin.set_at(),
                  .origin = origin,
                  .norms = health.norms.level()}};
}

void Job::Restore(SavedJob saved, int64_t step) {
  published = round.step = step;
  round.is_first = !saved.has_stepped;
  accepted = saved.accepted;
  stale = saved.stale;
  restored_holders = {saved.lease_holders.begin(), saved.lease_holders.end()};
  claims = std::move(saved.claims);
  ledger = Ledger(saved.data, step);
  bulletin.Reset(bulletin.hyperparameters(), std::move(saved.set_at), std::move(saved.extras));
  starting_hyperparameters = std::move(saved.starting_hyperparameters);
  origin = saved.origin;
  health.norms = NormWatch(saved.norms);
}

ModelSpec Job::CurrentSpec() const {
  ModelSpec current = *spec;
  current.settings = settings;
  current.tables = tables;
  PutHyperparameters(bulletin.hyperparameters(), current);
  return current;
}

ModelInfo Job::Describe(absl::Time at) const {
  ModelInfo info = {.spec = CurrentSpec()};
  info.step = published;
  info.steps_per_second = pace.StepsPerSecond(at);
  info.num_accumulated = round.count;
  info.accepted = accepted;
  info.stale = stale;
  info.waiting_for = Explain(at);
  info.workers = roster.Info(at);
  info.epochs = ledger.counts();
  health.Describe(roster, at, info);
  return info;
}

std::string Job::Explain(absl::Time at) const {
  if (AwaitsAssign()) {
    return absl::StrFormat(
        "step %d has its gradients and the model has no optimizer, so it waits for a caller to "
        "take and assign",
        published);
  }
  std::string text = ExplainRound(settings, round, roster, at);
  if (awaited.empty()) return text;
  return text + "; it also waits for the last batches of " +
         QuoteList({awaited.begin(), awaited.end()});
}

void Job::BeginRound(int64_t step) {
  // A job that only loads or assigns its weights has yet to gather its workers.
  round = {
      .step = step, .is_first = round.is_first, .began = now, .start_quorum = round.start_quorum};
  health.twins.EndStep();
  roster.BeginStep();
}

void Job::Publish(int64_t step) {
  published = step;
  ledger.Publish(step);
}

void Job::Retract(const UncopiedPush& push) {
  round.weight -= push.weight;
  round.quorum_met = absl::InfiniteFuture();
  if (--round.count == 0) {
    round.weight = 0;
    round.first_gradient = absl::InfiniteFuture();
  }
  --accepted;
  roster.Retract(push.worker);
  ledger.Uncount(push.worker, push.batches, round.step);
  if (push.was_awaited) awaited.insert(push.worker);
}

absl::Status Job::CheckRoomFor(const std::string& worker) const {
  const auto& known = roster.workers();
  const auto is_present = [&](const auto& entry) { return IsPresent(entry.first); };
  if (std::ssize(known) < max_workers || IsPresent(worker) ||
      std::ranges::count_if(known, is_present) < max_workers) {
    return absl::OkStatus();
  }
  return Failure(absl::StatusCode::kResourceExhausted,
                 "it has %d workers, which is the limit (--max-workers)", max_workers);
}

absl::Status Job::CheckWorker(const std::string& worker) const {
  GP_RETURN_IF_ERROR(ValidateName(worker, "a worker's name"));
  return CheckRoomFor(worker);
}

void Job::Hear(const std::string& worker) {
  if (worker.empty() || worker.size() > kMaxNameBytes || !CheckRoomFor(worker).ok()) return;
  roster.Prune(settings.lease, now);
  roster.Hear(worker, now);
}

std::vector<std::string> Job::LeaseHolders() const {
  std::vector<std::string> holders;
  for (const auto& [name, worker] : roster.workers()) {
    if (worker.holds_lease) holders.push_back(name);
  }
  return holders;
}

void Job::ExpireLeases(absl::Time waiting_since) {
  if (now >= restored_leases_end) {
    // Heartbeats are not enough: a holder may have left after the checkpoint, and still be
    // connected.
    for (const std::string& name : std::exchange(restored_holders, {})) {
      if (roster.Find(name) != nullptr) roster.EndLease(name);
    }
  }
  if (!restored_holders.empty()) WakeBy(restored_leases_end);
  WakeBy(roster.Expire(settings, waiting_since, now));
}

BatchGrant Job::Deal(const std::string& worker, const std::string& data,
                     const BatchRequest& request, bool is_out) {
  const int64_t workers = std::max(
      {roster.num_holders(), settings.quorum.value_or(1), round.is_first ? round.start_quorum : 1});
  return ledger.Open(data, request.dataset).Exchange(worker, request, workers, is_out, now);
}

BatchGrants Job::DealAfterPush(const std::string& worker, const BatchRequests& requests) {
  BatchGrants grants;
  // What a dead worker was given would be in nobody's hands until it was missed.
  if (requests.empty() || !IsPresent(worker)) return grants;
  for (const auto& [data, request] : requests) {
    if (!request.only_trained && ledger.Check(data, request).ok())
      grants[data] = Deal(worker, data, request, false);
  }
  return grants;
}

absl::Time Job::ExpireReaders() {
  const auto end_of = [&](const std::string& worker, absl::Time last_asked) {
    return std::min(roster.PresentUntil(worker, settings.lease, now),
                    last_asked + settings.max_idle);
  };
  return ledger.Expire(end_of, now);
}

bool Job::AwaitsATail() {
  std::erase_if(awaited, [&](const std::string& name) {
    const Worker* worker = roster.Find(name);
    return worker == nullptr || !worker->holds_lease;
  });
  return std::ranges::any_of(awaited, [&](const std::string& name) {
    const Worker& worker = *roster.Find(name);
    return worker.waits == 0 && (settings.repeat_pushes || !worker.pushed);
  });
}

}  // namespace gradpool
