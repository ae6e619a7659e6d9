#include "model/log/coordinator.h"

#include <algorithm>
#include <type_traits>

namespace gradpool {

Coordinator::Coordinator(Job job, std::shared_ptr<ModelObserver> observer)
    : job(std::move(job)), observer_(std::move(observer)), replies_(this->job.now) {}

std::vector<Coordinator::Answer> Coordinator::Decide(Record& record) {
  record_ = &record;
  job.now = record.time;
  job.date = std::max(job.date, record.date);
  const auto decide = [&](const auto& input) -> absl::Status {
    using Result = decltype(input.Decide(*this));
    if constexpr (std::is_void_v<Result>) {
      input.Decide(*this);
    } else if constexpr (std::is_same_v<Result, absl::Status>) {
      return input.Decide(*this);
    } else {
      Result answer =
          Once([&] { return found().refusal.ok() ? input.Decide(*this) : found().refusal; });
      if (!answer.ok()) return answer.status();
      AnswerNow(*std::move(answer));
    }
    return absl::OkStatus();
  };
  if (absl::Status status = std::visit(decide, record.input); !status.ok())
    answers_.push_back({record.number, std::move(status)});
  ExpireRowsIfDue();
  record_ = nullptr;
  return std::exchange(answers_, {});
}

void Coordinator::Issue(Order order) {
  order.call = record_->call;
  order.record = record_->number;
  order.incarnation = job.incarnation;
  order.date = job.date;
  record_->orders.push_back(std::move(order));
}

void Coordinator::ExpireRowsIfDue() {
  if (!job.closed.ok()) return;
  if (job.tend_at <= job.now) {
    // Often enough that no row outstays its time by much, and no more.
    absl::Duration period = absl::InfiniteDuration();
    for (const auto& [name, table] : job.tables) {
      if (table.expire_after)
        period = std::min(
            period, std::clamp(*table.expire_after / 100, absl::Seconds(1), absl::Minutes(1)));
    }
    job.tend_at = job.now + period;
    if (period != absl::InfiniteDuration())
      Issue({.kind = Order::Kind::kTend, .tables = job.tables});
  }
  job.WakeBy(job.tend_at);
}

void Coordinator::AnswerNow(std::any value) {
  answers_.push_back({.record = record_->number, .value = std::move(value)});
}

void Coordinator::Serve(std::any value, Order::Kind kind) {
  answers_.push_back({.record = record_->number, .value = std::move(value), .is_served = true});
  Issue({kind});
}

void Coordinator::NoteUncopied(const input::Push& push) {
  if (!job.copies_pushes) return;
  job.uncopied.push_back(
      {record_->call, push.worker, push.weight, push.batches, job.awaited.contains(push.worker)});
}

void Coordinator::CopyPushes() {
  if (job.uncopied.empty()) return;
  Issue({Order::Kind::kCopy});
  job.uncopied.clear();
}

void Coordinator::ForgetCalls() {
  const std::vector<UncopiedPush> uncopied = std::exchange(job.uncopied, {});
  while (!reads_.empty()) Cancel(reads_.begin()->first);
  while (!idlers_.empty()) Cancel(idlers_.begin()->first);
  answers_.clear();
  for (const UncopiedPush& push : uncopied) {
    replies_.Remember(push.call, std::nullopt, job.now);
    job.Retract(push);
  }
}

void Coordinator::Advance() {
  if (!job.closed.ok()) return;
  Round& round = job.round;
  const Settings& settings = job.settings;
  const bool can_flush = round.count > 0 && !job.AwaitsAssign();
  job.ExpireLeases(can_flush ? std::max(round.first_gradient, round.began)
                             : absl::InfiniteFuture());
  if (round.is_first) round.start_quorum = StartQuorum(settings, round, job.roster, job.now);
  WakeIdlers();
  if (!can_flush) return;
  if (round.is_first && settings.start_wait) {
    // From then on, a worker that falls silent lowers the quorum.
    const absl::Time waited = round.first_gradient + *settings.start_wait;
    job.WakeBy(job.now < waited ? waited : job.now + settings.lease);
  }

  round.quorum_met = HasQuorum(settings, round, job.roster) ? std::min(round.quorum_met, job.now)
                                                            : absl::InfiniteFuture();
  if (job.AwaitsATail()) return;
  const absl::Time due = FlushTime(settings, round, job.roster);
  due <= job.now ? Flush() : job.WakeBy(due);
}

void Coordinator::Flush() {
  Round& round = job.round;
  if (!job.uncopied.empty()) {
    Issue({.kind = Order::Kind::kCopy, .is_whole_step = std::ssize(job.uncopied) == round.count});
    job.uncopied.clear();
  }
  Issue({.kind = Order::Kind::kFlush,
         .count = round.count,
         .update = {round.step, job.bulletin.hyperparameters(), job.settings.max_norm,
                    round.changes}});
  job.pace.Stepped(job.now);
  job.health.EndStep(round.step, job.roster, job.now);
  if (observer_)
    observer_->OnStep(round.step, round.count, round.began, round.first_gradient, job.now);
  round.is_first = false;
  job.BeginRound(round.step + 1);
  job.bulletin.EndStep();
  if (job.spec->optimizer) job.Publish(round.step);
  AnswerThoseReady();
}

void Coordinator::Park(Read read) {
  read.call = record_->call;
  replies_.Pin(read.call);
  if (IsReady(read)) return ServeRead(record_->number, std::move(read));
  reads_.emplace(record_->number, std::move(read));
}

bool Coordinator::IsReady(const Read& read) const {
  if (!job.closed.ok()) return true;
  if (read.what == Read::For::kGradient) return job.AwaitsAssign();
  // A load has dropped the step that counted the push, and that step will never be published.
  if (read.verdict && read.verdict->incarnation != job.incarnation) return true;
  return read.min_step <= job.published;
}

void Coordinator::ServeRead(uint64_t record, Read read) {
  replies_.Unpin(read.call, job.now);
  if (!job.closed.ok()) return answers_.push_back({record, job.closed});
  if (read.verdict && read.verdict->accepted) CopyPushes();
  job.roster.Told(read.worker, job.published, job.now);
  const bool knows_history = read.since.incarnation == job.incarnation;
  Tidings tidings = {
      job.bulletin.Since(knows_history ? std::optional(read.since.revision) : std::nullopt),
      std::move(read.verdict).value_or(PushVerdict())};
  tidings.verdict.accepted &= tidings.verdict.incarnation == job.incarnation;
  tidings.verdict.batches = job.DealAfterPush(read.worker, read.batches);
  tidings.news.epochs = job.ledger.counts();
  answers_.push_back({.record = record, .value = std::move(tidings), .is_served = true});
  record_->orders.push_back({Order::Kind::kServe, read.call, record});
}

void Coordinator::AnswerThoseReady() {
  for (auto next = reads_.begin(); next != reads_.end();) {
    if (!IsReady((next++)->second)) continue;
    auto ready = reads_.extract(std::prev(next));
    ServeRead(ready.key(), std::move(ready.mapped()));
  }
  WakeIdlers();
}

absl::Status Coordinator::Idle(const std::string& worker, IdleInput input) {
  Idler idler = {worker, std::move(input), job.now};
  GP_RETURN_IF_ERROR(job.CheckWorker(idler.worker));
  job.Hear(idler.worker);
  if (!TryToAnswer(record_->number, idler)) {
    job.roster.BeginWait(idler.worker);
    idlers_.emplace(record_->number, std::move(idler));
  }
  Advance();
  return absl::OkStatus();
}

bool Coordinator::TryToAnswer(uint64_t record, const Idler& idler) {
  const auto attempt = [&](const auto& input) {
    auto result = input.Try(job, idler.began);
    return Answer{.status = result.status(),
                  .value = result.ok() && *result ? std::any(**result) : std::any()};
  };
  Answer answer = job.closed.ok() ? std::visit(attempt, idler.input) : Answer{.status = job.closed};
  if (answer.status.ok() && !answer.value.has_value()) return false;
  answer.record = record;
  answers_.push_back(std::move(answer));
  return true;
}

void Coordinator::WakeIdlers() {
  for (auto next = idlers_.begin(); next != idlers_.end();) {
    const auto& [record, idler] = *next++;
    // The call of a worker that has died may outlast it, and must be given nothing.
    if (job.closed.ok() && job.now < job.roster.Find(idler.worker)->gone_until) continue;
    job.roster.Hear(idler.worker, job.now);
    if (!TryToAnswer(record, idler)) continue;
    job.roster.EndWait(idler.worker, job.published, job.now);
    idlers_.erase(std::prev(next));
  }
  if (!idlers_.empty()) job.WakeBy(job.ExpireReaders());
}

bool Coordinator::Cancel(WaitId wait) {
  if (const auto idler = idlers_.extract(wait)) {
    job.roster.EndWait(idler.mapped().worker, job.published, job.now);
    job.WakeBy(job.now);
  } else if (const auto read = reads_.extract(wait)) {
    replies_.Unpin(read.mapped().call, job.now);
    // A Step that times out is told that its push counts.
    if (read.mapped().verdict) CopyPushes();
  } else {
    return false;
  }
  answers_.push_back({wait, GivenUp()});
  return true;
}

std::string Coordinator::Explain(WaitId wait, absl::Time now) const {
  const auto idler = idlers_.find(wait);
  if (idler == idlers_.end()) return job.Explain(now);
  return std::visit([](const auto& input) { return input.Explain(); }, idler->second.input) + "; " +
         job.Explain(now);
}

void input::TakeOver::Decide(Coordinator& model) const {
  model.ForgetCalls();
  model.job.roster.ForgetConnections(model.job.now);
  model.job.is_gone = false;
  Reopen().Decide(model);
}

absl::StatusOr<bool> input::Cancel::Decide(Coordinator& model) const { return model.Cancel(wait); }

void input::Wake::Decide(Coordinator& model) const {
  model.job.wake_at = absl::InfiniteFuture();
  model.Advance();
}

}  // namespace gradpool
