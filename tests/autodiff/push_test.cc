// Gradients that go on to a real server.
#include "tests/autodiff/support.h"
#include "tests/support/local_server.h"

namespace gradpool::autodiff {
namespace {

TEST(PushTest, EitherResultOfAConditionalCanBePushedToTheSameVariable) {
  const Program loss = WithGradients([](Context&, ValueSpan x) {
    return If(
        x[1], [&] { return Values{Gather(x[0], Index(1))}; },
        [&] { return Values{Sum(x[0] * x[0])}; });
  });
  for (const auto run : {RunEagerly, RunTraced}) {
    const test::LocalServer server;
    const Client client = server.Connect();
    const Model model = Must(client.OpenModel(
        "model", {.variables = {{"e", Numbers({1, 2, 3})}}, .optimizer = Sgd{.lr = 0.25}}));
    const auto step = [&](bool gathers) {
      const Snapshot now = Must(model.Pull());
      const Value gradient = run(loss, {now.variables.at("e"), Tensor::Scalar(gathers)})[1];
      EXPECT_EQ(gradient.is_sparse(), gathers || run == RunTraced);
      const Snapshot next = Must(model.Step({{"e", gradient.tensor_or_slices()}}, now.step));
      return next.variables.at("e").ToDoubles();
    };
    EXPECT_THAT(step(true), ElementsAre(1, 1.75, 3));
    EXPECT_THAT(step(false), ElementsAre(0.5, 0.875, 1.5));
  }
}

}  // namespace
}  // namespace gradpool::autodiff
