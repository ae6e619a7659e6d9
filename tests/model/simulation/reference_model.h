// A model's rules, written as plainly as can be and sharing no code with model/. It keeps every
// push until its step ends, and looks at every tick whether anything is due.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "gradpool/spec.h"
#include "tests/model/simulation/answer.h"

namespace gradpool::simulation {

// Every call comes at a tick, and every duration in the settings is a whole number of them.
inline constexpr absl::Duration kTick = absl::Milliseconds(100);

// The variables are trained by SGD or by the caller, and the table by an SGD of its own.
inline const std::vector<std::string> kVariables = {"a", "b"};
inline const std::string kTable = "t";
inline constexpr double kFirstRate = 0.5;
inline constexpr double kTableRate = 0.25;

struct Push {
  enum class Flaw { kNone, kShape, kNan };

  std::string worker;
  uint64_t incarnation = 0;
  int64_t local_step = 0;
  double weight = 1;
  Values gradient;
  bool as_slices = false;
  std::optional<double> rate;
  Flaw flaw = Flaw::kNone;
};

struct Rules {
  Settings settings;
  bool has_optimizer = true;
  bool averages = true;
};

class ReferenceModel {
 public:
  // How long the automatic grace lasts is left open, within bounds. While it may be running,
  // `has_flushed` is asked what gradpool chose.
  ReferenceModel(History& history, const Rules& rules, Values values,
                 std::function<bool()> has_flushed);

  // The answer's count is the step that a caller of Step goes on with.
  Answer Admit(const Push& push, bool is_preview);
  Answer Assign(std::optional<int64_t> step, const Values& variables);
  Answer Load(int64_t step, const Values& values, uint64_t incarnation);
  Answer SetRate(double rate);
  Answer Reconfigure(const Settings& settings);
  Answer Leave(const std::string& worker);

  void Hear(const std::string& worker) { members_[worker].heard = now_; }
  void Connect(const std::string& worker, uint64_t connection);
  void Disconnect(const std::string& worker, uint64_t connection);

  // These set the wait's `expected` when it is due.
  void AwaitStep(WaitPtr wait, const Answer& verdict);
  void AwaitPull(WaitPtr wait, int64_t min_step);
  void AwaitGradient(WaitPtr wait);
  void Close(absl::StatusCode code);

  // Follows gradpool if it has ended a grace since the last tick.
  void BetweenTicks();
  // Skips all but the last tick, so nothing else may be due in them.
  void PassTicks(int64_t ticks);

  uint64_t incarnation() const { return incarnation_; }
  int64_t step() const { return published_; }
  bool HasPushed(const std::string& worker) const;
  Answer TableRows() const;
  Answer State() const { return {.step = published_, .values = values_}; }
  // The count, the waiters and the lease holders, in the form of DescribeProgress.
  std::string Progress() const;

 private:
  struct Member {
    bool holds_lease = false;
    absl::Duration heard;
    absl::Duration last_push;
    uint64_t connection = 0;
    absl::Duration barred_until;  // Its process has died, and its pushes take no lease.
  };

  struct Counted {
    Push push;
    double discount;
  };

  struct Parked {
    WaitPtr wait;
    std::function<std::optional<Answer>()> answer;
  };

  bool awaits_assign() const { return reduced_.has_value(); }
  int64_t filling() const { return published_ + (awaits_assign() ? 1 : 0); }
  std::set<std::string> Holders() const;
  int64_t Missing() const;
  bool HasQuorum() const;
  bool InAutomaticGrace() const;

  void Settle();
  void EndLeases();
  const char* ReasonToFlush();
  void Flush();
  void Publish(const Answer& gradient);
  void BeginRound();
  Answer Variables() const;
  void AnswerThoseDue();

  History& history_;
  Rules rules_;
  const std::function<bool()> has_flushed_;
  absl::Duration now_;

  uint64_t incarnation_ = 1;
  int64_t published_ = 0;
  int64_t published_count_ = 0;
  Values values_;
  double rate_ = kFirstRate;
  std::optional<Answer> reduced_;  // The gradient that waits for the caller's Assign.

  bool has_ever_flushed_ = false;
  std::vector<Counted> counted_;
  absl::Duration began_;
  absl::Duration first_gradient_;
  std::optional<absl::Duration> quorum_since_;

  std::map<std::string, Member> members_;
  std::vector<Parked> parked_;
};

std::string DescribeProgress(int64_t step, int64_t count, int64_t waiting,
                             const std::set<std::string>& holders);

}  // namespace gradpool::simulation
