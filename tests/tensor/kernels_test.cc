#include "tensor/kernels.h"

#include <bit>
#include <cmath>
#include <limits>
#include <numeric>

#include "hwy/targets.h"
#include "tensor/int4.h"
#include "tensor/row_sums.h"
#include "tests/support/matchers.h"
#include "tests/tensor/old_cpu.h"

namespace gradpool {
namespace {

// Runs each test on every instruction set that this CPU has.
class KernelsTest : public testing::TestWithParam<int64_t> {
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

INSTANTIATE_TEST_SUITE_P(Targets, KernelsTest,
                         testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& target) { return hwy::TargetName(target.param); });

TEST_P(KernelsTest, PacksFourBitsAndLeavesExactlyWhatItHasNotPacked) {
  for (const float largest : {0.F, 1e-35F, 1.F, 3e20F, std::numeric_limits<float>::max()}) {
    for (const size_t size : {0, 1, 31, 32, 33, 1000}) {
      std::vector<float> values(size);
      for (size_t i = 0; i < size; ++i) values[i] = largest * std::cos(static_cast<float>(i * i));
      std::vector<float> rest = values;
      std::vector<float> unpacked(size);
      Unpack(PackInt4(rest), unpacked);
      for (size_t i = 0; i < size; ++i) {
        ASSERT_EQ(rest[i], values[i] - unpacked[i]) << largest << " at " << i;
        ASSERT_LE(std::abs(rest[i]), std::max(largest / 13.8F, 1e-30F)) << largest << " at " << i;
      }
    }
  }
}

TEST_P(KernelsTest, LaysFourBitCodesOutAsTheProtocolSays) {
  std::vector<float> values(32);
  values[0] = 14;
  values[1] = -2;
  values[16] = -14;
  const Int4Blocks packed = PackInt4(values);
  EXPECT_EQ(packed.scales.item(), 2);
  EXPECT_EQ(static_cast<uint32_t>(packed.codes.values<int32_t>()[0]), 0x8888871F);
}

TEST_P(KernelsTest, SumsChosenRowsOfAnyWidthAndWritesNothingBesideThem) {
  const std::vector<int64_t> picks = {2, 0, 2, 1, 1};
  const std::vector<int64_t> bounds = {0, 3, 3, 4, 5};
  const std::vector<float> weights = {1, -2, 0.5, 4, 8};
  for (const int64_t width : {1, 3, 4, 7, 16, 24, 64, 255, 272}) {
    for (const bool is_weighted : {false, true}) {
      std::vector<float> rows(3 * width);
      std::iota(rows.begin(), rows.end(), 1);
      Tensor out = Tensor::Full(DType::kFloat32, {4, 2 * width}, -1);
      std::vector<double> expected = out.ToDoubles();
      for (int64_t sum = 0; sum < 3; ++sum) {
        for (int64_t i = 0; i < width; ++i) {
          double& total = expected[sum * 2 * width + i] = 0;
          for (int64_t pick = bounds[sum]; pick < bounds[sum + 1]; ++pick)
            total += rows[picks[pick] * width + i] * (is_weighted ? weights[pick] : 1);
        }
      }
      const auto floats = static_cast<size_t>(width);
      kernels::SumRows({floats, rows.data(), floats, picks, is_weighted ? weights.data() : nullptr,
                        bounds, out.mutable_values<float>().data(), 2 * floats,
                        /*past_caches=*/is_weighted},
                       0, 3);
      EXPECT_EQ(out.ToDoubles(), expected) << width << " " << is_weighted;
    }
  }
}

template <typename Narrow>
void ExpectConversionsMatchScalarOnes() {
  std::vector<Narrow> every(65536 + 3);
  for (size_t i = 0; i < every.size(); ++i) every[i].bits = static_cast<uint16_t>(i);
  const Tensor wide = Tensor::Vector(every).Cast(DType::kFloat32);

  std::vector<float> probes;
  for (size_t i = 0; i + 1 < every.size(); ++i) {
    const auto value = static_cast<float>(every[i]);
    const float widened = wide.values<float>()[i];
    ASSERT_TRUE(widened == value || (std::isnan(widened) && std::isnan(value))) << i;
    const float tie = value / 2 + static_cast<float>(every[i + 1]) / 2;
    probes.insert(probes.end(),
                  {value, tie, std::nextafter(tie, 0.F), std::nextafter(tie, 2 * tie)});
  }
  probes.insert(probes.end(), {65519.9F, 65520.F, 1e30F, std::numeric_limits<float>::max()});
  const Tensor narrow = Tensor::Vector(probes).Cast(DTypeOf<Narrow>());
  for (size_t i = 0; i < probes.size(); ++i) {
    ASSERT_EQ(narrow.values<Narrow>()[i].bits, Narrow(probes[i]).bits) << probes[i];
  }
}

TEST_P(KernelsTest, ConvertsEveryFloat16AndEveryTie) {
  ExpectConversionsMatchScalarOnes<Float16>();
}

TEST_P(KernelsTest, ConvertsEveryBFloat16AndEveryTie) {
  ExpectConversionsMatchScalarOnes<BFloat16>();
}

constexpr DType kFloats[] = {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64};

TEST_P(KernelsTest, ScalesAddsAndDividesWholeVectorsAndTails) {
  std::vector<double> ramp(67);
  std::iota(ramp.begin(), ramp.end(), 0);
  for (const DType dtype : kFloats) {
    const Tensor in = Tensor::Vector(ramp).Cast(dtype);
    VisitWideType(dtype, [&]<typename T>(T) {
      std::vector<T> out(ramp.size());
      kernels::Load(dtype, in.data(), T{2}, std::span(out));
      kernels::Accumulate(dtype, in.data(), T{4}, std::span(out));
      kernels::Divide(std::span(out), T{6});
      EXPECT_THAT(out, testing::ElementsAreArray(ramp));
      EXPECT_EQ(kernels::SumOfSquares(std::span<const T>(out)), 66 * 67 * 133 / 6);
    });
    EXPECT_EQ(kernels::RoughSquares(dtype, in.data(), ramp.size()), 66 * 67 * 133 / 6);
  }
}

template <typename T>
void ExpectOnePassToMatchMany(const std::vector<DType>& dtypes, size_t num_terms) {
  constexpr size_t kBegin = 3;
  constexpr size_t kSize = 203;
  std::vector<Tensor> tensors;
  std::vector<kernels::Term> terms;
  std::vector<T> expected(kSize);
  for (size_t term = 0; term < num_terms; ++term) {
    std::vector<double> values(kBegin + kSize);
    for (size_t i = 0; i < values.size(); ++i) values[i] = std::sin(i + 1000 * term);
    const DType dtype = dtypes[term % dtypes.size()];
    const std::byte* in = tensors.emplace_back(Tensor::Vector(values).Cast(dtype)).data();
    const auto scale = static_cast<T>(0.3 + static_cast<double>(term));
    terms.push_back({in, dtype, scale});
    if (term == 0) {
      kernels::Load(dtype, in + kBegin * SizeOf(dtype), scale, std::span(expected));
    } else {
      kernels::Accumulate(dtype, in + kBegin * SizeOf(dtype), scale, std::span(expected));
    }
  }
  std::vector<T> out(kSize);
  kernels::Sum(terms, kBegin, std::span(out));
  EXPECT_EQ(out, expected);

  kernels::Divide(std::span(expected), T{7});
  const double squares = kernels::SumOfSquares(std::span<const T>(expected));
  EXPECT_NEAR(kernels::Mean(terms, kBegin, T{7}, std::span(out)), squares, squares * 1e-13);
  EXPECT_EQ(out, expected);
}

TEST_P(KernelsTest, SumsManyTermsToTheBitsOfAddingThemInTurn) {
  for (const size_t num_terms : {1, 2, 4, 8, 9, 23}) {
    SCOPED_TRACE(num_terms);
    ExpectOnePassToMatchMany<float>({DType::kBFloat16, DType::kFloat32, DType::kFloat16},
                                    num_terms);
    ExpectOnePassToMatchMany<double>({DType::kFloat64}, num_terms);
  }
}

TEST_P(KernelsTest, FindsANonFiniteElementAnywhere) {
  for (const DType dtype : kFloats) {
    std::vector<double> values(67, -60000);
    EXPECT_TRUE(kernels::AllFinite(dtype, Tensor::Vector(values).Cast(dtype).data(), 67));
    for (double& value : values) {
      for (const double bad : {std::nan(""), HUGE_VAL, -HUGE_VAL}) {
        value = bad;
        ASSERT_FALSE(kernels::AllFinite(dtype, Tensor::Vector(values).Cast(dtype).data(), 67));
      }
      value = 1;
    }
  }
}

TEST(FullOldCpuTest, RunsTheKernels) { test::ExpectToPassOnOldCpus("*KernelsTest.*"); }

}  // namespace
}  // namespace gradpool
