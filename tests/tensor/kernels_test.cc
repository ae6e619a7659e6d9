#include "tensor/kernels.h"

#include <bit>
#include <cmath>
#include <limits>
#include <numeric>

#include "hwy/targets.h"
#include "tests/support/matchers.h"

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

}  // namespace
}  // namespace gradpool
