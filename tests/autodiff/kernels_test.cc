// The fused and vector kernels, at sizes with several blocks and a remainder: against plain
// formulas, on every instruction set that this CPU has, and on several threads.
#include <sys/wait.h>
#include <unistd.h>

#include <limits>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "hwy/targets.h"
#include "tests/autodiff/support.h"

namespace gradpool::autodiff {
namespace {

using Formula = std::function<Value(ValueSpan)>;

struct KernelCase {
  const char* name;
  std::vector<Shape> inputs;
  Formula fused;
  Formula plain;
};

// In float64 Pow is the C library's, so these use none of the vector kernels.
Value PlainExp(const Value& x) { return Pow(std::exp(1.0), x); }
Value PlainTanh(const Value& x) { return 1 - 2 / (PlainExp(2 * x) + 1); }
Value PlainSoftmax(const Value& x) { return PlainExp(x) / Sum(PlainExp(x), -1, true); }
Value PlainRms(const Value& x) { return x / Sqrt(Mean(Square(x), -1, true) + 1e-5); }

// For 2 heads. `visible` has ones and zeros.
Value PlainAttention(ValueSpan x, const Value& visible) {
  Values heads;
  for (size_t h = 0; h < 2; ++h) {
    const Value q = Split(x[0], -1, 2)[h];
    const Value scores = BatchMatMul(q, Split(x[1], -1, 2)[h], {.b = true});
    const Value powers = PlainExp(scores / std::sqrt(q.shape()[-1])) * visible;
    heads.push_back(BatchMatMul(powers / (Sum(powers, -1, true) + 1e-30), Split(x[2], -1, 2)[h]));
  }
  return Concat(heads, -1);
}

Value Noise(const Shape& shape, uint64_t seed) {
  EagerContext context;
  Random random(seed);
  return RandomNormal(context, shape, random);
}

std::vector<KernelCase> KernelCases() {
  using X = ValueSpan;
  const Shape rows = {3, 70, 53};
  const Shape row = {53};
  const std::vector<Shape> sequences = {{2, 70, 20}, {2, 70, 20}, {2, 70, 6}};
  const Value positions = Positions(Tensor::Outline(DType::kBool, {70}), 0);
  const Value earlier = positions <= Reshape(positions, {-1, 1});
  // So sparse that some of the first queries see nothing.
  const Value mask = Noise({2, 70, 70}, 1) > 0.5;
  const Value padding = Noise({2, 1, 19}, 2) > -0.5;
  const Value labels = ArgMax(Noise({210, 53}, 3));
  const auto ones = [](const Value& bools) { return Cast(bools, DType::kFloat64); };
  return {
      {"Exp", {rows}, [](X x) { return Exp(x[0]); }, [](X x) { return PlainExp(x[0]); }},
      {"Tanh", {rows}, [](X x) { return Tanh(x[0]); }, [](X x) { return PlainTanh(x[0]); }},
      {"Sigmoid",
       {rows},
       [](X x) { return Sigmoid(x[0]); },
       [](X x) { return 1 / (1 + PlainExp(-x[0])); }},
      {"Gelu",
       {rows},
       [](X x) { return Gelu(x[0]); },
       [](X x) { return x[0] * (1 + Erf(x[0] / std::sqrt(2))) / 2; }},
      {"GeluApproximate",
       {rows},
       [](X x) { return Gelu(x[0], true); },
       [](X x) {
         const Value inner = std::sqrt(2 / std::acos(-1)) * (x[0] + 0.044715 * Pow(x[0], 3));
         return x[0] * (1 + PlainTanh(inner)) / 2;
       }},
      {"Softmax",
       {rows},
       [](X x) { return Softmax(x[0]); },
       [](X x) { return PlainSoftmax(x[0]); }},
      {"LogSoftmax",
       {rows},
       [](X x) { return LogSoftmax(x[0]); },
       [](X x) { return Log(PlainSoftmax(x[0])); }},
      {"CrossEntropy",
       {{210, 53}},
       [=](X x) { return SparseSoftmaxCrossEntropyWithLogits(x[0], labels); },
       [=](X x) { return -Log(Sum(TakeAlong(PlainSoftmax(x[0]), Reshape(labels, {-1, 1})), -1)); }},
      {"LayerNorm",
       {rows, row, row},
       [](X x) { return LayerNorm(x[0], x[1], x[2]); },
       [](X x) { return PlainRms(x[0] - Mean(x[0], -1, true)) * x[1] + x[2]; }},
      {"RmsNorm",
       {rows, row},
       [](X x) { return RmsNorm(x[0], x[1]); },
       [](X x) { return PlainRms(x[0]) * x[1]; }},
      {"Linear",
       {rows, {53, 250}, {250}},
       [](X x) { return Linear(x[0], x[1], x[2]); },
       [](X x) { return BatchMatMul(x[0], x[1]) + x[2]; }},
      {"Transpose",
       {rows},
       [](X x) { return Transpose(x[0], {1, 0, 2}); },
       [](X x) { return Transpose(Transpose(x[0], {2, 1, 0}), {1, 2, 0}); }},
      {"CausalAttention", sequences,
       [](X x) { return Attention(x[0], x[1], x[2], {.heads = 2, .causal = true}); },
       [=](X x) { return PlainAttention(x, ones(earlier)); }},
      {"CausalMaskedAttention", sequences,
       [=](X x) { return Attention(x[0], x[1], x[2], {.heads = 2, .causal = true, .mask = mask}); },
       [=](X x) { return PlainAttention(x, ones(earlier) * ones(mask)); }},
      {"PaddedCrossAttention",
       {{2, 70, 20}, {2, 19, 20}, {2, 19, 6}},
       [=](X x) { return Attention(x[0], x[1], x[2], {.heads = 2, .mask = padding}); },
       [=](X x) { return PlainAttention(x, ones(padding)); }},
  };
}

// The output and the gradients, as float64.
Values OutputAndGradients(const Formula& formula, const std::vector<Shape>& shapes, DType dtype) {
  EagerContext context;
  Tape tape(context);
  Values inputs;
  for (const Shape& shape : shapes) {
    inputs.push_back(tape.Watch(Noise(shape, 10 + inputs.size()).tensor().Cast(dtype)));
  }
  const Value y = formula(inputs);
  Values results = tape.Gradients(context, {y}, inputs, {Cast(Noise(y.shape(), 9), dtype)});
  results.insert(results.begin(), y);
  for (Value& result : results) result = Cast(result, DType::kFloat64);
  return results;
}

void ExpectClose(ValueSpan actual, ValueSpan expected, double tolerance) {
  for (size_t i = 0; i < expected.size(); ++i) {
    ASSERT_EQ(actual[i].type(), expected[i].type());
    EXPECT_LE(Max(Abs(actual[i] - expected[i])).item(), tolerance * Max(Abs(expected[i])).item())
        << "result " << i;
  }
}

void OnEachInstructionSet(const std::function<void()>& check) {
  const absl::Cleanup restore = [] { hwy::SetSupportedTargetsForTest(0); };
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    check();
  }
}

TEST(KernelsTest, AgreeWithPlainFormulasOnEachInstructionSet) {
  for (const KernelCase& c : KernelCases()) {
    SCOPED_TRACE(c.name);
    const Values expected = OutputAndGradients(c.plain, c.inputs, DType::kFloat64);
    OnEachInstructionSet([&] {
      ExpectClose(OutputAndGradients(c.fused, c.inputs, DType::kFloat64), expected, 1e-13);
      ExpectClose(OutputAndGradients(c.fused, c.inputs, DType::kFloat32), expected, 2e-6);
    });
  }
}

TEST(KernelsTest, ExpTanhAndErfAreAccurateOverTheirWholeRange) {
  OnEachInstructionSet([] {
    for (const DType dtype : {DType::kFloat32, DType::kFloat64}) {
      const bool is_float = dtype == DType::kFloat32;
      const double last_place = is_float ? 0x1p-23 : 0x1p-52;
      const double least = is_float ? 0x1p-149 : 0x1p-1074;
      Doubles points;
      for (int i = -1100; i <= 880; ++i) points.push_back(i * (is_float ? 0.1007 : 0.806));
      for (int i = -300; i < 40; ++i) points.push_back(std::pow(1.1, i));
      const Tensor x = Numbers(points).Cast(dtype);
      const Doubles exact = x.ToDoubles(), exps = Elements(Exp(x)), tanhs = Elements(Tanh(x));
      const Doubles erfs = Elements(Erf(x));
      for (size_t i = 0; i < exact.size(); ++i) {
        const double erf = std::erf(exact[i]);
        ASSERT_NEAR(erfs[i], erf, 4 * last_place * std::abs(erf)) << exact[i];
        const double exp = std::exp(exact[i]), tanh = std::tanh(exact[i]);
        ASSERT_NEAR(exps[i], exp, 2 * last_place * exp + least) << exact[i];
        ASSERT_NEAR(tanhs[i], tanh, 4 * last_place * std::abs(tanh)) << exact[i];
      }
    }
  });
}

TEST(KernelsTest, LogAndPowAgreeWithTheCLibrary) {
  constexpr double kEndless = std::numeric_limits<double>::infinity();
  const Doubles special = {0,   -0.0, 1,    -1, 2,        -2,        3,           -3,
                           0.5, -1.5, 1e-3, 70, kEndless, -kEndless, std::nan("")};
  Doubles points = special;
  for (int i = -745; i < 709; i += 3) points.push_back(std::exp(i));
  for (int i = -100; i < 100; ++i) points.push_back(1 + i * 0.00713);
  const auto agrees = [](double actual, double expected, double last_places) {
    if (std::isnan(expected)) return std::isnan(actual);
    return std::signbit(actual) == std::signbit(expected) &&
           (actual == expected || std::abs(actual / expected - 1) <= last_places);
  };
  OnEachInstructionSet([&] {
    for (const DType dtype : {DType::kFloat32, DType::kFloat64}) {
      const Tensor x = Numbers(points).Cast(dtype);
      const Doubles exact = x.ToDoubles(), logs = Elements(Log(x));
      for (size_t i = 0; i < exact.size(); ++i) {
        ASSERT_PRED3(agrees, logs[i], std::log(exact[i]),
                     dtype == DType::kFloat32 ? 0x1p-22 : 0x1p-51);
      }
    }
    const Tensor x = Numbers(points).Cast(DType::kFloat32);
    const Tensor y = Numbers(special).Cast(DType::kFloat32);
    const Doubles by_base = Elements(Pow(Reshape(x, {-1, 1}), y));
    const Doubles by_exponent = Elements(Pow(x, Reshape(y, {-1, 1})));
    for (size_t i = 0; i < points.size(); ++i) {
      for (size_t j = 0; j < special.size(); ++j) {
        const float expected = std::pow(x.values<float>()[i], y.values<float>()[j]);
        ASSERT_PRED3(agrees, by_base[i * special.size() + j], expected, 0x1p-23) << i << ", " << j;
        ASSERT_PRED3(agrees, by_exponent[j * points.size() + i], expected, 0x1p-23);
      }
    }
  });
}

TEST(KernelsTest, SoftmaxIgnoresMinusInfinityAndShowsNan) {
  constexpr float kEndless = std::numeric_limits<float>::infinity();
  OnEachInstructionSet([&] {
    EXPECT_THAT(Elements(Softmax(test::Floats({-kEndless, 1e30F, 1e30F}))),
                ElementsAre(0, 0.5, 0.5));
    EXPECT_THAT(Elements(Softmax(test::Floats({1, std::nanf(""), 2}))),
                testing::Each(testing::IsNan()));
  });
}

TEST(KernelsTest, LayerNormKeepsTheVarianceOfARowFarFromZero) {
  const Value y =
      LayerNorm(test::Floats({9999, 10001}), test::Floats({1, 1}), test::Floats({0, 0}), 0);
  EXPECT_THAT(Elements(y), ElementsAre(-1, 1));
}

TEST(KernelsTest, ThreadsChangeOnlyTheRounding) {
  using X = ValueSpan;
  const Shape rows = {7, 101, 131};
  const Shape row = {131};
  const std::vector<std::pair<std::vector<Shape>, Formula>> cases = {
      {{rows, row, row}, [](X x) { return LayerNorm(Gelu(x[0]) * x[1], x[1], x[2]); }},
      {{rows}, [](X x) { return Softmax(Transpose(Tanh(x[0]), {2, 0, 1})); }},
      {{rows, {131, 50}, {50}}, [](X x) { return Linear(x[0], x[1], x[2]); }},
      {{{50, 131}, {701, 131}}, [](X x) { return MatMul(x[0], x[1], {.b = true}); }},
      {{rows, {131, 50}}, [](X x) { return BatchMatMul(x[0], x[1]); }},
      {{rows, rows, rows}, [](X x) { return Attention(x[0], x[1], x[2], {.causal = true}); }},
      {{rows}, [](X x) { return TopK(x[0], 3).values; }},
      {{rows},
       [](X x) {
         Random random(1);
         return Dropout(x[0], 0.5, random);
       }},
  };
  const absl::Cleanup restore = [] { Must(SetThreads(1)); };
  for (size_t i = 0; i < cases.size(); ++i) {
    SCOPED_TRACE(i);
    const auto& [shapes, formula] = cases[i];
    Must(SetThreads(1));
    const Values expected = OutputAndGradients(formula, shapes, DType::kFloat64);
    Must(SetThreads(3));
    ExpectClose(OutputAndGradients(formula, shapes, DType::kFloat64), expected, 1e-13);
  }
  EXPECT_TRUE(Fails(SetThreads(0), kInvalid, {"is 0, expected 1 to"}));
  EXPECT_EQ(Threads(), 3);
}

TEST(KernelsTest, WorkersShareTheThreadsWhileTheirNumberChanges) {
  const absl::Cleanup restore = [] { Must(SetThreads(1)); };
  const Tensor ones = Tensor::Full(DType::kFloat32, {100'000}, 1);
  const auto work = [&](int worker) {
    for (int i = 0; i < 30; ++i) {
      if (worker == 0 && i % 10 == 0) Must(SetThreads(2 + i / 10));
      EXPECT_EQ(Mean(ones * i + worker).item(), i + worker);
    }
  };
  const std::jthread workers[] = {std::jthread(work, 0), std::jthread(work, 1),
                                  std::jthread(work, 2)};
}

TEST(KernelsTest, TheChildOfAForkHasThreadsOfItsOwn) {
  const absl::Cleanup restore = [] { Must(SetThreads(1)); };
  const Tensor ones = Tensor::Full(DType::kFloat32, {256, 256}, 1);
  const auto multiplies = [&] { return Mean(MatMul(ones, ones)).item() == 256; };
  Must(SetThreads(2));
  ASSERT_TRUE(multiplies());
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    alarm(30);
    _exit(Threads() == 1 && multiplies() && SetThreads(3).ok() && multiplies() ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace gradpool::autodiff
