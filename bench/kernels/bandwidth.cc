// The passes over memory that a step makes, each in alternation with a plain loop over as many
// bytes. The arrays are far larger than the caches.
#include <cmath>
#include <cstring>
#include <memory>
#include <string>
#include <utility>

#include "base/status.h"
#include "bench/kernels/kernels.h"
#include "model/engine/parameters.h"
#include "spec/hyperparameters.h"
#include "tensor/blocks.h"
#include "tensor/kernels.h"

namespace gradpool::bench {
namespace {

constexpr int64_t kElements = int64_t{32} << 20;
// The inputs repeat with this period, so a small model tells what a large one must hold.
constexpr int64_t kPeriod = 1021;
constexpr int kRepeats = 7;
constexpr size_t kMostTerms = 4;
constexpr size_t kMostArrays = kMostTerms + 1 + kMaxSlots;

Tensor Repeated(const Tensor& period) {
  Tensor result = Tensor::Uninitialized(period.dtype(), {kElements});
  for (size_t at = 0; at < result.byte_size(); at += period.byte_size()) {
    std::memcpy(result.mutable_data() + at, period.data(),
                std::min(period.byte_size(), result.byte_size() - at));
  }
  return result;
}

void CheckRepeats(const Tensor& large, const Tensor& period) {
  GP_CHECK(std::memcmp(large.data(), period.data(), period.byte_size()) == 0);
  GP_CHECK(std::memcmp(large.data(), large.data() + period.byte_size(),
                       large.byte_size() - period.byte_size()) == 0);
}

Tensor Wave(size_t phase) {
  std::vector<float> values(kPeriod);
  for (size_t i = 0; i < values.size(); ++i) values[i] = std::sin(static_cast<float>(i + phase));
  return Tensor::Vector(values);
}

// One variable, and what a model puts around it.
class Trained {
 public:
  Trained(const Optimizer& optimizer, int64_t size, Executor& executor)
      : spec_(std::make_shared<ModelSpec>(
            ModelSpec{.variables = {{"w", Tensor::Outline(DType::kFloat32, {size})}},
                      .optimizer = optimizer})),
        kind_(spec_, executor),
        parameters_(spec_, {{"w", Tensor::Full(DType::kFloat32, {size}, 1)}}, executor, *budget_),
        update_{0, HyperparametersOf(*spec_)} {}

  void Step(std::span<const Tensor> gradients) {
    BundleSum sum = kind_.NewSum();
    for (const Tensor& gradient : gradients) sum.Add({"", {{"w", gradient}}}, /*closed=*/true);
    GP_CHECK(parameters_.Apply(*parameters_.BeginEnding(std::move(sum), update_)).grad_norm > 0);
    ++update_.step;
  }

  const BundleKind& kind() const { return kind_; }
  const Tensor& weights() const { return parameters_.variables().at("w"); }

 private:
  std::shared_ptr<const ModelSpec> spec_;
  std::shared_ptr<MemoryBudget> budget_ = std::make_shared<MemoryBudget>(uint64_t{1} << 40);
  BundleKind kind_;
  Parameters parameters_;
  Parameters::Update update_;
};

class Bandwidth {
 public:
  explicit Bandwidth(Executor& executor) : executor_(executor) {
    for (size_t i = 0; i < kMostTerms; ++i) {
      gradients_.push_back(Repeated(periods_.emplace_back(Wave(i))));
    }
    for (size_t i = 0; i < kMostArrays; ++i) {
      Tensor& array = plain_.emplace_back(Tensor::Zeros(DType::kFloat32, {kElements}));
      arrays_.push_back(array.mutable_values<float>().data());
    }
  }

  void MeasureCheckAndFold() {
    const Trained model(Sgd{}, kElements, executor_);
    Bundle push = {"", {{"w", gradients_[0]}}};
    Compare("finite check", {.reads = 1}, kElements,
            [&] { GP_CHECK(model.kind().Validate(push).ok()); });

    BundleSum sum = model.kind().NewSum();
    Tensor expected = Tensor::Zeros(DType::kFloat32, {kPeriod});
    Compare("fold", {.reads = 1, .updates = 1}, kElements, [&] {
      sum.Add(push, /*closed=*/false);
      for (int64_t i = 0; i < kPeriod; ++i) {
        expected.mutable_values<float>()[i] += periods_[0].values<float>()[i];
      }
    });
    CheckRepeats(sum.Finish(/*steady=*/false).gradients[0].dense.first(), expected);
  }

  void MeasureStep(const char* name, const Optimizer& optimizer, size_t slots) {
    Trained large(optimizer, kElements, executor_);
    Trained small(optimizer, kPeriod, InlineExecutor());
    for (const size_t terms : {size_t{1}, kMostTerms}) {
      Compare(absl::StrFormat("%s step, %d term%s", name, terms, terms == 1 ? "" : "s"),
              {.reads = terms, .updates = 1 + slots}, kElements, [&] {
                large.Step(std::span(gradients_).first(terms));
                small.Step(std::span(periods_).first(terms));
              });
    }
    CheckRepeats(large.weights(), small.weights());
  }

  void MeasureConversions(DType dtype) {
    Tensor narrow = Tensor::Uninitialized(dtype, {kElements});
    Tensor wide = Tensor::Uninitialized(DType::kFloat32, {kElements});
    Blocks blocks;
    blocks.Add(0, kElements);
    Compare(absl::StrFormat("to %s", DTypeName(dtype)), {.reads = 2, .writes = 1}, kElements / 2,
            [&] {
              blocks.Run(executor_, [&](const Blocks::Block& block) {
                kernels::Store(
                    gradients_[0].values<float>().subspan(block.begin, block.end - block.begin),
                    dtype, narrow.mutable_data() + block.begin * SizeOf(dtype));
              });
            });
    Compare(absl::StrFormat("from %s", DTypeName(dtype)), {.reads = 1, .writes = 2}, kElements / 2,
            [&] {
              blocks.Run(executor_, [&](const Blocks::Block& block) {
                kernels::Load(
                    dtype, narrow.data() + block.begin * SizeOf(dtype), 1.0F,
                    wide.mutable_values<float>().subspan(block.begin, block.end - block.begin));
              });
            });
    // By way of float64, which is converted an element at a time.
    const Tensor rounded = periods_[0].Cast(DType::kFloat64).Cast(dtype).Cast(DType::kFloat64);
    CheckRepeats(wide, rounded.Cast(DType::kFloat32));
  }

 private:
  // `pass` moves as many bytes as `mix` does with arrays of `size` floats.
  void Compare(const std::string& name, Mix mix, size_t size, absl::FunctionRef<void()> pass) {
    Blocks blocks;
    blocks.Add(0, size);
    const auto plain_loop = [&] {
      blocks.Run(executor_,
                 [&](const auto& block) { Stream(mix, arrays_, block.begin, block.end); });
    };
    pass();  // It may allocate.
    std::vector<double> ours;
    std::vector<double> plain;
    for (int i = 0; i < kRepeats; ++i) {
      plain.push_back(Seconds(plain_loop));
      ours.push_back(Seconds(pass));
    }
    const size_t bytes = (mix.reads + 2 * mix.updates + mix.writes) * size * sizeof(float);
    const double gigabytes = static_cast<double>(bytes) / 1e9;
    absl::PrintF("%-24s %6.1f %8.1f %11.1f %5.0f%%\n", name, 1000 * Median(ours),
                 gigabytes / Median(ours), gigabytes / Median(plain),
                 100 * Median(plain) / Median(ours));
  }

  Executor& executor_;
  std::vector<Tensor> periods_;
  std::vector<Tensor> gradients_;
  std::vector<Tensor> plain_;
  std::vector<float*> arrays_;  // The elements of `plain_`.
};

}  // namespace

void MeasureBandwidth(Executor& executor) {
  absl::PrintF("%d Mi elements, medians of %d\n", kElements >> 20, kRepeats);
  absl::PrintF("%-24s %6s %8s %11s %6s\n", "pass", "ms", "GB/s", "plain GB/s", "ratio");
  Bandwidth bandwidth(executor);
  bandwidth.MeasureCheckAndFold();
  bandwidth.MeasureStep("SGD", Sgd{}, 0);
  bandwidth.MeasureStep("momentum", Sgd{.momentum = 0.9}, 1);
  bandwidth.MeasureStep("Adam", Adam{}, 2);
  bandwidth.MeasureStep("AdamW", AdamW{}, 2);
  bandwidth.MeasureStep("Adagrad", Adagrad{}, 1);
  bandwidth.MeasureStep("RMSprop", RmsProp{}, 1);
  bandwidth.MeasureStep("FTRL", Ftrl{}, 2);
  bandwidth.MeasureConversions(DType::kBFloat16);
  bandwidth.MeasureConversions(DType::kFloat16);
}

}  // namespace gradpool::bench
