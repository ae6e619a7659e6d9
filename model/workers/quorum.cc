#include "model/workers/quorum.h"

#include <algorithm>
#include <cmath>
#include <string_view>
#include <tuple>
#include <vector>

#include "absl/strings/str_format.h"
#include "base/text/text.h"

namespace gradpool {
namespace {

// The automatic grace covers a worker that needs this many times as long as the quorum did. The
// margin above the 1.25 that is promised, and the slack, are for jitter.
constexpr double kSlowestCovered = 1.5;
constexpr absl::Duration kGraceSlack = absl::Milliseconds(2);
// A batch is worth beginning if so much of it is done before the others reach the target.
constexpr double kShareOfABatch = 0.75;
constexpr size_t kWorkersNamed = 4;

bool IsMissing(const Worker& worker) {
  return worker.holds_lease && !worker.pushed && worker.waits == 0;
}

// An idle worker has nothing to push, and counts as if it had skipped.
int64_t LessTheIdle(const Roster& roster, int64_t workers) {
  return std::max<int64_t>(1, workers - roster.num_idle());
}

int64_t Needed(const Settings& settings, const Round& round, const Roster& roster) {
  // Nobody is left who could make up the number.
  if (settings.repeat_pushes && roster.num_busy_holders() == 0 && roster.num_holders() > 0)
    return 1;
  if (settings.quorum) return LessTheIdle(roster, *settings.quorum);
  // The gradient of a worker that has since left still counts, but stands in for nobody.
  const int64_t all =
      settings.repeat_pushes ? roster.num_busy_holders() : round.count + roster.num_missing();
  return std::max(
      all - settings.backups,
      LessTheIdle(roster, std::max(settings.min_quorum, round.is_first ? round.start_quorum : 1)));
}

// Until when a missing worker is worth waiting for. Without this, a worker that is always a little
// behind would always be the one that is dropped, and its data would never be learned.
absl::Time ExpectedBy(const Worker& worker, const Round& round) {
  if (worker.working_on != round.step) return absl::InfinitePast();
  absl::Duration allowed = (round.quorum_met - round.began) * kSlowestCovered + kGraceSlack;
  absl::Duration fastest = absl::InfiniteDuration();
  absl::Duration slowest;
  for (const absl::Duration pace : worker.paces) {
    if (pace == absl::ZeroDuration()) continue;
    fastest = std::min(fastest, pace);
    slowest = std::max(slowest, pace);
  }
  if (slowest > absl::ZeroDuration()) {
    if (fastest > allowed) return absl::InfinitePast();
    // A pause of the whole job says nothing of how long this worker needs.
    allowed = std::min(allowed, 2 * slowest + kGraceSlack);
  }
  return worker.started + allowed;
}

absl::Time EndOfGrace(const Settings& settings, const Round& round, const Roster& roster) {
  // Where stale gradients are admitted, a late worker loses nothing.
  const bool automatic = !settings.quorum && settings.max_staleness == 0;
  absl::Time end = round.quorum_met;
  if (roster.num_missing() == 0) return end;
  if (settings.grace) return end + *settings.grace;
  if (!automatic || settings.backups == 0) return end;
  for (const auto& [name, worker] : roster.workers()) {
    if (IsMissing(worker)) end = std::max(end, ExpectedBy(worker, round));
  }
  return end;
}

void NameTheMissing(const Settings& settings, const Roster& roster, absl::Time now,
                    std::string& text) {
  std::vector<std::pair<const std::string*, const Worker*>> missing;
  for (const auto& [name, worker] : roster.workers()) {
    if (!worker.pushed && (worker.holds_lease || worker.accepted + worker.stale > 0))
      missing.emplace_back(&name, &worker);
  }
  // Holders first, the most silent of them first; then those who went most recently.
  std::ranges::sort(missing, {}, [&](const auto& entry) {
    const absl::Duration silence = now - entry.second->last_heard;
    const bool holds = entry.second->holds_lease;
    return std::tuple(!holds, holds ? -silence : silence, std::string_view(*entry.first));
  });
  for (size_t i = 0; i < std::min(missing.size(), kWorkersNamed); ++i) {
    const auto& [name, worker] = missing[i];
    const char* state = worker->waits > 0                              ? "is idle"
                        : worker->holds_lease                          ? "has not pushed"
                        : roster.IsPresent(*name, settings.lease, now) ? "has no lease"
                                                                       : "is gone";
    absl::StrAppendFormat(&text, "; %s %s, last heard %s ago", Quote(*name), state,
                          FormatSeconds(now - worker->last_heard));
  }
  if (missing.size() > kWorkersNamed) {
    absl::StrAppendFormat(&text, "; and %d more", missing.size() - kWorkersNamed);
  }
}

}  // namespace

int64_t StartQuorum(const Settings& settings, const Round& round, const Roster& roster,
                    absl::Time now) {
  if (settings.start_quorum == 1) return 1;
  int64_t members = 0;
  int64_t deserters = 0;
  for (const auto& [name, worker] : roster.workers()) {
    if (worker.pushed || (worker.is_member && roster.IsPresent(name, settings.lease, now))) {
      ++members;
    } else if (worker.has_deserted) {
      ++deserters;
    }
  }
  const bool has_waited = settings.start_wait && now >= round.first_gradient + *settings.start_wait;
  const int64_t expected = has_waited ? members - settings.backups
                                      : std::max(settings.start_quorum - deserters, members);
  return std::clamp<int64_t>(expected, 1, settings.start_quorum);
}

bool HasQuorum(const Settings& settings, const Round& round, const Roster& roster) {
  if (!settings.target_weight) return round.count >= Needed(settings, round, roster);
  const bool has_weight = round.weight >= *settings.target_weight;
  if (settings.repeat_pushes) return has_weight || roster.num_busy_holders() == 0;
  return round.count >= Needed(settings, round, roster) &&
         (has_weight || roster.num_missing() == 0);
}

// The step waits for every batch that is begun. So a slow worker is not sent to do another if the
// others would reach the target well before its end.
bool HasSummedEnough(const Worker& worker, double target, const Round& round, const Roster& roster,
                     absl::Time now) {
  const absl::Time soon = now + worker.sum.batch_time * kShareOfABatch;
  double weight = round.weight;
  for (const auto& [name, other] : roster.workers()) {
    if (&other != &worker && !IsMissing(other)) continue;
    const LocalSum& sum = other.sum;
    weight += sum.weight;
    if (&other == &worker || sum.is_closed || sum.batch_time <= absl::ZeroDuration()) continue;
    const absl::Time next = (sum.weight > 0 ? sum.reported : other.started) + sum.batch_time;
    // A worker that is long overdue has stopped for something else.
    if (next > soon || next + sum.batch_time < now) continue;
    weight += sum.batch_weight *
              (1 + std::floor(absl::FDivDuration(soon - std::max(next, now), sum.batch_time)));
  }
  return weight >= target;
}

absl::Time FlushTime(const Settings& settings, const Round& round, const Roster& roster) {
  absl::Time when = absl::InfiniteFuture();
  if (round.quorum_met != absl::InfiniteFuture()) when = EndOfGrace(settings, round, roster);
  if (settings.deadline && round.count >= LessTheIdle(roster, settings.min_quorum)) {
    when = std::min(when, round.first_gradient + *settings.deadline);
  }
  return when;
}

std::string ExplainRound(const Settings& settings, const Round& round, const Roster& roster,
                         absl::Time now) {
  const int64_t needed = Needed(settings, round, roster);
  std::string text =
      absl::StrFormat("step %d has %d of %d gradients", round.step, round.count, needed);
  if (settings.target_weight)
    absl::StrAppendFormat(&text, ", which weigh %g of %g", round.weight, *settings.target_weight);
  if (HasQuorum(settings, round, roster)) text += " and is in its grace period";
  NameTheMissing(settings, roster, now, text);

  const int64_t holders = roster.num_holders();
  if (round.count == 0 || holders >= needed || settings.repeat_pushes) return text;
  if (settings.quorum) {
    absl::StrAppendFormat(&text,
                          ". The quorum is fixed at %d and the lease holders number %d; quorum "
                          "\"live\" would go on with those who are there",
                          needed, holders);
  } else {
    const bool starting = round.is_first && round.start_quorum >= settings.min_quorum;
    absl::StrAppendFormat(&text, ". %s is %d and the lease holders number %d",
                          starting ? "start_quorum" : "min_quorum", needed, holders);
  }
  return text;
}

}  // namespace gradpool
