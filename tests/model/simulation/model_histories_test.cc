// Plays random histories on a LoneModel and on the ReferenceModel, and compares them after every
// event.
#include <gtest/gtest.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "tests/model/simulation/network.h"
#include "tests/model/simulation/random_model.h"
#include "tests/model/simulation/slow_readers.h"
#include "tests/support/fake_runtime.h"

namespace gradpool::simulation {
namespace {

constexpr int kModelEvents = 120;
constexpr uint64_t kPushBytes = 1000;
constexpr uint64_t kVersionBytes = 2 * kRows * sizeof(double);

const std::vector<std::string> kSettingNames = {
    "quorum",        "backups", "min_quorum",    "start_quorum",
    "deadline",      "grace",   "max_staleness", "staleness_discount",
    "repeat_pushes", "lease",   "max_idle"};

Answer AnswerOf(const absl::StatusOr<std::optional<PushVerdict>>& result) {
  if (!result.ok()) return {result.status().code()};
  if (!*result) return {.undecided = true};
  const PushVerdict& verdict = **result;
  return {.accepted = verdict.accepted, .incarnation = verdict.incarnation, .step = verdict.step};
}

class ModelWorld {
 public:
  ModelWorld(History& history, const Rules& rules, const Values& values)
      : history_(history),
        has_optimizer_(rules.has_optimizer),
        model_(*LoneModel::Create(ToSpec(rules, values, history.Percent(20)), 1, fake_.runtime())),
        reference_(history, rules, values, [this] { return model_->Info().num_accumulated == 0; }) {
    for (int64_t lane = history.Between(2, 5); lane > 0; --lane) {
      Connect(workers_.emplace_back(absl::StrCat("w", lane), lane));
    }
  }

  void Play() {
    using W = ModelWorld;
    for (int event = 0; event < kModelEvents && !history_.failed(); ++event) {
      const int as_optimizer = has_optimizer_ ? 1 : 20;
      history_.Act(*this, {{130, &W::SendPush},
                           {25, &W::Retry},
                           {35, &W::DeliverLate},
                           {40, &W::Tick},
                           {1, &W::LongPause},
                           {12, &W::Pull},
                           {6, &W::Lookup},
                           {6, &W::ReadState},
                           {20, &W::RunExecutor},
                           {15, &W::ReadOn},
                           {10, &W::Cancel},
                           {4, &W::Leave},
                           {8, &W::ChangeHealth},
                           {2, &W::Load},
                           {2, &W::Reconfigure},
                           {3, &W::SetRate},
                           {as_optimizer, &W::TakeGradient},
                           {2 * as_optimizer, &W::Assign}});
      Check();
    }
    End();
  }

 private:
  struct Worker {
    enum class Health { kWell, kFrozen, kDead };

    std::string name;
    uint64_t lane;
    uint64_t connection = 0;
    Health health = Health::kWell;
  };

  // ---- Calls that change the model, and so pass through the network ----

  void SendPush() {
    const Worker* worker = &history_.OneOf(workers_);
    for (int tries = 0; tries < 2 && reference_.HasPushed(worker->name); ++tries) {
      worker = &history_.OneOf(workers_);
    }
    if (worker->health != Worker::Health::kWell) return;
    Push push = RandomPush(history_, worker->name, reference_);
    if (has_optimizer_ && history_.Percent(15)) push.rate = RandomRate();
    const bool waits = history_.Percent(60);
    network_.Call(worker->lane, (waits ? "step by " : "push by ") + ToString(push),
                  /*has_payload=*/true, [=, this, once = Once()](const Arrival& arrival) mutable {
                    OnPush(arrival, push, waits, once);
                  });
  }

  void OnPush(const Arrival& arrival, const Push& push, bool waits, Once& once) {
    PushRequest request = ToRequest(push, arrival.id, arrival.is_preview);
    if (!arrival.is_preview) request.reservation = fake_.budget->Hold(kPushBytes);
    const WaitPtr wait = waits ? NewWait(arrival.name) : nullptr;
    const Answer actual =
        waits ? Step(std::move(request), wait) : AnswerOf(model_->Push(std::move(request)));
    Answer expected = once.Expected(history_, arrival, actual,
                                    [&] { return reference_.Admit(push, arrival.is_preview); });
    if (waits && expected.code == absl::StatusCode::kOk && !expected.undecided) {
      reference_.AwaitStep(wait, expected);
      steps_[{arrival.id.lane, arrival.id.sequence}] = wait;
      expected = {};  // The verdict comes with the variables.
    }
    expected.count = 0;
    Compare(history_, actual, expected, arrival.name);
  }

  Answer Step(PushRequest request, const WaitPtr& wait) {
    const auto id =
        model_->Step(std::move(request), Record<StepReply>(wait, [this](StepReply& reply) {
                       Answer answer = Read(std::move(reply.reading));
                       answer.accepted = reply.verdict.accepted;
                       return answer;
                     }));
    if (!id.ok()) return {id.status().code()};
    wait->id = id->value_or(0);
    return {.undecided = !id->has_value()};
  }

  void Assign() {
    const Values values = RandomVariables(history_);
    std::optional<int64_t> step;
    if (history_.Percent(70)) step = reference_.step();
    Send(
        absl::StrCat("assign for step ", step ? absl::StrCat(*step) : "any", ToString(values)),
        [=, this](const CallId& id) {
          const auto assigned = model_->Assign(id, step, ToVariables(values));
          return Answer{.code = assigned.status().code(), .step = assigned.value_or(0)};
        },
        [=, this] { return reference_.Assign(step, values); });
  }

  void Load() {
    Values values = RandomVariables(history_);
    values.merge(RandomRows(history_, kTable, 100));
    const int64_t step = history_.Between(0, reference_.step() + 2);
    const uint64_t incarnation = ++last_incarnation_;
    Send(
        absl::StrCat("load step ", step, " as incarnation ", incarnation, ToString(values)),
        [=, this](const CallId& id) {
          const IndexedSlices rows = ToSlices(values, kTable);
          ModelState state = {.step = step, .variables = ToVariables(values)};
          state.tables[kTable] = {rows.indices, rows.values};
          return Answer{model_->Load(id, state, incarnation).code()};
        },
        [=, this] { return reference_.Load(step, values, incarnation); });
  }

  void Reconfigure() {
    const Settings settings = RandomSettings(history_);
    Send(
        "reconfigure " + ToString(settings),
        [=, this](const CallId& id) {
          return Answer{model_->Reconfigure(id, settings, kSettingNames).code()};
        },
        [=, this] { return reference_.Reconfigure(settings); });
  }

  void SetRate() {
    if (!has_optimizer_) return;
    const double rate = RandomRate();
    Send(
        absl::StrCat("set lr=", rate),
        [=, this](const CallId& id) {
          return Answer{model_->SetHyperparameters(id, {{"", {{"lr", rate}}}}).code()};
        },
        [=, this] { return reference_.SetRate(rate); });
  }

  void Leave() {
    const std::string name = history_.OneOf(workers_).name;
    Send(
        name + " leaves",
        [=, this](const CallId& id) { return Answer{model_->Leave(id, name).code()}; },
        [=, this] { return reference_.Leave(name); });
  }

  void Send(const std::string& text, const std::function<Answer(const CallId&)>& on_model,
            const std::function<Answer()>& on_reference) {
    network_.Call(history_.Between(8, 9), text, /*has_payload=*/false,
                  [=, this, once = Once()](const Arrival& arrival) mutable {
                    const Answer actual = on_model(arrival.id);
                    const Answer expected = once.Expected(history_, arrival, actual, on_reference);
                    Compare(history_, actual, expected, arrival.name);
                  });
  }

  void Retry() { network_.Retry(); }
  void DeliverLate() { network_.DeliverLate(); }
  double RandomRate() { return history_.Between(1, 8) / 8.0; }

  // ---- Reads ----

  void Pull() {
    const std::string worker = history_.Percent(50) ? history_.OneOf(workers_).name : "";
    const int64_t min_step = reference_.step() + history_.Between(-1, 2);
    const WaitPtr wait = BeginRead(absl::StrCat("pull of step ", min_step, " by '", worker, "'"));
    wait->id = model_->Pull(worker, min_step, Record<Reading>(wait, [this](Reading& reading) {
                              return Read(std::move(reading));
                            }));
    if (!worker.empty()) reference_.Hear(worker);
    reference_.AwaitPull(wait, min_step);
  }

  void TakeGradient() {
    const WaitPtr wait = BeginRead("take");
    wait->id = model_->TakeGradient(Record<StepGradient>(wait, [](StepGradient& taken) {
      Answer answer = {.step = taken.step, .count = taken.count};
      for (const auto& [name, gradient] : taken.gradients) {
        FillWithZeros(answer.values, name);
        AddTo(answer.values, name, gradient);
      }
      return answer;
    }));
    reference_.AwaitGradient(wait);
  }

  void Lookup() {
    const WaitPtr wait = BeginRead("lookup");
    wait->expected = reference_.TableRows();
    model_->Lookup({}, "", {{kTable, Tensor::Vector<int64_t>({0, 1, 2, 3})}}, history_.Percent(50),
                   Record<LookupResult>(wait, [](LookupResult& result) {
                     Answer answer = {.step = result.step};
                     AddTo(answer.values, kTable, result.rows[kTable]);
                     return answer;
                   }));
  }

  // This is work for the executor, so all later sums and answers wait for RunExecutor.
  void ReadState() {
    const WaitPtr wait = BeginRead("state");
    wait->expected = reference_.State();
    model_->State(Record<ModelState>(wait, [](ModelState& state) {
      Answer answer = {.step = state.step};
      for (const auto& [name, value] : state.variables) AddTo(answer.values, name, value);
      const TableRows& rows = state.tables[kTable];
      FillWithZeros(answer.values, kTable);
      AddTo(answer.values, kTable, IndexedSlices{rows.ids, rows.values});
      return answer;
    }));
  }

  Answer Read(Reading reading) {
    const Version& version = *reading.version;
    Answer answer = {
        .incarnation = version.incarnation, .step = version.step, .count = version.count};
    for (const auto& [name, value] : version.variables) AddTo(answer.values, name, value);
    if (history_.Percent(15)) readers_.Begin(std::move(reading), has_room_for_readers_);
    return answer;
  }

  void ReadOn() { readers_.ReadOn(); }

  void Cancel() {
    if (waits_.empty()) return;
    Wait& wait = *waits_[history_.Between(std::max<int64_t>(0, std::ssize(waits_) - 4),
                                          std::ssize(waits_) - 1)];
    if (wait.id == 0) return;
    history_.Log("cancel " + wait.name);
    history_.Expect(model_->Cancel(wait.id) == wait.is_parked(), "only a parked call is cancelled");
    if (!wait.is_parked()) return;
    history_.Reached("a wait is cancelled");
    wait.cancelled = true;
  }

  WaitPtr NewWait(const std::string& name) { return waits_.emplace_back(new Wait{name}); }

  WaitPtr BeginRead(const std::string& text) {
    WaitPtr wait = NewWait(absl::StrCat("read ", waits_.size(), " (", text, ")"));
    history_.Log(wait->name);
    return wait;
  }

  template <typename T>
  static LoneModel::Callback<T> Record(const WaitPtr& wait, const std::function<Answer(T&)>& read) {
    return [=](absl::StatusOr<T> result) {
      wait->answers.push_back(result.ok() ? read(*result) : Answer{result.status().code()});
    };
  }

  // ---- Workers and time ----

  void Connect(Worker& worker) {
    worker.health = Worker::Health::kWell;
    model_->Heartbeat(worker.name, ++worker.connection);
    reference_.Connect(worker.name, worker.connection);
  }

  void ChangeHealth() {
    Worker& worker = history_.OneOf(workers_);
    uint64_t closed = worker.connection;
    if (worker.health != Worker::Health::kWell) {
      history_.Log(worker.name + " comes back, and only then is its old connection seen to close");
      Connect(worker);
    } else if (history_.Percent(50)) {
      worker.health = Worker::Health::kFrozen;
      return history_.Log(worker.name + " freezes");
    } else {
      worker.health = Worker::Health::kDead;
      history_.Log(worker.name + " crashes");
    }
    model_->Disconnect(worker.name, closed);
    reference_.Disconnect(worker.name, closed);
  }

  void Tick() {
    for (const Worker& worker : workers_) {
      if (worker.health != Worker::Health::kWell) continue;
      model_->Heartbeat(worker.name, worker.connection);
      reference_.Hear(worker.name);
    }
    history_.Log("heartbeats, and a tick");
    PassTicks(1);
  }

  // Outlasts the server's memory of replies. Only the calls that it still holds stay in touch.
  void LongPause() {
    history_.Log("a long pause");
    for (int64_t tick = 0; tick < kLongestSettingTicks; ++tick) PassTicks(1);
    PassTicks(2 * kReplyRetention / kTick);
    network_.Forget([&](const CallId& id) {
      const auto step = steps_.find({id.lane, id.sequence});
      if (step == steps_.end() || !step->second->is_parked()) return false;
      history_.Reached("a step outwaits the reply cache");
      return true;
    });
  }

  void PassTicks(int64_t ticks) {
    fake_.clock.Advance(ticks * kTick - absl::Nanoseconds(1));
    reference_.BetweenTicks();
    fake_.clock.Advance(absl::Nanoseconds(1));
    reference_.PassTicks(ticks);
  }

  void RunExecutor() {
    if (fake_.executor.is_idle()) return;
    history_.Reached("the executor catches up");
    fake_.executor.RunAll();
  }

  // ---- Checks ----

  void Check() {
    const ModelInfo info = model_->Info();
    std::set<std::string> holders;
    for (const WorkerInfo& worker : info.workers) {
      if (worker.holds_lease) holders.insert(worker.name);
    }
    history_.ExpectSame(
        DescribeProgress(info.step, info.num_accumulated, info.num_waiting, holders),
        reference_.Progress(), "the model's progress");
    const bool at_rest = fake_.executor.is_idle();
    CheckAnswers(history_, waits_, at_rest);
    if (!at_rest) return;
    history_.Expect(fake_.budget->usage().in_flight <= readers_.size() * kVersionBytes,
                    "Bounded: at rest, only each reader's version is in flight");
  }

  void End() {
    history_.Log("the model is closed");
    model_->Close(absl::UnavailableError("closed"));
    reference_.Close(absl::StatusCode::kUnavailable);
    model_.reset();
    fake_.executor.RunAll();
    CheckAnswers(history_, waits_, /*at_rest=*/true);
    readers_.Clear();
    const MemoryBudget::Usage usage = fake_.budget->usage();
    history_.Expect(usage.stored + usage.in_flight == 0, "all memory is given back");
    history_.Expect(fake_.clock.num_timers() == 0, "no timer is left");
  }

  History& history_;
  const bool has_optimizer_;
  test::FakeRuntime fake_;
  std::shared_ptr<LoneModel> model_;
  ReferenceModel reference_;
  Network network_{history_};
  const bool has_room_for_readers_ = history_.Percent(50);
  const Charge lent_ = has_room_for_readers_ ? Charge() : fake_.LendAllBut(kVersionBytes);
  SlowReaders readers_{history_};
  std::vector<Worker> workers_;
  std::vector<WaitPtr> waits_;
  std::map<std::pair<uint64_t, uint64_t>, WaitPtr> steps_;  // The latest attempt at each call.
  uint64_t last_incarnation_ = 1;
};

TEST(Simulation, ModelsFollowTheirRulesInRandomHistories) {
  const auto play = [](History& history) {
    const Rules rules = {RandomSettings(history), history.Percent(75), history.Percent(80)};
    const Values values = RandomVariables(history);
    history.Log(absl::StrCat(ToString(rules.settings), " optimizer=", rules.has_optimizer,
                             " mean=", rules.averages, ToString(values)));
    ModelWorld(history, rules, values).Play();
  };
  PlayHistories(2000, play,
                {"a push is stale",
                 "a push is of another incarnation",
                 "an old gradient is admitted",
                 "a push is cut after its header",
                 "a call is repeated",
                 "an overtaken call is turned away",
                 "a wait is cancelled",
                 "a step has every holder",
                 "a step has its quorum",
                 "a step meets its deadline",
                 "a step ends its grace",
                 "a step ends its automatic grace",
                 "a step leaves its backups behind",
                 "a step outwaits the reply cache",
                 "all skip",
                 "a silent worker loses its lease",
                 "an idle worker loses its lease",
                 "the caller assigns",
                 "a load drops a step",
                 "a reader is overtaken",
                 "the executor catches up"});
}

}  // namespace
}  // namespace gradpool::simulation
