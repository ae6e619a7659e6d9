// Times a round through gradpool and over bare gRPC, in alternation.
//
//   bench_rounds [SIZE...]      sizes such as 1MiB; by default 4KiB, 1MiB and 100MB
#include <algorithm>
#include <cstdio>
#include <stdexcept>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "base/clock.h"
#include "base/process.h"
#include "base/text.h"
#include "bench/rounds/rounds.h"

namespace gradpool::bench {
namespace {

using Strings = std::vector<std::string>;

constexpr int kRuns = 5;
constexpr uint64_t kBytesPerRun = 400 << 20;  // From each worker, within these numbers of rounds.
constexpr uint64_t kFewestRounds = 7;
constexpr uint64_t kMostRounds = 3000;

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

Process StartRole(const std::string& role, const Job& job, const std::string& address = "") {
  return Process::Start({ProgramFolder() + "bench_rounds", "--as", role,
                         std::to_string(job.workers), std::to_string(job.floats),
                         std::to_string(job.rounds), address})
      .value();
}

std::string LineFrom(Process& process) {
  if (auto line = process.ReadLine()) return *line;
  throw std::runtime_error("a process of the benchmark failed");
}

double RunJob(Process server, const std::string& role, const Job& job) {
  const std::string ready = LineFrom(server);
  std::vector<Process> workers;
  workers.reserve(job.workers);
  for (int i = 0; i < job.workers; ++i) {
    workers.push_back(StartRole(role, job, ready.substr(ready.rfind(' ') + 1)));
  }
  std::vector<double> times;
  times.reserve(job.workers);
  for (Process& worker : workers) times.push_back(std::stod(LineFrom(worker)));
  return Median(times);
}

std::string Spread(const std::vector<double>& times) {
  return absl::StrFormat("%.3g (%.3g-%.3g)", Median(times), std::ranges::min(times),
                         std::ranges::max(times));
}

void Compare(const std::string& size, int workers) {
  const uint64_t bytes = std::max<uint64_t>(ParseBytes(size).value(), sizeof(float));
  const Job job = {workers, static_cast<int64_t>(bytes / sizeof(float)),
                   static_cast<int>(std::clamp(kBytesPerRun / bytes, kFewestRounds, kMostRounds))};
  const Strings daemon = {ProgramFolder() + "gradpool", "serve", "--listen", "127.0.0.1:0"};
  std::vector<double> ours;
  std::vector<double> floor;
  for (int run = 0; run < kRuns; ++run) {
    Process server = Process::Start(daemon, Process::Errors::kWithOutput).value();
    LineFrom(server);  // That nothing is saved.
    ours.push_back(RunJob(std::move(server), "worker", job));
    floor.push_back(RunJob(StartRole("floor-server", job), "floor-worker", job));
  }
  absl::PrintF("%-7s %7d  %-24s %-24s %5.2f\n", size, workers, Spread(ours), Spread(floor),
               Median(ours) / Median(floor));
}

void PlayRole(const Strings& arguments) {
  const std::string& role = arguments.at(1);
  const Job job = {std::stoi(arguments.at(2)), std::stoll(arguments.at(3)),
                   std::stoi(arguments.at(4))};
  if (role == "floor-server") return RunFloorServer(job);
  const auto run = role == "worker" ? RunGradpoolWorker : RunFloorWorker;
  absl::PrintF("%f\n", run(job, arguments.at(5)));
}

void Run(Strings arguments) {
  if (!arguments.empty() && arguments[0] == "--as") return PlayRole(arguments);
  if (arguments.empty()) arguments = {"4KiB", "1MiB", "100MB"};
  absl::PrintF("Milliseconds a round: the median of %d runs, and their range.\n", kRuns);
  absl::PrintF("%-7s %7s  %-24s %-24s %5s\n", "size", "workers", "gradpool", "bare gRPC", "ratio");
  for (const std::string& size : arguments) {
    for (const int workers : {2, 4}) Compare(size, workers);
  }
}

}  // namespace

double TimeRounds(const Job& job, const std::function<float()>& round) {
  std::vector<double> times;
  for (int done = 1; done <= job.rounds; ++done) {
    const absl::Time began = MonotonicNow();
    const float weight = round();
    times.push_back(absl::ToDoubleMilliseconds(MonotonicNow() - began));
    if (weight != static_cast<float>(-done * job.workers)) {
      throw std::runtime_error(absl::StrFormat("a weight is %g after %d rounds", weight, done));
    }
  }
  return Median(times);
}

}  // namespace gradpool::bench

int main(int argc, char** argv) try {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  gradpool::bench::Run({argv + 1, argv + argc});
} catch (const std::exception& error) {
  std::fprintf(stderr, "bench_rounds: %s\n", error.what());
  return 1;
}
