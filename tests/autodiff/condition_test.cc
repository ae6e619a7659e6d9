// Values in C++'s own conditions.
#include "tests/autodiff/support.h"

namespace gradpool::autodiff {
namespace {

TEST(ConditionTest, AComparisonOfOneElementSteersCpp) {
  const Value five = Number(5);
  EXPECT_FALSE(five < 0.01);
  EXPECT_TRUE(five > 0.01);
  EXPECT_TRUE(!Equal(five, Number(4)));
  EXPECT_FALSE(five > 1 && five < 2);
  EXPECT_FALSE(five < 1 || five > 9);
  EXPECT_EQ(five < 1 ? "small" : "large", std::string("large"));
  EXPECT_FALSE(Value(Numbers({5})) < 1);
  EXPECT_EQ(std::max(five, Value(Number(2))).item(), 5);
}

TEST(ConditionTest, ATapeSeesTheIterationsOfACppLoop) {
  const Program square_until_100 = [](Context&, ValueSpan x) {
    Value y = x[0];
    for (int i = 0; i < 5 && y < 100; ++i) y = Square(y);
    return Values{y};
  };
  const Values results = RunEagerly(WithGradients(square_until_100), {Number(2)});
  EXPECT_EQ(results[0].item(), 256);
  EXPECT_EQ(results[1].item(), 8 * 128);
  EXPECT_TRUE(Throws([&] { RunTraced(square_until_100, {Number(2)}); },
                     {"bool[] is being traced", "If, While or Select"}));
}

TEST(ConditionTest, ABoolOfManyElementsOrNoneIsAnError) {
  const auto test = [](const Doubles& x) { return Try([&] { return !(Value(Numbers(x)) < 3); }); };
  EXPECT_TRUE(Fails(test({1, 2}), kInvalid, {"one element", "bool[2]"}));
  EXPECT_TRUE(Fails(test({}), kInvalid, {"one element", "bool[0]"}));
}

TEST(ConditionTest, AGradientIsTrueIfItIsThereEvenIfZeroOrTraced) {
  const Program program = [](Context& context, ValueSpan x) {
    const Program times_zero = [](Context&, ValueSpan v) { return Values{0 * v[0]}; };
    Values results = WithGradients(times_zero)(context, x);
    EXPECT_TRUE(results[1]);
    EXPECT_FALSE(results[2]);
    return results;
  };
  for (const auto run : {RunEagerly, RunTraced}) {
    EXPECT_EQ(run(program, {Number(1), Number(2)})[1].item(), 0);
  }
}

TEST(ConditionTest, FalseIsNotAbsent) {
  EXPECT_TRUE(Value().is_absent());
  EXPECT_FALSE((Value(Number(1)) < 0).is_absent());

  // The bool passes through a call, a branch and a loop, with a tape on.
  const Program program = [](Context& context, ValueSpan x) -> Values {
    const Function negative =
        Trace("negative", {NumberType()}, [](Context&, ValueSpan v) { return Values{v[0] < 0}; });
    const Branch call = [&] { return Call(context, negative, x); };
    const auto body = [](ValueSpan v) {
      return Values{v[0] + 1, v[2] < 0, Select(v[1], v[2], 3 * v[2])};
    };
    return {While(context, [](ValueSpan v) { return v[0] < 2; }, body,
                  {Index(0), If(x[0] > 0, call, call)[0], x[0]})[2]};
  };
  for (const auto run : {RunEagerly, RunTraced}) {
    const Values results = run(WithGradients(program), {Number(2)});
    EXPECT_EQ(results[0].item(), 18);
    EXPECT_EQ(results[1].item(), 9);
  }
}

}  // namespace
}  // namespace gradpool::autodiff
