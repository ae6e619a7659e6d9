// Counted and Agreed, for random jobs of real feeds and a real model on a fake clock. Weight i
// counts how often sample i was trained on.
#include <algorithm>
#include <memory>
#include <optional>

#include "absl/strings/str_cat.h"
#include "client/feed.h"
#include "tests/model/simulation/history.h"
#include "tests/support/fake_runtime.h"
#include "tests/support/lone_model.h"
#include "tests/support/matchers.h"
#include "tests/support/pending.h"

namespace gradpool::simulation {
namespace {

using client::Feed;
using test::Must;
using test::Pending;
using Outcome = Loader::Awaited::Outcome;

constexpr int64_t kFaultyTurns = 400;
constexpr int64_t kMostTurns = 40'000;

struct Worker {
  std::string name;
  std::shared_ptr<Feed> feed;
  int64_t batches_per_push;
  int64_t readers;

  Bookmark held;
  double frozen = 0;  // As its results and their news have it, as is the rate.
  double rate = 0;
  std::vector<double> sum;
  int64_t num_summed = 0;
  std::vector<Piece> reading;
  bool is_done = false;

  Feed::Need need;
  std::optional<Pending<TakenBatches>> taking;
  BatchRequest pushed;
  std::optional<Pending<StepReply>> stepping;
};

class Job : test::FakeRuntime {
 public:
  explicit Job(History& history) : history_(history), epochs_(history.Between(1, 3)) {
    dataset_ = {.size = history.Between(1, 40),
                .batch_size = history.Between(1, 6),
                .seed = static_cast<uint64_t>(history.Between(0, 9)),
                .is_stream = history.Percent(40)};
    samples_ = dataset_.size;
    if (dataset_.is_stream) {
      dataset_.size = history.Between(1, 6);
      for (int64_t file = 0; file < dataset_.size; ++file) {
        file_starts_.push_back(file_starts_.back() + history.Between(file == 0 ? 1 : 0, 14));
      }
      samples_ = file_starts_.back();
    }
    const Settings settings = {.backups = history.Between(0, 1),
                               .max_staleness = history.Percent(20) ? 2 : 0};
    // The rate that changes is that of a group with no variables, which leaves the counts alone.
    model_ =
        Must(LoneModel::Create({.variables = {{"w", Tensor::Zeros(DType::kFloat64, {samples_})},
                                              {"frozen", Tensor::Scalar(0.0)}},
                                .optimizer = Sgd{.lr = 1},
                                .groups = {{"spare", {{}, {{"lr", 1}}}}},
                                .buffers = {{"frozen", BufferRule::kAssign}},
                                .reduction = Reduction::kSum,
                                .settings = settings},
                               ++incarnations_, runtime()));
  }

  void Play() {
    for (int64_t i = history_.Between(1, 3); i > 0; --i) Join();
    for (int64_t turn = 0; turn < kFaultyTurns && !history_.failed(); ++turn) {
      history_.Act(*this, {{170, &Job::Work},
                           {10, &Job::PassTime},
                           {2, &Job::Join},
                           {2, &Job::Kill},
                           {1, &Job::Leave},
                           {2, &Job::Save},
                           {1, &Job::Load},
                           {1, &Job::Restore},
                           {3, &Job::Edit},
                           {3, &Job::SetRate}});
    }
    // A rollback or a death may come after the last pass of all, and the script is then run again.
    Finish();
    Join();
    Finish();
    const std::vector<double> counts = Read(Bookmark()).version->variables.at("w").ToDoubles();
    history_.Expect(std::ranges::count(counts, epochs_) == samples_, "Counted");
  }

 private:
  void Finish() {
    for (int64_t turn = 0; !workers_.empty() && !history_.failed(); ++turn) {
      history_.Act(*this, {{50, &Job::Work}, {1, &Job::PassTime}});
      if (turn == kMostTurns) history_.Fail("the job is stuck: " + model_->Explain());
    }
  }

  ReadingWithNews Read(const Bookmark& since) {
    Pending<ReadingWithNews> reading;
    model_->Pull("", 0, reading.Callback(), since);
    executor.RunAll();
    return reading.value();
  }

  void Hold(Worker& worker, const ReadingWithNews& reading) {
    const Version& version = *reading.version;
    const News& news = reading.news;
    const double frozen = version.variables.at("frozen").item();
    if (version.incarnation != worker.held.incarnation || !news.edited.empty())
      worker.frozen = frozen;
    if (!news.hyperparameters.empty()) worker.rate = news.hyperparameters.at("spare").at("lr");
    worker.held = {version.incarnation, version.step, news.revision};
    const auto key = std::pair(version.incarnation, news.revision);
    history_.Expect(
        worker.frozen == frozen && rates_.emplace(key, worker.rate).first->second == worker.rate,
        "Agreed");
  }

  void Join() {
    if (workers_.size() == 5) return;
    const auto worker = std::make_shared<Worker>(absl::StrCat("w", ++joined_),
                                                 std::make_shared<Feed>("data", dataset_),
                                                 history_.Between(1, 3), history_.Between(0, 2));
    worker->feed->ReadAhead(2 * worker->readers, worker->readers, /*ranks=*/1);
    worker->sum.resize(samples_);
    model_->Heartbeat(worker->name, 1);
    Hold(*worker, Read({}));
    workers_.push_back(worker);
  }

  void Remove(const std::shared_ptr<Worker>& worker) {
    model_->Disconnect(worker->name, 1);
    if (worker->taking) model_->Cancel(worker->taking->id);
    if (worker->stepping) model_->Cancel(worker->stepping->id);
    std::erase(workers_, std::shared_ptr(worker));
  }

  void Kill() {
    if (workers_.empty()) return;
    const std::shared_ptr<Worker> worker = history_.OneOf(workers_);
    if (!worker->reading.empty()) history_.Reached("a worker died with batches prefetched");
    Remove(worker);
  }

  void Leave() {
    if (!workers_.empty()) Must(model_->Leave({}, history_.OneOf(workers_)->name));
  }

  // At times for so long that leases end.
  void PassTime() {
    clock.Advance(history_.Percent(10) ? absl::Seconds(11) : absl::Milliseconds(50));
    for (const auto& worker : workers_) model_->Heartbeat(worker->name, 1);
  }

  void Save() {
    Pending<ModelState> state;
    model_->State(state.Callback());
    model_->Freeze([&](absl::StatusOr<FrozenModel> frozen) { saved_ = frozen->saved; });
    executor.RunAll();
    state_ = state.value();
  }

  void Load() {
    if (!state_) return;
    if (state_->step < model_->step()) history_.Reached("a load went back");
    // A state with no ledger says nothing of it unless it is earlier, and here it may be no
    // earlier.
    if (state_->data.empty() && state_->step >= model_->step()) return;
    history_.Log(absl::StrCat("step ", state_->step, " is loaded at step ", model_->step()));
    Must(model_->Load({}, *state_, ++incarnations_));
  }

  // Calls that were waiting are lost with the daemon. Sent again, they would be stale.
  void Restore() {
    if (!saved_) return;
    history_.Reached("a daemon was restored");
    model_->Close(absl::UnavailableError("killed"));
    executor.RunAll();
    model_ = Must(LoneModel::Restore(*saved_, ++incarnations_, runtime()));
    model_->Reopen();
    for (const auto& worker : workers_) {
      model_->Heartbeat(worker->name, 1);
      if (worker->taking && !worker->taking->result().ok()) Take(*worker);
      if (worker->stepping && !worker->stepping->result().ok()) SendPush(*worker);
    }
  }

  void Edit() {
    const NamedTensors values = {{"frozen", Tensor::Scalar(static_cast<double>(++edits_))}};
    const int64_t step = model_->step();
    Must(model_->Edit({}, values));
    history_.Expect(model_->step() == step, "Agreed");
  }

  void SetRate() {
    Must(model_->SetHyperparameters({}, {{"spare", {{"lr", static_cast<double>(++edits_)}}}}));
  }

  void Take(Worker& worker) {
    worker.taking.emplace();
    worker.taking->id =
        model_->TakeBatches({worker.name, "data", worker.need.request, worker.need.unpushed},
                            worker.taking->Callback());
  }

  void SendPush(Worker& worker) {
    worker.stepping.emplace();
    PushRequest push = {.stamp = {worker.held.incarnation, worker.held.step},
                        .bundle = {worker.name, {{"w", Tensor::Vector(worker.sum)}}},
                        .batches = {{"data", worker.pushed}},
                        .since = worker.held};
    if (history_.Percent(10))
      push.riders.hyperparameters["spare"]["lr"] = static_cast<double>(++edits_);
    worker.stepping->id = *Must(model_->Step(std::move(push), worker.stepping->Callback()));
  }

  void Push(Worker& worker) {
    worker.pushed = *worker.feed->BeginPush(worker.feed->begun_at());
    SendPush(worker);
  }

  void Discard(Worker& worker) const {
    worker.sum.assign(samples_, 0);
    worker.num_summed = 0;
  }

  void EndPush(Worker& worker) {
    const StepReply reply = std::exchange(worker.stepping, std::nullopt)->value();
    if (!reply.verdict.accepted) history_.Reached("a push was stale");
    const auto grant = reply.verdict.batches.find("data");
    worker.feed->EndPush(worker.pushed,
                         grant == reply.verdict.batches.end() ? nullptr : &grant->second);
    Hold(worker, reply.reading);
    Discard(worker);
  }

  void EndTake(Worker& worker) {
    const TakenBatches taken = std::exchange(worker.taking, std::nullopt)->value();
    const Outcome outcome =
        Must(worker.feed->Hear(worker.need, taken.outcome, taken.grant, taken.job));
    if (outcome == Outcome::kStale) {
      history_.Reached("a tail was stale");
      Discard(worker);
    }
    if (worker.num_summed == 0) Hold(worker, Read(worker.held));
    if (outcome != Outcome::kEnded) return;
    worker.reading.clear();
    worker.is_done = worker.feed->epoch() == epochs_;
    if (worker.num_summed == 0) return;
    history_.Reached("a pass ended on a tail");
    Push(worker);
  }

  // The samples of a piece, of which a stream's file may have fewer.
  std::vector<int64_t> SamplesOf(const Piece& piece) const {
    std::vector<int64_t> samples;
    for (int64_t i = 0; i < piece.span.size(); ++i) {
      if (!dataset_.is_stream) {
        samples.push_back(EpochOrder(dataset_, piece.span.epoch)[piece.span.begin + i]);
      } else if (const int64_t at = file_starts_[piece.file] + piece.first + i;
                 at < file_starts_[piece.file + 1]) {
        samples.push_back(at);
      }
    }
    return samples;
  }

  void Train(Worker& worker, const Batch& batch) {
    worker.feed->Begin(batch.ticket);
    if (batch.epoch < worker.feed->epoch()) history_.Reached("a pass served an earlier epoch");
    if (batch.pieces.size() > 1) history_.Reached("a batch was made of the ends of files");
    int64_t size = 0;
    for (const Piece& piece : batch.pieces) {
      size += piece.span.size();
      for (const int64_t sample : SamplesOf(piece)) --worker.sum[sample];
    }
    history_.Log(absl::StrCat(worker.name, " trains on ", size, " of epoch ", batch.epoch, " from ",
                              batch.pieces.front().span.begin));
    history_.Expect(size == dataset_.batch_size || size == samples_ % dataset_.batch_size,
                    "only an epoch's last batch is short");
    if (++worker.num_summed == worker.batches_per_push) Push(worker);
  }

  // One worker does the next thing that it can.
  void Work() {
    executor.RunAll();
    if (workers_.empty()) return;
    const std::shared_ptr<Worker> chosen = history_.OneOf(workers_);
    Worker& worker = *chosen;
    if (worker.stepping) return worker.stepping->is_waiting() ? void() : EndPush(worker);
    if (worker.taking) return worker.taking->is_waiting() ? void() : EndTake(worker);
    if (worker.is_done) return Remove(chosen);
    if (std::optional<Feed::Need> need = worker.feed->NextNeed(worker.held)) {
      worker.need = *std::move(need);
      return Take(worker);
    }
    if (const std::optional<Batch> batch = worker.feed->Draw()) return Train(worker, *batch);
    for (int64_t reader = 0; reader <= 2 * worker.readers; ++reader) {
      if (std::ssize(worker.reading) > 2 * worker.readers) break;
      if (const std::optional<Piece> piece = worker.feed->Plan(reader))
        worker.reading.push_back(*piece);
    }
    if (worker.reading.empty()) return;
    worker.feed->Deliver(worker.reading.front().span,
                         std::ssize(SamplesOf(worker.reading.front())));
    worker.reading.erase(worker.reading.begin());
  }

  History& history_;
  const int64_t epochs_;
  Dataset dataset_;
  std::vector<int64_t> file_starts_ = {0};
  int64_t samples_;
  uint64_t incarnations_ = 0;
  int64_t joined_ = 0;
  int64_t edits_ = 0;
  std::shared_ptr<LoneModel> model_;
  std::vector<std::shared_ptr<Worker>> workers_;
  std::optional<ModelState> state_;
  std::optional<SavedModel> saved_;
  std::map<std::pair<uint64_t, uint64_t>, double> rates_;  // By incarnation and revision.
};

TEST(Simulation, JobsAreCountedAndAgreed) {
  PlayHistories(
      1000, [](History& history) { Job(history).Play(); },
      {"a push was stale", "a tail was stale", "a pass ended on a tail",
       "a worker died with batches prefetched", "a load went back", "a daemon was restored",
       "a pass served an earlier epoch", "a batch was made of the ends of files"});
}

}  // namespace
}  // namespace gradpool::simulation
