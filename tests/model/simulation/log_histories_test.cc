// A model is its log. Random calls of every kind are made on one model, and its records are then
// applied to a fresh one, whose clock stands still.
#include <gtest/gtest.h>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tests/model/simulation/history.h"
#include "tests/support/fake_runtime.h"
#include "tests/support/lone_model.h"
#include "tests/support/pending.h"

namespace gradpool::simulation {
namespace {

using test::Must;

constexpr int kLoggedWorkers = 4;
constexpr Dataset kLoggedData = {.size = 40, .batch_size = 2};

std::string Bits(const NamedTensors& tensors) {
  return absl::StrJoin(tensors, " ", [](std::string* out, const auto& entry) {
    const auto* data = reinterpret_cast<const char*>(entry.second.data());
    absl::StrAppend(out, entry.first, "=",
                    absl::BytesToHexString({data, entry.second.byte_size()}));
  });
}

std::string Listed(const std::vector<Span>& spans) {
  return absl::StrJoin(spans, ",", [](std::string* out, const Span& span) {
    absl::StrAppend(out, span.epoch, ":", span.begin, "-", span.end);
  });
}

std::string Listed(const std::vector<Order>& orders) {
  return absl::StrJoin(orders, ";", [](std::string* out, const Order& order) {
    absl::StrAppendFormat(out, "%d of %d x%a n%d", static_cast<int>(order.kind), order.record,
                          order.discount, order.count);
  });
}

// A model, its world, and what its callers have heard.
struct Replica : test::FakeRuntime {
  explicit Replica(const ModelSpec& spec)
      : model(Must(LoneModel::Create(spec, 1, runtime(), &log))) {}

  template <typename T, typename Say>
  LoneModel::Callback<T> Hearing(const std::string& call, Say say) {
    return [this, call, say](absl::StatusOr<T> answer) {
      absl::StrAppend(&heard[call], answer.ok() ? say(*answer) : answer.status().ToString(), "\n");
    };
  }

  template <typename T>
  void Hear(const std::string& call, const absl::StatusOr<T>& answer) {
    Hearing<T>(call, [](const T& value) { return absl::StrCat(value); })(answer);
  }

  // All of its state that can be seen from outside, and the holdings in its ledger.
  std::string Describe() {
    test::Pending<ModelState> pending;
    model->State(pending.Callback());
    executor.RunAll();
    const ModelState& state = pending.value();
    const ModelInfo info = model->Info();
    std::string text = absl::StrCat(
        "step ", state.step, " of ", model->incarnation(), ", ", info.accepted, "+", info.stale,
        ", ", info.num_waiting, " wait: ", info.waiting_for, "\n", Bits(state.variables), "\nlr ",
        state.hyperparameters.at("").at("lr"), " backups ", info.spec.settings.backups, "\nclaims ",
        absl::StrJoin(state.claims, " ", absl::PairFormatter("@")));
    for (const auto& [name, slots] : state.optimizer_state)
      absl::StrAppend(&text, "\n", Bits(slots));
    for (const auto& [name, rows] : state.tables)
      absl::StrAppend(&text, "\n", Bits({{"ids", rows.ids}, {name, rows.values}}),
                      Bits(rows.state));
    for (const WorkerInfo& worker : info.workers) {
      absl::StrAppend(&text, "\n", worker.name, worker.holds_lease ? " holds " : " lost ",
                      worker.accepted, "+", worker.stale, " late ",
                      absl::FormatDuration(worker.lateness));
    }
    Ledger ledger = model->hosted().Inspect(&Job::ledger);
    const Book& book = ledger.Open("data", kLoggedData);
    absl::StrAppend(&text, "\nlacking ", Listed(book.state().lacking));
    for (const auto& [name, reader] : book.readers())
      absl::StrAppend(&text, "\n", name, " has ", Listed(reader.queued.spans()));
    return text;
  }

  std::vector<LoneModel::Logged> log;
  std::map<std::string, std::string> heard;  // By call.
  std::shared_ptr<LoneModel> model;
};

class LoggedWorld {
 public:
  explicit LoggedWorld(History& history)
      : history_(history),
        spec_{.variables = {{"w", Tensor::Zeros(DType::kFloat32, {5})}},
              .tables = {{"t", {.dim = 2}}},
              .optimizer = Adam{.lr = 0.1},
              .settings = {.backups = history.Between(0, 1),
                           .deadline = absl::Seconds(history.Between(1, 20)),
                           .max_staleness = history.Between(0, 2),
                           .staleness_discount = 0.5}},
        first_(spec_) {}

  void Play() {
    for (int i = 0; i < 150; ++i) Act();
    Replica& second = second_.emplace(spec_);
    for (const LoneModel::Logged& logged : first_.log) {
      second.model->Replay(logged);
      history_.ExpectSame(Listed(second.log.back().record.orders), Listed(logged.record.orders),
                          "a record's orders");
      if (std::holds_alternative<input::Wake>(logged.record.input) && !logged.record.orders.empty())
        history_.Reached("time alone ended a step");
    }
    history_.Expect(second.clock.num_timers() == 0, "a replica sets no timer");
    second.clock.Advance(first_.clock.Now() - second.clock.Now());
    history_.ExpectSame(second.Describe(), first_.Describe(), "the replayed state");

    // What is not seen from outside, such as the remembered replies, shows in what happens next.
    // Only the first model still has the callers that were waiting.
    const int last_before = calls_;
    for (auto& [lane, call] : latest_) Retry(call);
    for (int i = 0; i < 50; ++i) Act();
    history_.ExpectSame(second.Describe(), first_.Describe(), "the state after more calls");
    for (const auto& [call, heard] : first_.heard) {
      if (std::stoi(call) > last_before) history_.ExpectSame(second.heard[call], heard, call);
    }
  }

 private:
  // Makes one attempt, whose answer is heard under `name`.
  using Make = std::function<void(Replica&, const CallId&, const std::string& name)>;
  struct Made {
    CallId id;
    Make make;
  };

  void Act() {
    using W = LoggedWorld;
    history_.Act(*this, {{40, &W::Push},
                         {15, &W::TakeBatches},
                         {8, &W::Lookup},
                         {6, &W::Claim},
                         {6, &W::DoTask},
                         {6, &W::Manage},
                         {8, &W::RetryOne},
                         {6, &W::Connect},
                         {10, &W::PassTime}});
  }

  void OnBoth(const std::function<void(Replica&)>& act) {
    act(first_);
    if (second_) act(*second_);
  }

  void Attempt(const Made& call) {
    const std::string name = absl::StrCat(++calls_, " on lane ", call.id.lane);
    OnBoth([&](Replica& replica) { call.make(replica, call.id, name); });
  }

  void Call(uint64_t lane, Make make) {
    Made& call = latest_[lane];
    call = {{lane, call.id.sequence + 1}, std::move(make)};
    Attempt(call);
  }

  void Retry(Made& call) {
    const int64_t accepted = first_.model->Info().accepted;
    ++call.id.attempt;
    Attempt(call);
    history_.Expect(first_.model->Info().accepted == accepted, "Once");
    if (second_) history_.Reached("a replica was asked again");
  }

  void RetryOne() {
    if (const auto call = latest_.find(SomeLane()); call != latest_.end()) Retry(call->second);
  }

  uint64_t SomeLane() { return history_.Between(1, kLoggedWorkers); }
  std::string SomeKey() { return absl::StrCat("key ", history_.Between(0, 9)); }
  Tensor SomeId() { return Tensor::Vector<int64_t>({history_.Between(0, 30)}); }
  double SomeValue() { return static_cast<double>(history_.Between(-99, 99)) / 7; }

  void Push() {
    const uint64_t lane = SomeLane();
    const NamedGradients gradients = {
        {"w", Tensor::Full(DType::kFloat32, {5}, history_.Percent(5) ? NAN : SomeValue())},
        {"t", IndexedSlices{SomeId(), Tensor::Full(DType::kFloat32, {1, 2}, SomeValue())}}};
    const int64_t begin = 2 * history_.Between(0, 19);
    const BatchRequest batches = {
        .dataset = kLoggedData, .trained = {{0, begin, begin + 2}}, .wanted = 1};
    const Stamp stamp = {first_.model->incarnation(),
                         first_.model->step() - history_.Between(0, 1)};
    Call(lane, [=](Replica& replica, const CallId& id, const std::string& name) {
      const auto say = [](const StepReply& reply) {
        return absl::StrCat(reply.verdict.accepted, " at ", reply.verdict.step, " ",
                            Bits(reply.reading.version->variables));
      };
      const auto wait = replica.model->Step({.call = id,
                                             .stamp = stamp,
                                             .bundle = {absl::StrCat("w", lane), gradients},
                                             .batches = {{"data", batches}}},
                                            replica.Hearing<StepReply>(name, say));
      replica.heard[name] += wait.status().ToString();
    });
  }

  void TakeBatches() {
    const input::TakeBatches take = {absl::StrCat("w", SomeLane()),
                                     "data",
                                     {.dataset = kLoggedData, .wanted = history_.Between(1, 20)}};
    const bool gives_up = history_.Percent(50);
    Attempt({{}, [=](Replica& replica, const CallId&, const std::string& name) {
               const auto say = [](const TakenBatches& taken) {
                 return Listed(taken.grant.queued);
               };
               const WaitId wait =
                   replica.model->TakeBatches(take, replica.Hearing<TakenBatches>(name, say));
               if (gives_up) replica.model->Cancel(wait);
             }});
  }

  void Lookup() {
    Call(SomeLane(), [ids = SomeId()](Replica& replica, const CallId& id, const std::string& name) {
      const auto say = [](const LookupResult& found) { return Bits(found.rows); };
      replica.model->Lookup(id, "", {{"t", ids}}, true, replica.Hearing<LookupResult>(name, say));
    });
  }

  void Claim() {
    const uint64_t lane = SomeLane();
    const bool is_part = history_.Percent(50);
    Call(lane, [=, key = SomeKey()](Replica& replica, const CallId& id, const std::string& name) {
      if (!is_part) return replica.Hear(name, replica.model->Claim(id, key));
      const auto say = [](const PartClaim& claim) { return absl::StrCat(claim.part.value_or(-1)); };
      replica.Hearing<PartClaim>(
          name, say)(replica.model->ClaimPart(id, absl::StrCat("w", lane), {"files", 30}));
    });
  }

  void DoTask() {
    const uint64_t lane = SomeLane();
    const bool ends = history_.Percent(40);
    Call(lane, [=, key = SomeKey()](Replica& replica, const CallId& id, const std::string& name) {
      const std::string worker = absl::StrCat("w", lane);
      if (ends)
        return void(replica.heard[name] = replica.model->EndTask(id, {worker, key}).ToString());
      const auto say = [](const TaskClaim& claim) { return absl::StrCat(claim.won); };
      replica.model->BeginTask({worker, key}, replica.Hearing<TaskClaim>(name, say));
    });
  }

  void Manage() {
    const uint64_t lane = SomeLane();
    const int64_t kind = history_.Between(0, 4);
    const int64_t number = history_.Between(0, 2);
    const NamedTensors values = {{"w", Tensor::Full(DType::kFloat32, {5}, SomeValue())}};
    const ModelState state = {
        .step = number,
        .variables = values,
        .tables = {{"t", {SomeId(), Tensor::Full(DType::kFloat32, {1, 2}, SomeValue())}}}};
    if (kind == 0) history_.Reached("a load");
    Call(lane, [=, incarnation = calls_ + 2](Replica& replica, const CallId& id,
                                             const std::string& name) {
      LoneModel& model = *replica.model;
      const auto make = [&] {
        if (kind == 0) return model.Load(id, state, incarnation);
        if (kind == 1) return model.Edit(id, values).status();
        if (kind == 2) return model.Reconfigure(id, {.backups = number}, {"backups"});
        if (kind == 3) return model.SetHyperparameters(id, {{"", {{"lr", 0.3 * number}}}});
        return model.Leave(id, absl::StrCat("w", lane));
      };
      replica.heard[name] = make().ToString();
    });
  }

  void Connect() {
    const std::string worker = absl::StrCat("w", SomeLane());
    const bool stays = history_.Percent(70);
    OnBoth([&](Replica& replica) {
      stays ? replica.model->Heartbeat(worker, 1) : replica.model->Disconnect(worker, 1);
    });
  }

  void PassTime() {
    const absl::Duration pause = absl::Milliseconds(history_.Between(1, 4000));
    OnBoth([&](Replica& replica) {
      replica.executor.RunAll();
      replica.clock.Advance(pause);
    });
  }

  History& history_;
  const ModelSpec spec_;
  Replica first_;
  std::optional<Replica> second_;
  std::map<uint64_t, Made> latest_;  // By lane.
  int calls_ = 0;
};

TEST(Simulation, AReplayedLogGivesTheSameModel) {
  PlayHistories(300, [](History& history) { LoggedWorld(history).Play(); },
                {"time alone ended a step", "a replica was asked again", "a load"});
}

}  // namespace
}  // namespace gradpool::simulation
