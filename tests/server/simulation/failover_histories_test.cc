// Random histories of shards with standbys. Daemons are killed, frozen, cut from each other and
// from etcd, and hand over, between any two events of the protocol. etcd loses requests and
// answers, and takes proposals late. Workers retry as gradpool's client does, often at the wrong
// daemon.
//
// Push number k adds 2^k to every weight on every shard, so a weight spells out the pushes that it
// has had. Every answer must fit one sequence of steps that only grows.
#include <bit>
#include <set>

#include "base/text/log_options.h"
#include "client/splitter.h"
#include "tests/server/simulation/simulated_pairs.h"
#include "tests/support/matchers.h"
#include "wire/messages/messages.h"

namespace gradpool::simulation {
namespace {

class FailoverWorld {
 public:
  explicit FailoverWorld(History& history)
      : history_(history),
        shards_(static_cast<int>(history.Between(1, 2))),
        spec_(RandomSpec(history)),
        splitter_(spec_, shards_),
        pairs_(history, spec_, shards_) {}

  void Play() {
    using World = FailoverWorld;
    for (int i = 0; i < 1500 * shards_ && !history_.failed(); ++i) {
      history_.Act(*this, {{30, &World::BeginCall},
                           {200, &World::AdvanceCall},
                           {4, &World::GiveUpAttempt},
                           {350, &World::Do<&SimulatedPairs::RunMember>},
                           {250, &World::Do<&SimulatedPairs::DeliverLetter>},
                           {60, &World::Do<&SimulatedPairs::RunExecutor>},
                           {70, &World::Do<&SimulatedPairs::ServeEtcd>},
                           {30, &World::Do<&SimulatedPairs::PassTime>},
                           {5, &World::Do<&SimulatedPairs::LandLateProposal>},
                           {6, &World::Do<&SimulatedPairs::HealOne>},
                           {6, &World::Fault}});
    }
    if (!history_.failed()) Finish();
  }

 private:
  static constexpr int kQuorum = 2;
  static constexpr int kMostNumbers = 48;  // A float64 holds their bits, and those of Finish.
  static constexpr int64_t kSize = 4;
  static constexpr int64_t kRows = 6;
  static constexpr int64_t kBatches = 64;

  enum class Kind { kStep, kPush, kPull, kLookup, kClaim, kApply, kTake, kDescribe };

  struct Worker {
    CallId id;
    int64_t step = 0;
    std::optional<Kind> calling;
    int number = 0;  // Of the push, the gradient or the claim.
    bool needs_no_gradients = false;
    int64_t least_step = 0;  // The latest that any answer had shown when the call began.
    std::vector<std::shared_ptr<Stream>> streams;  // Of the attempt, in the order of the shards.
  };

  static Tensor Doubles(Shape shape, double value) {
    return Tensor::Full(DType::kFloat64, std::move(shape), value);
  }
  static Tensor Ids() { return Tensor::Vector<int64_t>({0, 1, 2, 3, 4, 5}); }
  static uint64_t BitOf(int number) { return uint64_t{1} << number; }
  // Every fourth push names the batch of the one before it.
  static int64_t BatchOf(int push) { return push % 4 == 3 ? push - 1 : push; }

  static ModelSpec RandomSpec(History& history) {
    ModelSpec spec = {
        .variables = {{"w", Doubles({kSize}, 0)}},
        .tables = {{"t", {.dim = 1, .dtype = DType::kFloat64, .init = Table::Init::kZeros}}},
        .optimizer = Sgd{.lr = 1},
        .reduction = Reduction::kSum,
        .deterministic = history.Percent(25),
        .settings = {.quorum = kQuorum}};
    if (history.Percent(50)) spec.settings.max_norm = 1e30;
    return spec;
  }

  template <void (SimulatedPairs::*kAction)()>
  void Do() {
    (pairs_.*kAction)();
  }

  void Fault() {
    history_.Act(pairs_, {{8, &SimulatedPairs::Kill},
                          {1, &SimulatedPairs::KillPrimaries},
                          {2, &SimulatedPairs::HandOver},
                          {2, &SimulatedPairs::Freeze},
                          {3, &SimulatedPairs::CutLink},
                          {2, &SimulatedPairs::CutFromEtcd}});
  }

  void Begin(Worker& worker, Kind kind) {
    if (worker.id.lane == 0) worker.id.lane = ++lanes_;
    worker = {{worker.id.lane, worker.id.sequence + 1}, worker.step, kind};
    worker.least_step = latest_step_;
    if (kind == Kind::kStep || kind == Kind::kPush) worker.number = pushes_++;
    if (kind == Kind::kApply) worker.number = applies_++;
    if (kind == Kind::kClaim) worker.number = static_cast<int>(history_.Between(0, 3));
    history_.Log(absl::StrFormat("lane %d begins a call of kind %d, number %d, at step %d",
                                 worker.id.lane, static_cast<int>(kind), worker.number,
                                 worker.step));
  }

  void BeginCall() {
    using enum Kind;
    Worker& worker = history_.OneOf(workers_);
    if (worker.calling || pushes_ == kMostNumbers || applies_ == kMostNumbers) return;
    std::vector<Kind> kinds = {kStep, kStep, kStep, kStep, kPush, kPull, kLookup, kClaim, kApply};
    // A second one that waited would leave too few workers for a step.
    if (std::ranges::count(workers_, std::optional(kTake), &Worker::calling) == 0)
      kinds.push_back(kTake);
    if (history_.Percent(60)) worker.step = latest_step_;
    Begin(worker, history_.OneOf(kinds));
  }

  void FillPush(const Worker& worker, int shard, v1::PushRequest& push,
                wire::PayloadWriter& payload) {
    push.set_name("m");
    push.set_worker(absl::StrCat("sender of ", worker.number));
    push.set_local_step(worker.step);
    const int64_t batch = BatchOf(worker.number);
    wire::Encode(BatchRequest{.dataset = {kBatches}, .trained = {{0, batch, batch + 1}}},
                 (*push.mutable_batches())["data"]);
    if (worker.needs_no_gradients) return;
    const double value = -std::ldexp(1, worker.number);
    const NamedGradients whole = {{"w", Doubles({kSize}, value)},
                                  {"t", IndexedSlices{Ids(), Doubles({kRows, 1}, value)}}};
    payload.Put(splitter_.Split(whole).value()[shard], *push.mutable_gradients());
  }

  std::shared_ptr<Stream> SendPart(const Worker& worker, int shard) {
    v1::AnyRequest request;
    wire::PayloadWriter payload;
    switch (worker.calling.value()) {
      case Kind::kStep:
        FillPush(worker, shard, *request.mutable_step()->mutable_push(), payload);
        break;
      case Kind::kPush:
        FillPush(worker, shard, *request.mutable_push(), payload);
        break;
      case Kind::kPull:
        request.mutable_pull()->set_name("m");
        break;
      case Kind::kLookup:
        request.mutable_lookup()->set_name("m");
        payload.Put(splitter_.SplitLookup({{"t", Ids()}})->ids[shard],
                    *request.mutable_lookup()->mutable_ids());
        break;
      case Kind::kClaim:
        request.mutable_claim()->set_name("m");
        request.mutable_claim()->set_key(std::to_string(worker.number));
        break;
      case Kind::kApply:
        request.mutable_apply()->set_name("a");
        request.mutable_apply()->set_local_step(INT64_MAX);
        payload.Put(Doubles({}, std::ldexp(1, worker.number)),
                    *request.mutable_apply()->mutable_gradient());
        break;
      case Kind::kTake:
        request.mutable_take()->set_name("a");
        request.mutable_take()->set_num_required(1);
        break;
      case Kind::kDescribe:
        request.mutable_describe_model()->set_name("m");
    }
    const int place = pairs_.PrimaryOf(shard) ^ (is_finishing_ || history_.Percent(80) ? 0 : 1);
    return pairs_.Send(place, worker.id, std::move(request), payload, history_.Percent(70));
  }

  // Does the next thing that gradpool's client would.
  void AdvanceCall() { Advance(history_.OneOf(workers_)); }
  void Advance(Worker& worker) {
    if (!worker.calling) return;
    auto& streams = worker.streams;
    for (const auto& stream : streams) {
      if (stream->is_cut()) return Retry(worker);
      if (!stream->answer() || stream->answer()->ok()) continue;
      const absl::Status status = stream->answer()->status();
      return IsRetryable(status) ? Retry(worker) : history_.Fail(status.ToString());
    }
    const size_t parts = *worker.calling <= Kind::kLookup ? shards_ : 1;
    if (!streams.empty() && streams[0]->answer() && !streams[0]->has_room()) {
      if (parts == 1 || worker.calling == Kind::kPush) return End(worker);
      CheckVerdict(worker, (**streams[0]->answer())->message.step().push());
      worker.needs_no_gradients = true;
      return Retry(worker);
    }
    if (streams.size() < parts && (streams.empty() || streams.back()->has_room())) {
      if (auto stream = SendPart(worker, static_cast<int>(streams.size())))
        streams.push_back(stream);
      return;
    }
    for (const auto& stream : streams) {
      if (is_finishing_ || history_.Percent(60)) stream->SendPayload();
    }
    const auto is_ok = [](const auto& stream) {
      return stream->answer() && stream->answer()->ok();
    };
    if (streams.size() == parts && std::ranges::all_of(streams, is_ok)) End(worker);
  }

  void Retry(Worker& worker) {
    // A daemon may be slow to notice that the old streams are gone. A take's are cut at once, as
    // the lane's next stream does it on a real one.
    for (const auto& stream : std::exchange(worker.streams, {})) {
      const bool lingers = worker.calling != Kind::kTake && history_.Percent(30);
      lingers ? forsaken_.push_back(stream) : stream->Cut();
    }
    ++worker.id.attempt;
  }

  void GiveUpAttempt() {
    if (!forsaken_.empty()) history_.OneOf(forsaken_)->Cut();
    Retry(history_.OneOf(workers_));
  }

  void End(Worker& worker) {
    const v1::AnyResponse& first = (**worker.streams[0]->answer())->message;
    if (first.has_push()) CheckVerdict(worker, first.push());
    if (first.has_step()) CheckVerdict(worker, first.step().push());
    if (first.has_step() || first.has_pull() || first.has_lookup()) CheckRead(worker);
    if (first.has_claim()) {
      winners_[worker.number] += first.claim().won() ? 1 : 0;
      history_.Expect(winners_[worker.number] <= 1, "a key has one winner");
    }
    if (first.has_apply()) history_.Expect(first.apply().accepted(), "a fresh gradient counts");
    if (first.has_take()) {
      const auto bits = static_cast<uint64_t>(
          test::Must(wire::PayloadReader().Get(first.take().gradient().dense())).item());
      history_.Expect((bits & taken_) == 0 && bits >> applies_ == 0, "a gradient is taken once");
      taken_ |= bits;
      if (worker.id.attempt > 0) history_.Reached("a retried take was served");
    }
    if (first.has_describe_model()) described_ = first.describe_model().info();
    Retry(worker);
    worker.calling.reset();
  }

  void CheckVerdict(const Worker& worker, const v1::PushResponse& verdict) {
    (verdict.accepted() ? accepted_ : stale_) |= BitOf(worker.number);
    history_.Expect((accepted_ & stale_) == 0, "a retry gets the first answer");
    if (verdict.accepted() && worker.id.attempt > 0)
      history_.Reached("a retried push was accepted");
  }

  void CheckRead(Worker& worker) {
    std::set<int64_t> steps;
    std::set<double> values;
    for (const auto& stream : worker.streams) {
      const v1::AnyResponse& any = (**stream->answer())->message;
      const v1::PullResponse& pull = any.has_step() ? any.step().pull() : any.pull();
      steps.insert(any.has_lookup() ? any.lookup().step() : pull.step());
      const NamedTensors read = test::Must(
          wire::PayloadReader().Get(any.has_lookup() ? any.lookup().rows() : pull.variables()));
      for (const auto& [name, tensor] : read) {
        for (const double value : tensor.ToDoubles()) values.insert(value);
      }
    }
    history_.Expect(steps.size() == 1 && values.size() == 1, "Untorn");
    const auto bits = static_cast<uint64_t>(*values.begin());
    const int64_t step = worker.step = *steps.begin();
    history_.Log(absl::StrFormat("lane %d reads %x at step %d", worker.id.lane, bits, step));
    history_.Expect(step >= worker.least_step, "no read is stale");
    history_.Expect(std::popcount(bits) == kQuorum * step && bits >> pushes_ == 0, "Once");
    for (const auto& [other_step, other_bits] : reads_) {
      const uint64_t earlier = other_step <= step ? other_bits : bits;
      history_.Expect((bits & other_bits) == earlier, "Survives: no step that was shown is undone");
    }
    reads_[step] = bits;
    latest_step_ = std::max(latest_step_, step);
    if (worker.calling == Kind::kStep && (accepted_ & BitOf(worker.number)) != 0)
      history_.Expect((bits & BitOf(worker.number)) != 0, "a step has the push that it accepted");
  }

  bool AdvanceAll() {
    for (int turn = 0; turn < 12; ++turn) {
      for (Worker& worker : workers_) Advance(worker);
      pairs_.Settle();
    }
    return std::ranges::none_of(workers_,
                                [](const Worker& one) { return one.calling.has_value(); });
  }

  void CallLast(Kind kind) {
    workers_.back().step = latest_step_;
    Begin(workers_.back(), kind);
    AdvanceAll();
    history_.Expect(!workers_.back().calling, "the cluster still answers");
  }

  void Finish() {
    is_finishing_ = true;
    for (const auto& stream : std::exchange(forsaken_, {})) stream->Cut();
    for (Worker& worker : workers_) Retry(worker);
    pairs_.Heal();
    workers_.emplace_back();
    AdvanceAll();
    CallLast(Kind::kApply);  // For a take that waits.
    CallLast(Kind::kApply);
    for (int more = 0; more < 4 && !history_.failed(); ++more) {
      CallLast(Kind::kPull);
      if (std::popcount(accepted_) == kQuorum * latest_step_ && AdvanceAll()) break;
      CallLast(Kind::kPush);
    }
    // What the standbys hold must be right too.
    pairs_.KillPrimaries();
    pairs_.Heal();
    if (history_.failed()) return;
    CallLast(Kind::kTake);
    history_.Expect(taken_ == BitOf(applies_) - 1, "Survives: every gradient is taken");
    CallLast(Kind::kPull);
    CallLast(Kind::kLookup);
    history_.Expect(reads_[latest_step_] == accepted_, "Survives: just what was accepted counts");
    for (const auto& [key, winners] : winners_) history_.Expect(winners == 1, "a key has a winner");

    CallLast(Kind::kDescribe);
    std::set<int64_t> batches;
    for (int push = 0; push < pushes_; ++push) {
      if ((accepted_ & BitOf(push)) != 0)
        history_.Expect(batches.insert(BatchOf(push)).second, "Counted");
    }
    history_.Expect(described_.accepted() == std::popcount(accepted_), "each push is counted once");
    if (accepted_ == 0 || history_.failed()) return;
    history_.Expect(described_.epochs().at("data").lacking() == kBatches - std::ssize(batches),
                    "the ledger has just the batches that were trained");
  }

  History& history_;
  const int shards_;
  const ModelSpec spec_;
  const client::Splitter splitter_;
  SimulatedPairs pairs_;
  std::vector<Worker> workers_{4};
  std::vector<std::shared_ptr<Stream>> forsaken_;
  bool is_finishing_ = false;
  uint64_t lanes_ = 0;
  int pushes_ = 0;
  int applies_ = 0;

  // What the answers have said.
  uint64_t accepted_ = 0;
  uint64_t stale_ = 0;
  uint64_t taken_ = 0;
  std::map<int64_t, uint64_t> reads_;  // By step.
  int64_t latest_step_ = 0;
  std::map<int, int> winners_;
  v1::ModelInfo described_;
};

TEST(Simulation, EveryAnswerSurvivesAnyFailover) {
  ConfigureLog({.level = LogLevel::kError});
  PlayHistories(
      300, [](History& history) { FailoverWorld(history).Play(); },
      {"a leader was replaced", "a follower was replaced", "a primary went on alone",
       "a primary that still lived was deposed", "a call reached a primary that had been deposed",
       "a proposal took effect late", "a standby was sent rows", "a retried push was accepted",
       "a retried take was served"});
  ConfigureLog({});
}

}  // namespace
}  // namespace gradpool::simulation
