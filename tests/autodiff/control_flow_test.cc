// If, Case and While.
#include "tests/autodiff/support.h"

namespace gradpool::autodiff {
namespace {

// Replaces `y` by `step(i, y)` for each i below `count`.
Value Repeat(const Value& count, const Value& y,
             const std::function<Value(const Value& i, const Value& y)>& step) {
  return While(
      count.context(), [&](ValueSpan v) { return v[0] < count; },
      [&](ValueSpan v) { return Values{v[0] + 1, step(v[0], v[1])}; }, {Index(0), y})[1];
}

Value Choose(const Value& condition, const std::function<Value()>& then_value,
             const std::function<Value()>& else_value) {
  return If(
      condition, [&] { return Values{then_value()}; }, [&] { return Values{else_value()}; })[0];
}

// Of a table and ids: the sum of those rows, gathered one at a time.
Values SumOfRows(Context& /*context*/, ValueSpan x) {
  return {Repeat(Dimension(x[1], 0), Number(0), [&](const Value& i, const Value& sum) {
    return sum + Sum(Gather(x[0], Gather(x[1], i)));
  })};
}

class BothModesTest : public testing::TestWithParam<bool> {
 protected:
  static bool traced() { return GetParam(); }

  // The result, and then its gradient for each input.
  static Values Differentiate(const Program& program, const std::vector<Tensor>& inputs) {
    return (traced() ? RunTraced : RunEagerly)(WithGradients(program), inputs);
  }
};

INSTANTIATE_TEST_SUITE_P(ControlFlow, BothModesTest, testing::Bool(),
                         [](const auto& mode) { return mode.param ? "Traced" : "Eager"; });

TEST_P(BothModesTest, ALoopGathersFromAnOuterTensor) {
  const Values results = Differentiate(SumOfRows, {Numbers({4, 6, 0}), Ids({0, 2, 0})});
  EXPECT_EQ(results[0].item(), 8);
  EXPECT_THAT(Elements(results[1]), ElementsAre(2, 0, 1));
  EXPECT_EQ(results[1].is_sparse(), !traced());
}

TEST_P(BothModesTest, ALoopOfNoIterationsGivesZerosOrNothing) {
  const Value gradient = Differentiate(SumOfRows, {Numbers({4, 6, 0}), Ids({})})[1];
  ASSERT_EQ(bool{gradient}, traced());
  if (traced()) {
    EXPECT_THAT(Elements(gradient), ElementsAre(0, 0, 0));
  }
}

TEST_P(BothModesTest, ALoopInsideAConditional) {
  const Program program = [](Context&, ValueSpan in) {
    const Value &x = in[0], &w = in[1], &count = in[2];
    const auto loop = [&] {
      return Repeat(count, x, [&](auto&, const Value& y) { return y * w; });
    };
    return Values{Choose(count > 0, loop, [&] { return 2 * x * w; })};
  };
  const Values looped = Differentiate(program, {Number(2), Number(3), Index(3)});
  EXPECT_EQ(looped[1].item(), 27);
  EXPECT_EQ(looped[2].item(), 54);
  const Values plain = Differentiate(program, {Number(2), Number(3), Index(0)});
  EXPECT_EQ(plain[1].item(), 6);
  EXPECT_EQ(plain[2].item(), 4);
}

TEST_P(BothModesTest, SixDoublingsGive64AndAPassThroughLoop1) {
  const auto gradient = [](const std::function<Value(const Value&, const Value&)>& step) {
    const Program loop = [&](Context&, ValueSpan x) { return Values{Repeat(x[1], x[0], step)}; };
    return Differentiate(loop, {Number(5), Index(6)})[1].item();
  };
  EXPECT_EQ(gradient([](auto&, const Value& y) { return y + y; }), 64);
  EXPECT_EQ(gradient([](auto&, const Value& y) { return y; }), 1);
}

TEST_P(BothModesTest, SparseGradientsMeetDenseOnes) {
  const Program mixed = [](Context&, ValueSpan e) {
    return Values{Gather(e[0], Index(0)) + Gather(e[0], Index(0)) + Sum(e[0] * e[0])};
  };
  const Program scaled = [](Context&, ValueSpan e) { return Values{Gather(2 * e[0], Index(1))}; };
  EXPECT_THAT(Elements(Differentiate(mixed, {Numbers({1, 2, 3})})[1]), ElementsAre(4, 4, 6));
  EXPECT_THAT(Elements(Differentiate(scaled, {Numbers({1, 2, 3})})[1]), ElementsAre(0, 2, 0));
}

TEST_P(BothModesTest, OneBranchGathersAndTheOtherUsesTheWholeTable) {
  const Program program = [](Context&, ValueSpan x) {
    return Values{
        Choose(x[1], [&] { return Gather(x[0], Index(1)); }, [&] { return Sum(x[0] * x[0]); })};
  };
  const Value gathered = Differentiate(program, {Numbers({1, 2, 3}), Tensor::Scalar(true)})[1];
  EXPECT_THAT(gathered.slices().indices.ToDoubles(), ElementsAre(1));
  EXPECT_THAT(Elements(gathered), ElementsAre(0, 1, 0));
  const Value whole = Differentiate(program, {Numbers({1, 2, 3}), Tensor::Scalar(false)})[1];
  EXPECT_EQ(whole.is_sparse(), traced());
  EXPECT_THAT(Elements(whole), ElementsAre(2, 4, 6));
}

TEST_P(BothModesTest, TheBranchNotTakenGivesNoNan) {
  const Program program = [](Context&, ValueSpan x) {
    return Values{Choose(x[0] > 0, [&] { return Sqrt(x[0]); }, [&] { return x[0]; })};
  };
  EXPECT_EQ(Differentiate(program, {Number(-1)})[1].item(), 1);
  EXPECT_EQ(Differentiate(program, {Number(0)})[1].item(), 1);
  EXPECT_EQ(Differentiate(program, {Number(4)})[1].item(), 0.25);
}

TEST_P(BothModesTest, SelectComputesBothSidesSoItsInputMustBeMadeSafe) {
  const Program naive = [](Context&, ValueSpan x) {
    return Values{Select(x[0] > 0, Sqrt(x[0]), x[0])};
  };
  const Program safe = [](Context&, ValueSpan x) {
    return Values{Select(x[0] > 0, Sqrt(Select(x[0] > 0, x[0], Number(1))), x[0])};
  };
  EXPECT_TRUE(std::isnan(Differentiate(naive, {Number(-1)})[1].item()));
  EXPECT_THAT(Elements(Differentiate(safe, {Numbers({-1, 0, 4})})[1]), ElementsAre(1, 1, 0.25));
}

TEST_P(BothModesTest, WhatOnlyTheOtherBranchUsesGetsZerosOrNothing) {
  const Program program = [](Context&, ValueSpan x) {
    return Values{Choose(x[0] > 0, [&] { return x[0]; }, [&] { return Sum(x[1]); })};
  };
  const Value gradient = Differentiate(program, {Number(1), Numbers({1, 2})})[2];
  ASSERT_EQ(bool{gradient}, traced());
  if (traced()) {
    EXPECT_THAT(Elements(gradient), ElementsAre(0, 0));
  }
}

TEST_P(BothModesTest, SlicesCanBeLoopVariables) {
  const Program program = [](Context&, ValueSpan x) {
    const Value first = MakeSlices(Gather(x[0], Index(0)), Index(0), x[0]);
    return Values{Repeat(x[1], first, [&](const Value& i, const Value& slices) {
      return MakeSlices(2 * ValuesOf(slices), IndicesOf(slices) + i, x[0]);
    })};
  };
  const Values results = Differentiate(program, {Numbers({5, 0, 0, 0}), Index(3)});
  EXPECT_THAT(results[0].slices().indices.ToDoubles(), ElementsAre(3));
  EXPECT_THAT(Elements(results[0]), ElementsAre(0, 0, 0, 40));
  EXPECT_THAT(Elements(results[1]), ElementsAre(8, 0, 0, 0));
}

TEST_P(BothModesTest, AWatchedConcreteValueGetsItsGradientInsideControlFlow) {
  const Program program = [](Context& context, ValueSpan x) {
    const Value w = Number(3);
    Tape tape(context);
    tape.Watch(context.Import(w));
    const auto scale = [&](const Value& y) {
      return Choose(y > 0, [&] { return y * w; }, [&] { return y; });
    };
    const Value y = Repeat(x[1], scale(x[0]), [&](auto&, const Value& z) { return scale(z); });
    return tape.Gradients(y, {w});
  };
  EXPECT_EQ((traced() ? RunTraced : RunEagerly)(program, {Number(2), Index(2)})[0].item(), 54);
}

TEST_P(BothModesTest, BranchesAgreeOnEachArgumentEvenIfTwoAreOneValue) {
  const Program program = [](Context& context, ValueSpan x) {
    const Types types = {x[0].type(), x[0].type()};
    const auto second = [](Context&, ValueSpan in) { return Values{Sum(in[1])}; };
    const auto gather = [](Context&, ValueSpan in) { return Values{Gather(in[0], Index(0))}; };
    return Operation(context, "If")
        .AddInputList({x[1], x[0], x[0]})
        .SetAttribute("then_branch", Trace("second", types, second))
        .SetAttribute("else_branch", Trace("gather", types, gather))
        .Execute();
  };
  const Value whole = Differentiate(program, {Numbers({1, 2}), Tensor::Scalar(true)})[1];
  EXPECT_FALSE(whole.is_sparse());
  EXPECT_THAT(Elements(whole), ElementsAre(1, 1));
  const Value gathered = Differentiate(program, {Numbers({1, 2}), Tensor::Scalar(false)})[1];
  EXPECT_EQ(gathered.is_sparse(), !traced());
  EXPECT_THAT(Elements(gathered), ElementsAre(1, 0));
}

TEST_P(BothModesTest, AnUnusedResultGetsZerosInATraceUnlessItsGradientIsStopped) {
  const auto gradient = [](Value (*wrap)(const Value&)) {
    const Function f = Trace("f", {NumberType()}, [&](Context&, ValueSpan x) {
      return Values{-x[0], wrap(Sqrt(x[0]))};
    });
    const Program call = [&](Context& context, ValueSpan x) { return Call(context, f, x); };
    return Differentiate(call, {Number(0)})[1].item();
  };
  EXPECT_THAT(gradient(Identity), testing::NanSensitiveDoubleEq(traced() ? std::nan("") : -1));
  EXPECT_EQ(gradient(StopGradient), -1);
}

TEST_P(BothModesTest, ASixteenBitTableGetsAGradientOfItsOwnDType) {
  const Program program = [](Context&, ValueSpan x) {
    return Values{Repeat(x[1], Number(0), [&](auto&, const Value& sum) {
      return sum + Sum(Cast(Gather(x[0], Ids({2, 0, 2})), DType::kFloat64));
    })};
  };
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    const Value gradient = Differentiate(program, {Tensor::Zeros(dtype, {3}), Index(4)})[1];
    EXPECT_EQ(gradient.dtype(), dtype);
    EXPECT_EQ(gradient.is_sparse(), !traced());
    EXPECT_THAT(Elements(gradient), ElementsAre(4, 0, 8));
  }
}

TEST_P(BothModesTest, MisuseIsAnError) {
  const auto fails = [](const std::function<void(const Value&)>& misuse, const char* message) {
    const Program program = [&](Context&, ValueSpan x) {
      misuse(x[0]);
      return Values{x[0]};
    };
    return Throws([&] { Differentiate(program, {Number(1)}); }, {message});
  };
  const Branch nothing = [] { return Values(); };
  const auto loop = [](const Value& x, const Value& condition, const Values& next) {
    While(x.context(), [&](ValueSpan) { return condition; }, [&](ValueSpan) { return next; }, {x});
  };
  EXPECT_TRUE(fails([&](const Value& x) { If(x, nothing, nothing); },
                    "the condition of If is float64[], expected bool[]"));
  EXPECT_TRUE(fails([&](const Value& x) { Case(Cast(x, DType::kInt32), {}); }, "one branch"));
  EXPECT_TRUE(fails([&](const Value& x) { loop(x, x, {x}); }, "the condition of While is float64"));
  EXPECT_TRUE(fails([&](const Value& x) { loop(x, x > 0, {x, x}); }, "2 values for 1 variables"));
  EXPECT_TRUE(fails([&](const Value& x) { loop(x, x > 0, {Numbers({1})}); },
                    "variable 0 of While is float64[], but the body gives float64[1]"));
}

TEST(TracedBranchTest, OutputsThatCannotBeReconciledAreNamed) {
  TracingContext context;
  const Value x = context.Placeholder("x", {DType::kFloat64, {2}});
  const Value condition = context.Placeholder("c", {DType::kBool, Shape{}});
  const auto fails = [&](const Values& first, const Values& second, const char* message) {
    return Throws([&] { If(condition, [&] { return first; }, [&] { return second; }); }, {message});
  };
  EXPECT_TRUE(fails({Value(), x}, {Value(), Index(1)},
                    "output 1: then_branch gives float64[2], else_branch gives int64[]"));
  EXPECT_TRUE(
      fails({ToSlices(x)}, {Number(1)},
            "output 0: then_branch gives slices of float64[2], else_branch gives float64[]"));
  EXPECT_TRUE(
      fails({x}, {Value()}, "output 0: then_branch gives float64[2], else_branch gives absent"));
  EXPECT_TRUE(fails({x, x}, {x}, "output 1 is missing from a branch: then_branch gives 2 outputs"));
  EXPECT_EQ(CountOps(context.graph(), "If"), 0);
}

TEST(TracedBranchTest, AValueCannotLeaveItsBranchExceptAsAResult) {
  TracingContext context;
  const Value x = context.Placeholder("x", NumberType());
  Value leaked;
  const Value y = Choose(x > 0, [&] { return leaked = Exp(x); }, [&] { return -x; });
  EXPECT_TRUE(Throws([&] { y + leaked; }, {"a trace that has ended"}));
  EXPECT_EQ(CountOps(context.graph(), "Exp"), 0) << "it belongs to the branch";
}

TEST(TracedLoopTest, AShapeThatChangesIsAnErrorWhenTheLoopRuns) {
  const Program grow = [](Context&, ValueSpan x) {
    return Values{Repeat(x[1], x[0], [](auto&, const Value& y) { return Concat({y, y}, 0); })};
  };
  EXPECT_TRUE(Throws([&] { RunTraced(grow, {Numbers({1}), Index(2)}); },
                     {"variable 1 of While is float64[1], but the body gives float64[2]"}));
}

TEST(TracedLoopTest, TheGradientOfATableIsMadeDenseOnceAfterTheLoop) {
  TracingContext context;
  RunTracedIn(context, WithGradients(SumOfRows), {Numbers({4, 6, 0}), Ids({0, 2, 0})});
  EXPECT_EQ(CountOps(context.graph(), "While"), 2) << "one forward and one backward";
  EXPECT_EQ(context.graph().nodes().back().op, "ToDense");
  const std::string bytes = Must(context.graph().Serialize());
  EXPECT_EQ(bytes.find("ToDense", bytes.find("ToDense", bytes.find("ToDense") + 1) + 1),
            std::string::npos)
      << "the one node's name and op, and none in any function";
}

// No machine could hold this table, so no iteration of either loop can have made it dense.
TEST(TracedLoopTest, WithTheOptionItStaysSparseEvenThroughNestedLoops) {
  constexpr int64_t kRows = int64_t{1} << 50;
  TracingContext context;
  Tape tape(context);
  const Value table = context.Placeholder("table", {DType::kFloat64, {kRows}});
  const Value count = context.Import(Index(3));
  tape.Watch(table);
  const Value sum = Repeat(count, Number(0), [&](const Value& i, const Value& outer) {
    return Repeat(count, outer,
                  [&](const Value& j, const Value& inner) { return inner + Gather(table, i + j); });
  });
  const Value gradient = tape.Gradients(sum, {table}, {.keep_sparse = true})[0];
  // Only the first rows are ever read, so only they need to exist.
  const Doubles first_rows(5);
  const Tensor feed = Tensor::Borrow(DType::kFloat64, {kRows}, first_rows.data(), nullptr);
  const Value slices = Fetch(context, {gradient}, {{"table", feed}})[0];
  EXPECT_THAT(Elements(IndicesOf(slices)), ElementsAre(0, 1, 2, 3, 4));
  EXPECT_THAT(Elements(ValuesOf(slices)), ElementsAre(1, 2, 3, 2, 1));
}

// From a table and an index to that table, handed on, and its row.
using Lookup = std::function<Values(Context&, const Value& table, const Value& i)>;

Values LookUp(Context& /*context*/, const Value& table, const Value& i) {
  return {table, Gather(table, i)};
}

Function LookUpFunction(const Lookup& lookup, const Value& table, const Value& i) {
  return Trace("look_up", {table.type(), i.type()},
               [&](Context& context, ValueSpan x) { return lookup(context, x[0], x[1]); });
}

Values LookUpInIf(Context& context, const Value& table, const Value& i) {
  const Branch branch = [&] { return LookUp(context, table, i); };
  return If(i < 1, branch, branch);
}

Values LookUpInCase(Context& context, const Value& table, const Value& i) {
  const Branch branch = [&] { return LookUp(context, table, i); };
  return Case(Cast(i, DType::kInt32), {branch, branch, branch});
}

Values LookUpInWhile(Context& context, const Value& table, const Value& i) {
  const auto body = [&](ValueSpan v) { return Values{v[0], Gather(v[0], i), v[2] + 1}; };
  return While(context, [](ValueSpan v) { return v[2] < 2; }, body, {table, Number(0), Index(0)});
}

Lookup InCall(const Lookup& lookup) {
  return [=](Context& context, const Value& table, const Value& i) {
    return Call(context, LookUpFunction(lookup, table, i), {table, i});
  };
}

// Of a table and a count: the sum of the squares of that many rows, and of the last one afterwards.
Program SquaresThrough(const Lookup& lookup) {
  return [=](Context& context, ValueSpan x) {
    const auto body = [&](ValueSpan v) {
      const Values found = lookup(context, v[1], v[0]);
      return Values{v[0] + 1, found[0], v[2] + Square(found[1])};
    };
    const Values last =
        While(context, [&](ValueSpan v) { return v[0] < x[1]; }, body, {Index(0), x[0], Number(0)});
    return Values{last[2] + Square(Gather(last[1], x[1] - 1))};
  };
}

TEST(TracedLoopTest, ATableThatIsHandedThroughInnerControlFlowStaysSparse) {
  const std::vector<Tensor> inputs = {Numbers({1, 2, 3, 4, 5}), Index(3)};
  for (const Lookup& lookup : std::vector<Lookup>{LookUpInIf, LookUpInCase, LookUpInWhile,
                                                  InCall(LookUp), InCall(LookUpInIf)}) {
    const Program first = WithGradients(SquaresThrough(lookup), {.keep_sparse = true});
    const Value gradient = RunTraced(first, inputs)[1];
    ASSERT_TRUE(gradient.is_sparse());
    EXPECT_THAT(Elements(IndicesOf(gradient)), ElementsAre(0, 1, 2));
    EXPECT_THAT(Elements(ValuesOf(gradient)), ElementsAre(2, 4, 12));
    const Program second =
        WithGradients([&](Context& context, ValueSpan x) { return Values{first(context, x)[1]}; });
    EXPECT_THAT(Elements(RunTraced(second, inputs)[1]), ElementsAre(2, 2, 4, 0, 0));
  }
}

TEST(TracedLoopTest, ATableThatOnlySeemsToBeHandedOnGetsItsTrueGradient) {
  const Lookup one_branch_doubles = [](Context& context, const Value& table, const Value& i) {
    return If(
        i < 1, [&] { return LookUp(context, table, i); },
        [&] { return LookUp(context, 2 * table, i); });
  };
  const Lookup inner_loop_swaps = [](Context& context, const Value& table, const Value& i) {
    const auto swap = [](ValueSpan v) { return Values{v[1], v[0], v[2] + 1}; };
    const Values last =
        While(context, [](ValueSpan v) { return v[2] < 1; }, swap, {table, 2 * table, Index(0)});
    return LookUp(context, last[0], i);
  };
  const Lookup gradient_is_attached = [](Context& context, const Value& table, const Value& i) {
    const Function same =
        Trace("same", {table.type()}, [](Context&, ValueSpan x) { return Values{x[0]}; });
    const Function triple = Trace("triple", {table.type(), table.type()},
                                  [](Context&, ValueSpan x) { return Values{3 * x[1]}; });
    return LookUp(context, Call(context, same.WithGradient(triple), {table})[0], i);
  };
  const std::vector<Tensor> inputs = {Numbers({1, 2, 3, 4}), Index(3)};
  for (const Lookup& lookup : {one_branch_doubles, inner_loop_swaps, gradient_is_attached}) {
    const Program program = WithGradients(SquaresThrough(lookup), {.keep_sparse = true});
    EXPECT_EQ(Elements(RunTraced(program, inputs)[1]), Elements(RunEagerly(program, inputs)[1]));
  }
}

TEST(TracedLoopTest, AnEagerTapeDifferentiatesATracedGradient) {
  const Program power = WithGradients([](Context&, ValueSpan x) {
    const Value count = x[0].context().Import(Index(3));
    return Values{Repeat(count, x[0], [&](auto&, const Value& y) { return y * x[0]; })};
  });
  const Function slope = Trace("slope", {NumberType()}, [&](Context& context, ValueSpan x) {
    return Values{power(context, x)[1]};
  });
  const Values results = RunEagerly(
      WithGradients([&](Context& context, ValueSpan x) { return Call(context, slope, x); }),
      {Number(2)});
  EXPECT_EQ(results[0].item(), 4 * 8);
  EXPECT_EQ(results[1].item(), 12 * 4);
}

TEST(TracedLoopTest, ALongLoopFitsTheStack) {
  const Tensor ids = Tensor::Zeros(DType::kInt64, {50'000});
  const Values results = RunTraced(WithGradients(SumOfRows), {Numbers({1, 2}), ids});
  EXPECT_THAT(Elements(results[1]), ElementsAre(50'000, 0));
}

}  // namespace
}  // namespace gradpool::autodiff
