// The model's share of a round: from the first push to the last answer, with no transport.
#include <atomic>
#include <cmath>
#include <memory>
#include <numeric>
#include <random>
#include <string>
#include <utility>

#include "base/threads/system_clock.h"
#include "bench/kernels/kernels.h"
#include "model/hosted_model.h"

namespace gradpool::bench {
namespace {

// Counts the answers that are still to come.
class Answers {
 public:
  void Expect() { ++missing_; }
  void Arrive() {
    if (--missing_ == 0) missing_.notify_one();
  }
  void Wait() const {
    for (int seen = missing_; seen > 0; seen = missing_) missing_.wait(seen);
  }

 private:
  std::atomic<int> missing_ = 0;
};

// As the server makes of a push through shared memory.
Tensor Lent(const Tensor& tensor) {
  return Tensor::Borrow(tensor.dtype(), tensor.shape(), tensor.data(), std::make_shared<int>());
}

class Job {
 public:
  Job(ModelSpec spec, int workers, Executor& executor) : executor_(executor) {
    spec.settings.start_quorum = workers;
    model_ = HostedModel::Create(spec, spec.variables, 1, {clock_, executor, *budget_}, {});
  }

  // One push from each worker. Returns the seconds.
  double Step(std::vector<Bundle> pushes) {
    for (size_t i = 0; i < pushes.size(); ++i) pushes[i].worker = "worker" + std::to_string(i);
    const int64_t step = step_++;
    return Seconds([&] {
      for (Bundle& push : pushes) {
        const input::Step input = {{push.worker, {1, step}}};
        Engine& engine = model_->engine();
        Part part = Engine::StagePush(std::move(push), {}, engine.checks(), executor_);
        engine.ReserveGrowth(part);
        Serve(input, std::move(part), [](Share& share) { share.Read(); });
      }
      answers_.Wait();
    });
  }

  // The rows of table "t" for each tensor of ids.
  std::vector<Tensor> Lookup(const std::vector<Tensor>& ids) {
    std::vector<Tensor> rows(ids.size());
    for (size_t i = 0; i < ids.size(); ++i) {
      Serve(
          input::Serve(), {.serve_bytes = *model_->engine().checks().CheckLookup({{"t", ids[i]}})},
          [&, i](Share& share) { rows[i] = share.Lookup({}, {{"t", ids[i]}}, {})->rows.at("t"); });
    }
    answers_.Wait();
    return rows;
  }

  NamedTensors Variables() {
    NamedTensors variables;
    Serve(input::Pull(), {}, [&](Share& share) { variables = share.Read().version->variables; });
    answers_.Wait();
    return variables;
  }

  int64_t step() const { return step_; }

 private:
  template <typename In>
  void Serve(In input, Part part, const std::function<void(Share&)>& read) {
    answers_.Expect();
    part.serve = [this, read](const absl::StatusOr<Share*>& share) {
      read(*share.value());
      answers_.Arrive();
    };
    model_->Submit({}, std::move(input), std::make_shared<Part>(std::move(part)),
                   [](const auto& answer) { GP_CHECK(answer.ok()); });
  }

  std::shared_ptr<MemoryBudget> budget_ = std::make_shared<MemoryBudget>(uint64_t{1} << 40);
  Executor& executor_;
  SystemClock clock_;
  Answers answers_;
  std::shared_ptr<HostedModel> model_;
  int64_t step_ = 0;
};

struct DenseCase {
  int workers;
  int64_t tensors;
  int64_t size;  // Of each.
  int rounds;
};

// Returns the median seconds. Pushes that are not `lent` come in new memory, as they do over gRPC.
double TimeDenseRounds(const DenseCase& c, bool lent, Executor& executor) {
  ModelSpec spec = {.optimizer = Sgd{.lr = 1}};
  for (int64_t i = 0; i < c.tensors; ++i) {
    spec.variables[absl::StrFormat("layers.%03d.weight", i)] =
        Tensor::Zeros(DType::kFloat32, {c.size});
  }
  Job job(spec, c.workers, executor);
  std::vector<Tensor> memory(c.workers);
  for (Tensor& ones : memory) ones = Tensor::Full(DType::kFloat32, {c.tensors * c.size}, 1);

  std::vector<double> times;
  while (job.step() < c.rounds) {
    std::vector<Bundle> pushes;
    for (const Tensor& ones : memory) {
      const auto payload = std::make_shared<Tensor>(lent ? ones : ones.Clone());
      float* values = payload->mutable_values<float>().data();
      Bundle& push = pushes.emplace_back(Bundle{.is_lent = lent});
      for (const auto& [name, unused] : spec.variables) {
        push.gradients.emplace_hint(
            push.gradients.end(), name,
            lent ? Tensor::Borrow(DType::kFloat32, {c.size}, values, payload)
                 : Tensor::Adopt(DType::kFloat32, {c.size}, values, payload));
        values += c.size;
      }
    }
    times.push_back(job.Step(std::move(pushes)));
  }
  for (const auto& [name, weights] : job.Variables()) {
    GP_CHECK(weights.ToDoubles() == std::vector<double>(c.size, -c.rounds));
  }
  return Median(times);
}

constexpr int kSparseWorkers = 4;
constexpr int64_t kTableRows = 1'000'000;
constexpr int64_t kDim = 64;
constexpr int64_t kIdsInPush = 16'384;

// Adagrad at a rate of 1, for rows whose elements are all the same.
class ExpectedTable {
 public:
  // Each mention of an id has a gradient of 1.
  void Step(const std::vector<Tensor>& ids) {
    for (const Tensor& some : ids) {
      for (const int64_t id : some.values<int64_t>()) means_[id] += 1.0 / kSparseWorkers;
    }
    for (const Tensor& some : ids) {
      for (const int64_t id : some.values<int64_t>()) {
        const double mean = std::exchange(means_[id], 0);
        squares_[id] += mean * mean;
        if (mean != 0) weights_[id] -= mean / std::sqrt(squares_[id]);
      }
    }
  }

  void Check(const Tensor& ids, const Tensor& rows) const {
    for (int64_t i = 0; i < rows.size(); ++i) {
      GP_CHECK(std::abs(rows.values<float>()[i] - weights_[ids.values<int64_t>()[i / kDim]]) <
               1e-4);
    }
  }

 private:
  std::vector<double> means_ = std::vector<double>(kTableRows);
  std::vector<double> weights_ = std::vector<double>(kTableRows);
  std::vector<double> squares_ = std::vector<double>(kTableRows);
};

void TimeSparseRounds(bool lent, Executor& executor) {
  constexpr int kRounds = 31;
  Job job({.tables = {{"t", {.dim = kDim, .init = Table::Init::kZeros}}},
           .optimizer = Adagrad{.lr = 1}},
          kSparseWorkers, executor);
  std::vector<int64_t> some(kTableRows / 100);
  for (int64_t first = 0; first < kTableRows; first += std::ssize(some)) {
    std::iota(some.begin(), some.end(), first);
    job.Lookup({Tensor::Vector(some)});
  }
  std::vector<Tensor> memory(kSparseWorkers);
  for (Tensor& ones : memory) ones = Tensor::Full(DType::kFloat32, {kIdsInPush, kDim}, 1);

  std::mt19937_64 random;
  std::vector<std::vector<Tensor>> history;
  std::vector<Tensor> rows;
  std::vector<double> steps;
  std::vector<double> lookups;
  while (job.step() < kRounds) {
    std::vector<Tensor>& ids = history.emplace_back();
    std::vector<Bundle> pushes;
    for (const Tensor& ones : memory) {
      Tensor& drawn = ids.emplace_back(Tensor::Uninitialized(DType::kInt64, {kIdsInPush}));
      for (int64_t& id : drawn.mutable_values<int64_t>()) {
        id = static_cast<int64_t>(random() % kTableRows);
      }
      pushes.push_back(
          {.gradients = {{"t", IndexedSlices{drawn, lent ? Lent(ones) : ones.Clone()}}},
           .is_lent = lent});
    }
    rows.clear();
    steps.push_back(job.Step(std::move(pushes)));
    lookups.push_back(Seconds([&] { rows = job.Lookup(ids); }));
  }
  ExpectedTable expected;
  for (const std::vector<Tensor>& ids : history) expected.Step(ids);
  for (size_t i = 0; i < rows.size(); ++i) expected.Check(history.back()[i], rows[i]);
  absl::PrintF("%-8s %8.2f %11.2f\n", lent ? "lent" : "owned", 1000 * Median(steps),
               1000 * Median(lookups));
}

}  // namespace

void MeasureDenseRounds(Executor& executor) {
  constexpr DenseCase kCases[] = {{4, 1, 1024, 5001},
                                  {40, 1, 1024, 501},
                                  {400, 1, 1024, 101},
                                  {4, 1, 256'000, 501},
                                  {4, 500, 512, 501}};
  absl::PrintF("a round of SGD, in microseconds\n");
  absl::PrintF("%7s %7s %10s %8s %8s\n", "workers", "tensors", "bytes each", "lent", "owned");
  for (const DenseCase& c : kCases) {
    absl::PrintF("%7d %7d %10d %8.1f %8.1f\n", c.workers, c.tensors, c.size * sizeof(float),
                 1e6 * TimeDenseRounds(c, true, executor),
                 1e6 * TimeDenseRounds(c, false, executor));
  }
}

void MeasureSparseRounds(Executor& executor) {
  absl::PrintF("%d workers each push and look up %d rows of a %d x %d Adagrad table\n",
               kSparseWorkers, kIdsInPush, kTableRows, kDim);
  absl::PrintF("%-8s %8s %11s\n", "pushes", "step ms", "lookups ms");
  for (const bool lent : {true, false}) TimeSparseRounds(lent, executor);
}

}  // namespace gradpool::bench
