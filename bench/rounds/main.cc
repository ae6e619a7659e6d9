// The C++ processes of the round benchmarks. Python programs start them.
//
//   bench_rounds gradpool|bare-grpc|bare-shm      workers, which obey the orders of team.py
//   bench_rounds bare-grpc|bare-shm JOB           a floor's server
#include <cstdio>
#include <functional>
#include <future>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "base/threads/clock.h"
#include "bench/rounds/worker.h"

namespace gradpool::bench {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Job, workers, floats, tensors, table_rows, width, lr,
                                   initial_accumulator, address, transport, compression,
                                   own_buffers)

namespace {

using Json = nlohmann::json;
using MakeWorker = std::unique_ptr<Worker> (*)(const Job&, int rank);

std::vector<double> TimeRounds(Worker& worker, int count) {
  worker.Prepare(count);
  std::vector<double> times(count);
  for (double& milliseconds : times) {
    const absl::Time began = MonotonicNow();
    worker.Round();
    milliseconds = absl::ToDoubleMilliseconds(MonotonicNow() - began);
  }
  return times;
}

// The workers of this process. The first runs on the main thread, and any others on their own.
class Crew {
 public:
  explicit Crew(MakeWorker make) : make_(make) {}

  Json Obey(const std::string& order, const Json& details) {
    if (order == "run") return Run(details.at("count"));
    if (order == "open") {
      for (const int rank : details.at("ranks")) {
        workers_.push_back(make_(details.at("job").get<Job>(), rank));
      }
    } else if (order == "check") {
      for (const auto& worker : workers_) worker->Check(details.at("rounds"));
    } else if (order == "close") {
      workers_.clear();
    } else {
      throw std::invalid_argument("there is no order " + order);
    }
    return nullptr;
  }

 private:
  std::vector<double> Run(int count) {
    std::vector<std::future<std::vector<double>>> runs;
    runs.reserve(workers_.size());
    for (const auto& worker : workers_) {
      const auto policy = runs.empty() ? std::launch::deferred : std::launch::async;
      runs.push_back(std::async(policy, TimeRounds, std::ref(*worker), count));
    }
    std::vector<double> times;
    for (auto& run : runs) std::ranges::copy(run.get(), std::back_inserter(times));
    return times;
  }

  const MakeWorker make_;
  std::vector<std::unique_ptr<Worker>> workers_;
};

void ObeyOrders(MakeWorker make) {
  Crew crew(make);
  for (std::string line; std::getline(std::cin, line);) {
    const Json details = Json::parse(line);
    Json answer;
    try {
      answer["result"] = crew.Obey(details.at("order"), details);
    } catch (const std::exception& error) {
      answer = {{"error", error.what()}};
    }
    std::cout << answer << '\n' << std::flush;
  }
}

void Run(const std::vector<std::string>& arguments) {
  const std::map<std::string, MakeWorker> workers = {{"gradpool", MakeGradpoolWorker},
                                                     {"bare-grpc", MakeBareGrpcWorker},
                                                     {"bare-shm", MakeBareShmWorker}};
  const std::map<std::string, void (*)(const Job&)> servers = {{"bare-grpc", ServeBareGrpc},
                                                               {"bare-shm", ServeBareShm}};
  if (arguments.size() == 1 && workers.contains(arguments[0])) {
    ObeyOrders(workers.at(arguments[0]));
  } else if (arguments.size() == 2 && servers.contains(arguments[0])) {
    servers.at(arguments[0])(Json::parse(arguments[1]).get<Job>());
  } else {
    throw std::invalid_argument("this is a part of `./run bench rounds`; run that instead");
  }
}

}  // namespace
}  // namespace gradpool::bench

int main(int argc, char** argv) try {
  gradpool::bench::Run({argv + 1, argv + argc});
} catch (const std::exception& error) {
  std::fprintf(stderr, "bench_rounds: %s\n", error.what());
  return 1;
}
