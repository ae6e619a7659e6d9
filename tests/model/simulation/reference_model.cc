#include "tests/model/simulation/reference_model.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"

namespace gradpool::simulation {
namespace {

using enum absl::StatusCode;

Values Select(Values values, bool table) {
  std::erase_if(values, [&](const auto& entry) { return (entry.first.first == kTable) != table; });
  return values;
}

}  // namespace

ReferenceModel::ReferenceModel(History& history, const Rules& rules, Values values,
                               std::function<bool()> has_flushed)
    : history_(history),
      rules_(rules),
      has_flushed_(std::move(has_flushed)),
      values_(std::move(values)) {
  FillWithZeros(values_, kTable);
}

Answer ReferenceModel::Admit(const Push& push, bool is_preview) {
  const Settings& settings = rules_.settings;
  const int64_t age = filling() - push.local_step;
  const bool fresh =
      push.incarnation == incarnation_ && age <= settings.max_staleness.value_or(age);
  if (fresh) {
    const bool reads_numbers = !is_preview && push.weight != 0;
    const bool flaw_shows =
        push.flaw == Push::Flaw::kShape || (push.flaw == Push::Flaw::kNan && reads_numbers);
    if (flaw_shows || push.local_step > published_) return {kInvalidArgument};
    if (HasPushed(push.worker) && !settings.repeat_pushes) return {kFailedPrecondition};
    if (is_preview) return {.undecided = true};

    const bool rate_is_chosen =
        std::ranges::any_of(counted_, [](const Counted& c) { return c.push.rate.has_value(); });
    if (push.rate && !rate_is_chosen) rate_ = *push.rate;
    if (counted_.empty()) first_gradient_ = now_;
    counted_.push_back({push, 1 / std::pow(1.0 + age, settings.staleness_discount)});
    if (age > 0) history_.Reached("an old gradient is admitted");
  } else {
    history_.Reached(push.incarnation == incarnation_ ? "a push is stale"
                                                      : "a push is of another incarnation");
  }

  Member& member = members_[push.worker];
  member.heard = member.last_push = now_;
  member.holds_lease = now_ >= member.barred_until;
  const int64_t goes_on_with = settings.repeat_pushes ? 0 : filling() + (fresh ? 1 : 0);
  Settle();
  return {.accepted = fresh, .incarnation = incarnation_, .step = filling(), .count = goes_on_with};
}

Answer ReferenceModel::Assign(std::optional<int64_t> step, const Values& variables) {
  if (rules_.has_optimizer) return {kFailedPrecondition};
  const bool allowed =
      awaits_assign() ? step.value_or(published_) == published_ : !step && counted_.empty();
  if (!allowed) return {kFailedPrecondition};
  history_.Reached("the caller assigns");
  for (const auto& [cell, value] : variables) values_[cell] = value;
  Publish(std::exchange(reduced_, std::nullopt).value_or(Answer()));
  began_ = now_;
  const int64_t assigned = published_;
  Settle();
  return {.step = assigned};
}

Answer ReferenceModel::Load(int64_t step, const Values& values, uint64_t incarnation) {
  if (!counted_.empty()) history_.Reached("a load drops a step");
  incarnation_ = incarnation;
  published_ = step;
  published_count_ = 0;
  values_ = values;
  reduced_.reset();
  BeginRound();
  Settle();
  return {};
}

Answer ReferenceModel::SetRate(double rate) {
  rate_ = rate;
  return {};
}

Answer ReferenceModel::Reconfigure(const Settings& settings) {
  rules_.settings = settings;
  Settle();
  return {};
}

Answer ReferenceModel::Leave(const std::string& worker) {
  members_[worker].holds_lease = false;
  Settle();
  return {};
}

void ReferenceModel::Connect(const std::string& worker, uint64_t connection) {
  Hear(worker);
  members_[worker].connection = connection;
  members_[worker].barred_until = {};
}

void ReferenceModel::Disconnect(const std::string& worker, uint64_t connection) {
  if (members_[worker].connection != connection) return;
  members_[worker].barred_until = now_ + rules_.settings.lease;
  Leave(worker);
}

void ReferenceModel::AwaitStep(WaitPtr wait, const Answer& verdict) {
  parked_.push_back({std::move(wait), [this, verdict]() -> std::optional<Answer> {
                       const bool dropped = incarnation_ != verdict.incarnation;
                       if (!dropped && published_ < verdict.count) return std::nullopt;
                       Answer answer = Variables();
                       answer.accepted = verdict.accepted && !dropped;
                       return answer;
                     }});
  AnswerThoseDue();
}

void ReferenceModel::AwaitPull(WaitPtr wait, int64_t min_step) {
  parked_.push_back({std::move(wait), [this, min_step] {
                       return published_ >= min_step ? std::optional(Variables()) : std::nullopt;
                     }});
  AnswerThoseDue();
}

void ReferenceModel::AwaitGradient(WaitPtr wait) {
  parked_.push_back({std::move(wait), [this]() -> std::optional<Answer> {
                       if (rules_.has_optimizer) return Answer{kFailedPrecondition};
                       std::optional<Answer> answer = reduced_;
                       if (answer) answer->values = Select(answer->values, /*table=*/false);
                       return answer;
                     }});
  AnswerThoseDue();
}

void ReferenceModel::Close(absl::StatusCode code) {
  for (const Parked& parked : std::exchange(parked_, {})) {
    if (parked.wait->is_parked()) parked.wait->expected = {code};
  }
}

void ReferenceModel::BetweenTicks() {
  if (!InAutomaticGrace() || !has_flushed_()) return;
  history_.Reached("a step ends its automatic grace");
  Flush();
  AnswerThoseDue();
}

void ReferenceModel::PassTicks(int64_t ticks) {
  now_ += ticks * kTick;
  Settle();
}

bool ReferenceModel::HasPushed(const std::string& worker) const {
  return std::ranges::any_of(counted_, [&](const Counted& c) { return c.push.worker == worker; });
}

std::set<std::string> ReferenceModel::Holders() const {
  std::set<std::string> holders;
  for (const auto& [name, member] : members_) {
    if (member.holds_lease) holders.insert(name);
  }
  return holders;
}

int64_t ReferenceModel::Missing() const {
  return std::ranges::count_if(members_, [&](const auto& member) {
    return member.second.holds_lease && !HasPushed(member.first);
  });
}

bool ReferenceModel::HasQuorum() const {
  const Settings& settings = rules_.settings;
  const int64_t count = std::ssize(counted_);
  if (settings.quorum) return count >= *settings.quorum;
  if (count < settings.min_quorum) return false;
  if (!has_ever_flushed_ && count < settings.start_quorum) return false;
  return (settings.repeat_pushes ? std::ssize(Holders()) - count : Missing()) <= settings.backups;
}

bool ReferenceModel::InAutomaticGrace() const {
  const Settings& settings = rules_.settings;
  return quorum_since_ && !settings.grace && !settings.quorum && settings.backups > 0 &&
         settings.max_staleness == 0;
}

void ReferenceModel::Settle() {
  EndLeases();
  AnswerThoseDue();
  if (const char* reason = ReasonToFlush()) {
    history_.Reached(reason);
    Flush();
    AnswerThoseDue();
  }
}

void ReferenceModel::EndLeases() {
  const bool step_waits = !counted_.empty() && !awaits_assign();
  for (auto& [name, member] : members_) {
    if (!member.holds_lease) continue;
    const absl::Duration idle = now_ - std::max({began_, first_gradient_, member.last_push});
    if (now_ - member.heard >= rules_.settings.lease) {
      history_.Reached("a silent worker loses its lease");
      member.holds_lease = false;
    } else if (step_waits && idle >= rules_.settings.max_idle && !HasPushed(name)) {
      history_.Reached("an idle worker loses its lease");
      member.holds_lease = false;
    }
  }
}

const char* ReferenceModel::ReasonToFlush() {
  const Settings& settings = rules_.settings;
  if (counted_.empty() || awaits_assign()) return nullptr;
  quorum_since_ = HasQuorum() ? std::optional(quorum_since_.value_or(now_)) : std::nullopt;

  if (quorum_since_) {
    const absl::Duration waited = now_ - *quorum_since_;
    if (Missing() == 0) return "a step has every holder";
    if (InAutomaticGrace()) {
      // Each worker may be waited for in turn, but for less than twice what the quorum needed.
      const absl::Duration each = 2 * (*quorum_since_ - began_ + kTick);
      if (waited > each * std::ssize(members_)) return "the automatic grace is overdue";
      if (has_flushed_()) return "a step leaves its backups behind";
    } else if (waited >= settings.grace.value_or(absl::ZeroDuration())) {
      return waited > absl::ZeroDuration() ? "a step ends its grace" : "a step has its quorum";
    }
  }
  const bool is_late = settings.deadline && now_ - first_gradient_ >= *settings.deadline;
  if (is_late && std::ssize(counted_) >= settings.min_quorum) return "a step meets its deadline";
  return nullptr;
}

void ReferenceModel::Flush() {
  Answer gradient = {.step = published_, .count = std::ssize(counted_)};
  double weight = 0;
  for (const Counted& counted : counted_) weight += counted.push.weight;
  if (weight == 0) history_.Reached("all skip");
  for (const auto& [push, discount] : counted_) {
    if (push.weight == 0) continue;
    for (const auto& [cell, value] : push.gradient) {
      FillWithZeros(gradient.values, cell.first);
      gradient.values[cell] += value * discount * push.weight / (rules_.averages ? weight : 1);
    }
  }
  has_ever_flushed_ = true;
  BeginRound();
  if (rules_.has_optimizer) return Publish(gradient);
  reduced_ = gradient;
}

void ReferenceModel::Publish(const Answer& gradient) {
  const double rate = rules_.has_optimizer ? rate_ : 0;
  for (const auto& [cell, value] : gradient.values) {
    values_[cell] -= value * (cell.first == kTable ? kTableRate : rate);
  }
  ++published_;
  published_count_ = gradient.count;
}

void ReferenceModel::BeginRound() {
  counted_.clear();
  began_ = now_;
  quorum_since_.reset();
}

Answer ReferenceModel::Variables() const {
  return {.incarnation = incarnation_,
          .step = published_,
          .count = published_count_,
          .values = Select(values_, /*table=*/false)};
}

Answer ReferenceModel::TableRows() const {
  return {.step = published_, .values = Select(values_, /*table=*/true)};
}

void ReferenceModel::AnswerThoseDue() {
  for (const Parked& parked : parked_) {
    if (parked.wait->is_parked()) parked.wait->expected = parked.answer();
  }
  std::erase_if(parked_, [](const Parked& parked) { return !parked.wait->is_parked(); });
}

std::string ReferenceModel::Progress() const {
  const auto waiting =
      std::ranges::count_if(parked_, [](const Parked& parked) { return parked.wait->is_parked(); });
  return DescribeProgress(published_, std::ssize(counted_), waiting, Holders());
}

std::string DescribeProgress(int64_t step, int64_t count, int64_t waiting,
                             const std::set<std::string>& holders) {
  std::string text =
      absl::StrCat("step ", step, ", ", count, " pushes, ", waiting, " waiting, leases:");
  for (const std::string& holder : holders) absl::StrAppend(&text, " ", holder);
  return text;
}

}  // namespace gradpool::simulation
