// Whole training jobs: each recipe of docs/recipes.md, and what distribution must not change.
#include <cmath>
#include <random>
#include <thread>

#include "tests/client/helpers.h"

namespace gradpool::test {
namespace {

using testing::DoubleNear;
using testing::Pointwise;
using Vector = std::vector<double>;

// The jobs fit y = w . x by least squares, where the truth is:
const Vector kTruth = {1, -2, 3, 0.5};
const int64_t kDim = std::ssize(kTruth);

std::vector<Vector> Batch(int size, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::normal_distribution<double> normal;
  std::vector<Vector> batch(size, Vector(kDim));
  for (Vector& x : batch) std::ranges::generate(x, [&] { return normal(random); });
  return batch;
}

Vector GradientOf(const Vector& w, const std::vector<Vector>& batch) {
  Vector gradient(kDim);
  for (const Vector& x : batch) {
    double error = 0;
    for (int i = 0; i < kDim; ++i) error += (w[i] - kTruth[i]) * x[i];
    for (int i = 0; i < kDim; ++i) gradient[i] += error * x[i] / std::ssize(batch);
  }
  return gradient;
}

Vector Minus(Vector a, const Vector& b, double scale = 1) {
  for (int i = 0; i < kDim; ++i) a[i] -= scale * b[i];
  return a;
}

NamedGradients Named(const Vector& gradient) { return {{"w", Tensor::Vector(gradient)}}; }
Vector WeightsOf(const Snapshot& now) { return now.variables.at("w").ToDoubles(); }

ModelSpec Regression(std::optional<Optimizer> optimizer, const Settings& settings) {
  return {.variables = {{"w", Tensor::Vector(Vector(kDim))}},
          .optimizer = std::move(optimizer),
          .settings = settings};
}

uint64_t Seed(int worker, int64_t step) { return step * 100 + worker; }

// A worker's loop, until the model has reached `last_step`.
void Train(const Model& model, int worker, int64_t last_step, int batch_size = 16) {
  for (Snapshot now = Must(model.Pull()); now.step < last_step;) {
    const Vector gradient = GradientOf(WeightsOf(now), Batch(batch_size, Seed(worker, now.step)));
    now = Must(model.Step(Named(gradient), now.step, {.weight = 1.0 * batch_size}));
  }
  Must(model.Leave());
}

// What five steps of local SGD take away from `received`: it has the sign of a gradient.
Vector LocalDelta(const Vector& received, const std::vector<Vector>& data) {
  Vector w = received;
  for (int i = 0; i < 5; ++i) w = Minus(w, GradientOf(w, data), 0.05);
  return Minus(received, w);
}

class JobTest : public testing::Test {
 protected:
  Snapshot Latest() const { return Must(Must(server.Connect().JoinModel("m")).Pull()); }
  ModelInfo Info() const { return Must(server.Connect().Info()).models.at(0); }
  void ExpectTheTruth() const {
    EXPECT_THAT(WeightsOf(Latest()), Pointwise(DoubleNear(1e-3), kTruth));
  }

  LocalServer server;
};
using RecipeTest = JobTest;

TEST_F(RecipeTest, SynchronousWithBackupsOutrunsAWorkerThatHangs) {
  const ModelSpec spec =
      Regression(Sgd{.lr = 0.2}, {.backups = 1, .start_quorum = 4, .lease = kNever});
  const Model hung = Open(server, "hung", spec);
  Must(hung.Push(Named(Vector(kDim)), 0));

  InParallel(3, [&](int worker) { Train(Open(server, "", spec), worker, 100); });

  ExpectTheTruth();
  EXPECT_TRUE(WorkerOf(hung, "hung").holds_lease);
  EXPECT_EQ(Info().stale, 0);
  EXPECT_EQ(Latest().count, 3);
}

TEST_F(RecipeTest, ElasticTrainingFollowsWhoeverIsThere) {
  const ModelSpec spec = Regression(Sgd{.lr = 0.2}, {.lease = kNever});
  const Model first = Open(server, "first", spec);
  std::vector<int64_t> counts;
  std::vector<std::future<void>> visitors;

  for (Snapshot now = Must(first.Pull()); now.step < 100;) {
    if (now.step == 20 || now.step == 40) {
      // Each stays for 40 steps.
      const std::string name = std::to_string(now.step);
      visitors.push_back(std::async(std::launch::async, Train, Open(server, name, spec), 1,
                                    now.step + 40, /*batch_size=*/8));
      WaitUntil("it has joined", [&] {
        return std::ranges::count(Must(first.Info()).workers, name, &WorkerInfo::name) > 0;
      });
    }
    const Vector gradient = GradientOf(WeightsOf(now), Batch(16, Seed(0, now.step)));
    now = Must(first.Step(Named(gradient), now.step, {.weight = 16}));
    counts.push_back(now.count);
  }

  for (std::future<void>& visitor : visitors) visitor.get();
  ExpectTheTruth();
  const int64_t workers_by_twenties[] = {1, 2, 3, 2, 1};
  for (int step = 0; step < 100; ++step) EXPECT_EQ(counts[step], workers_by_twenties[step / 20]);
}

TEST_F(RecipeTest, AsynchronousSgdMakesAStepOfEveryPush) {
  const ModelSpec spec = Regression(
      Sgd{.lr = 0.05}, {.quorum = 1, .max_staleness = std::nullopt, .staleness_discount = 1});

  InParallel(4, [&](int worker) { Train(Open(server, "", spec), worker, 1500); });

  ExpectTheTruth();
  EXPECT_EQ(Info().accepted, Info().step);
  EXPECT_EQ(Info().stale, 0);
}

TEST_F(RecipeTest, FedAvgMakesTheWeightedMeanOfTheClientsWeights) {
  const ModelSpec spec =
      Regression(Sgd{.lr = 1}, {.quorum = 3, .min_quorum = 2, .deadline = kNever});
  const int sizes[] = {10, 30, 60};
  std::vector<Model> clients;
  for (const int size : sizes) clients.push_back(Open(server, std::to_string(size), spec));

  for (int round = 0; round < 60; ++round) {
    Vector mean(kDim);
    for (int i = 0; i < 3; ++i) {
      const Vector received = WeightsOf(Must(clients[i].Pull()));
      const Vector delta = LocalDelta(received, Batch(sizes[i], i));
      mean = Minus(mean, Minus(received, delta), -sizes[i] / 100.0);
      Must(clients[i].Push(Named(delta), round, {.weight = 1.0 * sizes[i]}));
    }
    ASSERT_THAT(WeightsOf(Must(clients[0].Pull())), Pointwise(DoubleNear(1e-12), mean));
  }
  ExpectTheTruth();
}

TEST_F(RecipeTest, FedBuffStepsOnAFullBufferAndDiscountsOldDeltas) {
  const ModelSpec spec = Regression(
      Sgd{.lr = 1},
      {.quorum = 2, .max_staleness = 10, .staleness_discount = 0.5, .repeat_pushes = true});
  const Model fast = Open(server, "fast", spec);
  const Model slow = Open(server, "slow", spec);
  const auto contribute = [](const Model& model, const Snapshot& from) {
    Vector delta = LocalDelta(WeightsOf(from), Batch(16, from.step));
    EXPECT_TRUE(Must(model.Step(Named(delta), from.step)).accepted);
    return delta;
  };

  for (int round = 0; round < 20; ++round) {
    const Snapshot old = Must(slow.Pull());
    for (int i = 0; i < 6; ++i) contribute(fast, Must(fast.Pull()));
    const Snapshot now = Must(fast.Pull());
    ASSERT_EQ(now.step, old.step + 3);

    // At an age of 3, a delta counts for (1 + 3) ^ -0.5, and the mean of two halves that again.
    const Vector discounted = Minus(WeightsOf(now), contribute(slow, old), 0.25);
    const Vector expected = Minus(discounted, contribute(fast, now), 0.5);
    ASSERT_THAT(WeightsOf(Must(fast.Pull())), Pointwise(DoubleNear(1e-12), expected));
  }
  ExpectTheTruth();
}

TEST_F(RecipeTest, TheCallerCanBeTheOptimizer) {
  constexpr int kSteps = 100;
  const ModelSpec spec = Regression(std::nullopt, {.quorum = 2});

  InParallel(3, [&](int thread) {
    const Model model = Open(server, "", spec);
    if (thread < 2) return Train(model, thread, kSteps);
    Vector w(kDim);
    for (int step = 0; step < kSteps; ++step) {
      const StepGradient taken = Must(model.Take());
      EXPECT_EQ(taken.step, step);
      EXPECT_EQ(taken.weight, 32);
      w = Minus(w, std::get<Tensor>(taken.gradients.at("w")).ToDoubles(), 0.2);
      EXPECT_EQ(Must(model.Assign({{"w", Tensor::Vector(w)}})), step + 1);
    }
  });

  ExpectTheTruth();
}

TEST_F(JobTest, WorkersWithUnequalBatchesMatchOneProcessOnTheJoinedBatch) {
  constexpr int kSteps = 100;
  // Slow enough to be far from the truth at the end, where any mean would agree with any other.
  const Sgd sgd = {.lr = 1e-3, .momentum = 0.9};
  const int sizes[] = {1, 3, 8, 20};
  const ModelSpec spec = Regression(sgd, {.quorum = 4});

  InParallel(4, [&](int worker) { Train(Open(server, "", spec), worker, kSteps, sizes[worker]); });

  Vector w(kDim);
  Vector velocity(kDim);
  for (int step = 0; step < kSteps; ++step) {
    std::vector<Vector> joined;
    for (int worker = 0; worker < 4; ++worker) {
      std::ranges::copy(Batch(sizes[worker], Seed(worker, step)), std::back_inserter(joined));
    }
    velocity = Minus(GradientOf(w, joined), velocity, -sgd.momentum);
    w = Minus(w, velocity, sgd.lr);
  }
  EXPECT_THAT(WeightsOf(Latest()), Pointwise(DoubleNear(1e-12), w));
}

TEST(DeterministicTest, AJobRepeatsBitForBitInWhateverOrderItsPushesArrive) {
  const auto run = [](uint64_t seed) {
    const LocalServer server;
    ModelSpec spec = Regression(Adam{.lr = 0.01}, {.quorum = 4});
    spec.tables["t"] = {.dim = kDim, .dtype = DType::kFloat64};
    spec.deterministic = true;
    std::vector<std::pair<int, Model>> workers;
    for (const int i : {0, 1, 2, 3}) workers.emplace_back(i, Open(server, std::to_string(i), spec));
    std::mt19937_64 random(seed);
    for (int step = 0; step < 50; ++step) {
      std::ranges::shuffle(workers, random);
      for (const auto& [i, model] : workers) {
        const Tensor gradient =
            Tensor::Vector(GradientOf(WeightsOf(Must(model.Pull())), Batch(4, Seed(i, step))));
        const IndexedSlices row = {Ids({step % 3}), gradient.Reshape({1, kDim})};
        Must(model.Push({{"w", gradient}, {"t", row}}, step, {.weight = 0.1 * (i + 1)}));
      }
    }
    return Must(workers[0].second.StateDict());
  };

  const ModelState first = run(1);
  const ModelState second = run(2);

  EXPECT_TRUE(SameBits(first.variables.at("w"), second.variables.at("w")));
  EXPECT_TRUE(SameBits(first.tables.at("t").values, second.tables.at("t").values));
}

// Softmax regression, in which worker k has only class k, whose input is one-hot k and a shared 1.
// Without its worker's gradients, the shared weights would teach the model never to pick a class.
TEST_F(JobTest, WithABackupASlightlySlowWorkerStillGetsItsClassLearned) {
  constexpr int kClasses = 4;
  constexpr int kSlow = 3;
  constexpr int kSteps = 25;
  const auto probabilities = [](const Vector& w, int input) {
    Vector p(kClasses);
    double total = 0;
    for (int k = 0; k < kClasses; ++k) {
      total += p[k] = std::exp(w[input * kClasses + k] + w[kClasses * kClasses + k]);
    }
    for (double& value : p) value /= total;
    return p;
  };
  const ModelSpec spec = {.variables = {{"w", Tensor::Vector(Vector((kClasses + 1) * kClasses))}},
                          .optimizer = Sgd{.lr = 1},
                          .settings = {.backups = 1, .start_quorum = kClasses}};

  InParallel(kClasses, [&](int k) {
    const Model model = Open(server, std::to_string(k), spec);
    for (Snapshot now = Must(model.Pull()); now.step < kSteps;) {
      // A batch is long next to the delays of a busy machine.
      std::this_thread::sleep_for(std::chrono::milliseconds(k == kSlow ? 184 : 160));
      Vector error = probabilities(WeightsOf(now), k);
      error[k] -= 1;
      Vector gradient((kClasses + 1) * kClasses);
      for (const int row : {k, kClasses}) std::ranges::copy(error, &gradient[row * kClasses]);
      now = Must(model.Step(Named(gradient), now.step));
    }
  });

  EXPECT_GE(Info().workers.at(kSlow).accepted, 0.8 * kSteps);
  EXPECT_GT(probabilities(WeightsOf(Latest()), kSlow)[kSlow], 0.6);
}

}  // namespace
}  // namespace gradpool::test
