// `gradpool demo`: a small training job that needs no files.
#include <array>
#include <cmath>
#include <cstdio>
#include <future>
#include <numbers>
#include <random>
#include <vector>

#include "base/status.h"
#include "cli/commands/commands.h"
#include "gradpool/client.h"
#include "gradpool/server.h"

namespace gradpool::cli {
namespace {

constexpr int kWorkers = 4;
constexpr int kSteps = 1500;
constexpr char kModelName[] = "spirals";
constexpr int kBatch = 32;
// Three workers divide an epoch as evenly as four.
constexpr int kTrainingPoints = 300 * kBatch;
constexpr int kTestPoints = 2000;
constexpr int kInputs = 3;  // x, y and a constant 1.
constexpr int kHidden = 64;

struct Point {
  std::array<float, kInputs> inputs;
  bool label;
};

Point DrawPoint(std::mt19937& random) {
  std::normal_distribution<float> noise(0, 0.04F);
  const bool label = random() % 2 == 0;
  const float radius = std::uniform_real_distribution<float>(0.1F, 1)(random);
  const float angle = (3 * radius + static_cast<float>(label)) * std::numbers::pi_v<float>;
  return {{radius * std::cos(angle) + noise(random), radius * std::sin(angle) + noise(random), 1},
          label};
}

// One hidden layer of rectifiers, and a logit.
class Network {
 public:
  static NamedTensors InitialWeights() {
    std::mt19937 random(0);
    NamedTensors weights = Zeros();
    for (float& w : weights["hidden"].mutable_values<float>()) {
      w = std::normal_distribution<float>()(random);
    }
    return weights;
  }

  static NamedTensors Zeros() {
    return {{"hidden", Tensor::Zeros(DType::kFloat32, {kHidden, kInputs})},
            {"output", Tensor::Zeros(DType::kFloat32, {kHidden})}};
  }

  explicit Network(const NamedTensors& weights)
      : hidden_(weights.at("hidden").values<float>()),
        output_(weights.at("output").values<float>()) {}

  float Logit(const Point& point) const {
    float logit = 0;
    for (int unit = 0; unit < kHidden; ++unit) logit += output_[unit] * Activation(unit, point);
    return logit;
  }

  // Adds `share` of the gradient of the point's cross-entropy, and returns that share of the loss.
  float AddGradient(const Point& point, float share, NamedTensors& gradients) const {
    const float sign = point.label ? 1 : -1;
    const float margin = sign * Logit(point);
    const float slope = -sign * share / (1 + std::exp(margin));
    const std::span<float> hidden = gradients["hidden"].mutable_values<float>();
    const std::span<float> output = gradients["output"].mutable_values<float>();
    for (int unit = 0; unit < kHidden; ++unit) {
      const float activation = Activation(unit, point);
      if (activation == 0) continue;
      output[unit] += slope * activation;
      for (int i = 0; i < kInputs; ++i) {
        hidden[unit * kInputs + i] += slope * output_[unit] * point.inputs[i];
      }
    }
    return share * (std::fmax(-margin, 0.0F) + std::log1p(std::exp(-std::fabs(margin))));
  }

 private:
  float Activation(int unit, const Point& point) const {
    float sum = 0;
    for (int i = 0; i < kInputs; ++i) sum += hidden_[unit * kInputs + i] * point.inputs[i];
    return std::fmax(sum, 0.0F);
  }

  std::span<const float> hidden_;
  std::span<const float> output_;
};

absl::StatusOr<Model> Open(const std::string& address) {
  GP_ASSIGN_OR_RETURN(const Client client, Connect(address));
  return client.OpenModel(kModelName, {.variables = Network::InitialWeights(),
                                       .optimizer = Adam{.lr = 0.03},
                                       .settings = {.start_quorum = kWorkers}});
}

absl::Status Train(const std::string& address, int rank) {
  GP_ASSIGN_OR_RETURN(const Model model, Open(address));
  GP_ASSIGN_OR_RETURN(Snapshot now, model.Pull());
  GP_ASSIGN_OR_RETURN(const Loader loader,
                      model.OpenLoader({.size = kTrainingPoints, .batch_size = kBatch}));
  std::mt19937 random(1);
  std::vector<Point> points(kTrainingPoints);
  for (Point& point : points) point = DrawPoint(random);

  const int64_t last_step = rank == kWorkers - 1 ? kSteps / 2 : kSteps;
  int64_t reports = 0;
  while (now.step < last_step) {
    GP_ASSIGN_OR_RETURN(const std::optional<Batch> batch, loader.Next());
    if (!batch || batch->step > now.step) {
      GP_ASSIGN_OR_RETURN(now, model.Pull());
    }
    if (batch && now.step < last_step) {
      const Network network(now.variables);
      NamedTensors gradients = Network::Zeros();
      double loss = 0;
      for (const int64_t index : batch->indices) {
        loss += network.AddGradient(points[index], 1.0F / kBatch, gradients);
      }
      GP_ASSIGN_OR_RETURN(now, model.Step({gradients.begin(), gradients.end()}, now.step,
                                          {.metrics = {{"loss", loss}}}));
    }
    const int64_t due = now.step / (kSteps / 10);
    if (rank == 0 && std::exchange(reports, due) < due) {
      absl::PrintF("step %4d  loss %.3f  from %d workers\n", now.step, now.metrics["loss"],
                   now.count);
    }
  }
  return absl::OkStatus();
}

// Four workers teach a network to tell two spirals apart, and one of them quits halfway.
absl::Status Demo() {
  GP_ASSIGN_OR_RETURN(const Server server, Server::Start());
  absl::PrintF("%d workers learn to tell two spirals apart, through a server at %s.\n", kWorkers,
               server.address());
  absl::PrintF("One quits at step %d, and the others carry on.\n", kSteps / 2);
  std::array<std::future<absl::Status>, kWorkers> workers;
  for (int rank = 0; rank < kWorkers; ++rank) {
    workers[rank] = std::async(std::launch::async, Train, server.address(), rank);
  }
  for (std::future<absl::Status>& worker : workers) GP_RETURN_IF_ERROR(worker.get());

  GP_ASSIGN_OR_RETURN(const Client client, Connect(server.address()));
  GP_ASSIGN_OR_RETURN(const Model model, client.JoinModel(kModelName));
  GP_ASSIGN_OR_RETURN(const Snapshot trained, model.Pull());
  const Network network(trained.variables);
  std::mt19937 random(kWorkers + 1);
  int correct = 0;
  for (int i = 0; i < kTestPoints; ++i) {
    const Point point = DrawPoint(random);
    correct += static_cast<int>((network.Logit(point) > 0) == point.label);
  }
  absl::PrintF("test accuracy %.4f\n", static_cast<double>(correct) / kTestPoints);
  return absl::OkStatus();
}

}  // namespace

Command DemoCommand() {
  return {.name = "demo",
          .summary = "Train a small network, to see that all works",
          .examples = {"gradpool demo"},
          .run = Demo};
}

}  // namespace gradpool::cli
