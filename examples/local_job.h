// A training job inside one process, so that an example runs with one command. In a real job the
// server is `gradpool serve`, and each worker is a process that connects and opens the model.
#pragma once

#include <cstdio>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "gradpool/autodiff/error.h"
#include "gradpool/client.h"
#include "gradpool/server.h"

namespace gradpool::examples {

class LocalJob {
 public:
  // Every step waits for all the workers.
  LocalJob(ModelSpec spec, int workers, const ServerOptions& options = {})
      : server_(autodiff::OrThrow(Server::Start(options))) {
    spec.settings.quorum = workers;
    for (int i = 0; i < workers; ++i) {
      clients_.push_back(autodiff::OrThrow(Connect(server_.address())));
      models_.push_back(autodiff::OrThrow(clients_.back().OpenModel("example", spec)));
    }
  }

  const Model& model() const { return models_.front(); }

  // Runs `work` on a thread for each worker. Throws the first failure, which ends the others too.
  void Run(const std::function<void(const Model&, int worker)>& work) const {
    absl::Status failure;
    std::once_flag failed;
    const auto run_one = [&](int worker) {
      const absl::Status status = autodiff::Try([&] { work(models_[worker], worker); });
      if (status.ok()) return;
      std::call_once(failed, [&] { failure = status; });
      for (const Client& client : clients_) client.Close();
    };
    std::vector<std::jthread> threads;
    threads.reserve(models_.size());
    for (int i = 0; i < std::ssize(models_); ++i) threads.emplace_back(run_one, i);
    threads.clear();
    autodiff::OrThrow(failure);
  }

 private:
  Server server_;
  std::vector<Client> clients_;
  std::vector<Model> models_;
};

// The body of main: prints the test accuracy that `train` gives, and fails if it is below `goal`.
inline int ReportAccuracy(double (*train)(), double goal) {
  const absl::StatusOr<double> accuracy = autodiff::Try(train);
  if (!accuracy.ok()) {
    std::fprintf(stderr, "%s\n", accuracy.status().ToString().c_str());
    return 1;
  }
  std::printf("test accuracy %.4f\n", *accuracy);
  if (*accuracy >= goal) return 0;
  std::fprintf(stderr, "that is below the %.2f that this example should reach\n", goal);
  return 1;
}

}  // namespace gradpool::examples
