// Random histories of a cluster: the real handlers, leader, followers and models, with no gRPC and
// no threads. Parts and notes arrive in any order, streams are cut, workers freeze or die, and
// shards crash.
//
// Push number k adds 2^k to every weight on every shard. A weight therefore spells out the pushes
// that it has had: one that is lost, doubled or torn shows.
#include <bit>
#include <set>

#include "client/splitter.h"
#include "tests/server/simulation/simulated_cluster.h"
#include "tests/support/matchers.h"
#include "wire/messages/any_request.h"
#include "wire/messages/messages.h"

namespace gradpool::simulation {
namespace {

using test::Must;

constexpr int kShards = SimulatedCluster::kShards;
constexpr int kQuorum = 2;
constexpr int kWorkers = 4;
constexpr int kMostPushes = 50;  // A float64 holds their bits exactly.
constexpr int64_t kSize = 6;
constexpr int64_t kRows = 12;  // Enough that every shard has some.

Tensor Doubles(Shape shape, double value) {
  return Tensor::Full(DType::kFloat64, std::move(shape), value);
}

Tensor AllIds() {
  std::vector<int64_t> ids(kRows);
  for (int64_t id = 0; id < kRows; ++id) ids[id] = id;
  return Tensor::Vector(ids);
}

ModelSpec SpecOf(bool clips) {
  ModelSpec spec = {
      .variables = {{"w", Doubles({kSize}, 0)}},
      .tables = {{"t", {.dim = 1, .dtype = DType::kFloat64, .init = Table::Init::kZeros}}},
      .optimizer = Sgd{.lr = 1},
      .reduction = Reduction::kSum,
      .settings = {.quorum = kQuorum}};
  // It never bites, but every step must wait for the norm.
  if (clips) spec.settings.max_norm = 1e30;
  return spec;
}

class World {
 public:
  explicit World(History& history)
      : history_(history),
        spec_(SpecOf(history.Percent(50))),
        splitter_(spec_, kShards),
        cluster_(history, spec_) {}

  void Play() {
    for (int i = 0; i < 3000 && !history_.failed(); ++i) {
      history_.Act(*this, {{50, &World::BeginCall},
                           {200, &World::AdvanceCall},
                           {350, &World::Deliver},
                           {40, &World::Compute},
                           {4, &World::CutStream},
                           {1, &World::FreezeWorker},
                           {1, &World::PassTime},
                           {3, &World::Checkpoint},
                           {1, &World::Crash}});
    }
    Finish();
  }

 private:
  struct Worker {
    CallId id;
    uint64_t incarnation = 0;
    int64_t step = 0;
    bool is_calling = false;
    std::vector<NamedGradients> gradients;
    std::optional<int> push;  // Its number, unless the call is a lookup.
    bool is_invalid = false;
    int crashes_before = 0;
    std::vector<std::shared_ptr<Stream>> streams;  // Of the attempt, in the order of the shards.
  };

  Worker& SomeWorker() { return workers_[history_.Between(0, kWorkers - 1)]; }

  void BeginCall() {
    Worker& worker = SomeWorker();
    if (worker.is_calling) return;
    if (worker.id.lane == 0) worker = {.id = {++lanes_}, .incarnation = 1};
    worker.id = {worker.id.lane, worker.id.sequence + 1};
    worker.is_calling = true;
    worker.crashes_before = cluster_.crashes();
    worker.push.reset();
    if (pushes_ == kMostPushes || history_.Percent(25)) return;

    const double value = -std::ldexp(1, *(worker.push = pushes_++));
    Tensor dense = Doubles({kSize}, value);
    worker.is_invalid = history_.Percent(8);
    if (worker.is_invalid) dense.mutable_values<double>()[history_.Between(0, kSize - 1)] = NAN;
    worker.gradients = *splitter_.Split(
        NamedGradients{{"w", dense}, {"t", IndexedSlices{AllIds(), Doubles({kRows, 1}, value)}}});
    history_.Log(absl::StrFormat("lane %d begins push %d at step %d", worker.id.lane, *worker.push,
                                 worker.step));
  }

  std::shared_ptr<Stream> SendPart(const Worker& worker, int shard) {
    v1::AnyRequest request;
    wire::PayloadWriter payload;
    if (worker.push) {
      v1::PushRequest& push = *request.mutable_step()->mutable_push();
      push.set_name("m");
      push.set_worker(std::to_string(worker.id.lane));
      push.set_incarnation(worker.incarnation);
      push.set_local_step(worker.step);
      payload.Put(worker.gradients[shard], *push.mutable_gradients());
    } else {
      request.mutable_lookup()->set_name("m");
      payload.Put(splitter_.SplitLookup({{"t", AllIds()}})->ids[shard],
                  *request.mutable_lookup()->mutable_ids());
    }
    return cluster_.Send(shard, worker.id, std::move(request), payload,
                         /*eagerly=*/history_.Percent(50));
  }

  // Does the next thing that gradpool's client would.
  void AdvanceCall() { Advance(SomeWorker()); }
  void Advance(Worker& worker) {
    if (!worker.is_calling) return;
    auto& streams = worker.streams;
    for (const auto& stream : streams) {
      if (stream->is_cut() || (stream->answer() && !stream->answer()->ok()))
        return Fail(worker, *stream);
    }
    if (!streams.empty() && streams[0]->answer() && !streams[0]->has_room()) {
      history_.Reached("a push was decided before its payload came");
      for (NamedGradients& share : worker.gradients) share.clear();
      return Retry(worker);
    }
    if (streams.size() < kShards && (streams.empty() || streams.back()->has_room())) {
      return streams.push_back(SendPart(worker, static_cast<int>(streams.size())));
    }
    history_.OneOf(streams)->SendPayload();
    const auto is_answered = [](const auto& stream) { return stream->answer().has_value(); };
    const auto is_ok = [](const auto& stream) { return stream->answer()->ok(); };
    if (streams.size() == kShards && std::ranges::all_of(streams, is_answered) &&
        std::ranges::all_of(streams, is_ok)) {
      CheckAnswers(worker);
      EndCall(worker);
    }
  }

  void Retry(Worker& worker) {
    // The server may be slow to notice that the old streams are gone.
    for (const auto& stream : std::exchange(worker.streams, {})) {
      history_.Percent(70) ? stream->Cut() : forsaken_.push_back(stream);
    }
    ++worker.id.attempt;
  }

  void EndCall(Worker& worker) {
    Retry(worker);
    worker.is_calling = false;
  }

  void Fail(Worker& worker, const Stream& stream) {
    if (stream.is_cut() || IsRetryable(stream.answer()->status())) return Retry(worker);
    const absl::Status status = stream.answer()->status();
    history_.Log(status.ToString());
    history_.Expect(worker.push && worker.is_invalid && absl::IsInvalidArgument(status),
                    "only an invalid push fails");
    history_.Reached("a push was refused");
    never_ |= uint64_t{1} << worker.push.value_or(0);
    EndCall(worker);
  }

  void CheckAnswers(Worker& worker) {
    std::set<int64_t> steps;
    std::set<double> values;
    for (const auto& stream : worker.streams) {
      const v1::AnyResponse& message = (**stream->answer())->message;
      steps.insert(worker.push ? message.step().pull().step() : message.lookup().step());
      const auto& tensors =
          worker.push ? message.step().pull().variables() : message.lookup().rows();
      const NamedTensors read = Must(wire::PayloadReader().Get(tensors));
      history_.Expect(read.size() == 1, "every shard has a share");
      for (const auto& [name, tensor] : read) {
        for (const double value : tensor.ToDoubles()) values.insert(value);
      }
    }
    history_.Expect(steps.size() == 1 && values.size() == 1, "Untorn");
    const auto bits = static_cast<uint64_t>(*values.begin());
    history_.Log(
        absl::StrFormat("lane %d reads %x at step %d", worker.id.lane, bits, *steps.begin()));
    history_.Expect(std::popcount(bits) == kQuorum * *steps.begin() && bits >> pushes_ == 0,
                    "Once");
    seen_ |= bits;
    if (!worker.push) return history_.Reached("a lookup was answered");

    const v1::StepResponse& first = (**worker.streams[0]->answer())->message.step();
    const uint64_t bit = uint64_t{1} << *worker.push;
    if (first.push().accepted()) {
      history_.Reached(worker.id.attempt > 0 ? "a retried push was accepted"
                                             : "a push was accepted");
      history_.Expect(!worker.is_invalid && (bits & bit) != 0, "Whole");
    } else if (worker.crashes_before == cluster_.crashes()) {
      never_ |= bit;  // Across a crash, it may have been saved and its verdict lost.
    }
    worker.step = first.pull().step();
    worker.incarnation = first.pull().incarnation();
  }

  void Deliver() { cluster_.DeliverNote(); }
  void Compute() { cluster_.RunExecutor(); }
  void Checkpoint() { cluster_.Checkpoint(); }
  void Crash() {
    if (history_.Percent(30)) cluster_.Crash(static_cast<int>(history_.Between(0, kShards - 1)));
  }

  void CutStream() {
    Worker& worker = SomeWorker();
    if (!forsaken_.empty()) history_.OneOf(forsaken_)->Cut();
    if (!worker.streams.empty()) history_.OneOf(worker.streams)->Cut();
  }

  // Its streams stay open, and nothing more comes on them. Another worker takes its place.
  void FreezeWorker() {
    Worker& worker = SomeWorker();
    if (!worker.streams.empty() && worker.streams.size() < kShards)
      history_.Reached("a worker froze between its parts");
    forsaken_.insert(forsaken_.end(), worker.streams.begin(), worker.streams.end());
    worker = {};
  }

  void PassTime() {
    // As the server's end of a stream does with a payload that stands still.
    for (const auto& stream : forsaken_) {
      if (!stream->is_whole()) stream->Cut();
    }
    cluster_.PassTime(SimulatedCluster::kPatience);
  }

  void Finish() {
    for (Worker& worker : workers_) {
      forsaken_.insert(forsaken_.end(), worker.streams.begin(), worker.streams.end());
    }
    for (int i = 0; i < 3; ++i) {
      PassTime();
      cluster_.Settle();
    }
    history_.Expect(cluster_.BytesInFlight() == 0,
                    "the parts of workers that stand still are freed");
    for (const auto& stream : forsaken_) stream->Cut();
    cluster_.Settle();
    history_.Expect(cluster_.NumStaged() == 0, "no part outlives its call");

    Worker last = {.id = {++lanes_, 1}, .is_calling = true};
    for (int i = 0; i < 100 && last.is_calling; ++i) {
      Advance(last);
      cluster_.Settle();
    }
    history_.Expect(!last.is_calling, "the cluster still answers");
    history_.Expect((seen_ & never_) == 0, "a push that was stale or refused never counts");
  }

  History& history_;
  const ModelSpec spec_;
  const client::Splitter splitter_;
  SimulatedCluster cluster_;
  std::vector<Worker> workers_{kWorkers};
  std::vector<std::shared_ptr<Stream>> forsaken_;
  uint64_t lanes_ = 0;
  int pushes_ = 0;
  uint64_t seen_ = 0;   // The pushes that some read has shown.
  uint64_t never_ = 0;  // Those that must not show.
};

TEST(Simulation, ShardsKeepEveryPushWholeOnceAndUntorn) {
  PlayHistories(200, [](History& history) { World(history).Play(); },
                {"a push was accepted", "a retried push was accepted", "a push was refused",
                 "a push was decided before its payload came", "a lookup was answered",
                 "a worker froze between its parts", "a step waited for the norm",
                 "a checkpoint was completed", "a crash went back to a later step than 0"});
}

}  // namespace
}  // namespace gradpool::simulation
