// Learns y = 2a - 3b through a server in this process, and prints the two weights.
#include <cstdio>

#include "gradpool/autodiff.h"
#include "gradpool/client.h"
#include "gradpool/server.h"

using gradpool::Tensor;
namespace ad = gradpool::autodiff;

int main() {
  const Tensor inputs = Tensor::Of<float>({3, 2}, {1, 0, 0, 1, 1, 1});
  const Tensor targets = Tensor::Of<float>({3, 1}, {2, -3, -1});
  const auto loss = [&](const ad::Weights& w) {
    return Mean(Square(MatMul(inputs, w["w"]) - targets));
  };

  const gradpool::Server server = gradpool::Server::Start().value();
  const gradpool::Client client = gradpool::Connect(server.address()).value();
  const gradpool::ModelSpec spec = {.variables = {{"w", Tensor::Of<float>({2, 1}, {0, 0})}},
                                    .optimizer = gradpool::Sgd{.lr = 0.5}};
  const gradpool::Model model = client.OpenModel("line", spec).value();

  gradpool::Snapshot now = model.Pull().value();
  while (now.step < 50) {
    now =
        model.Step(ad::ValueAndGradients(now.variables, loss).value().gradients, now.step).value();
  }
  const auto w = now.variables.at("w").values<float>();
  std::printf("%.3f %.3f\n", w[0], w[1]);
}
