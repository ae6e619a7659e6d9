// conformance FILE.json: runs a file of accumulator, optimizer or autodiff cases.
#include <cstdio>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/status.h"
#include "gradpool/server.h"
#include "tests/conformance/autodiff_cases.h"
#include "tests/conformance/server_cases.h"

namespace gradpool::conformance {
namespace {

using nlohmann::json;

absl::Status RunCase(const json& one_case, const Client& client, const std::string& name) try {
  if (one_case.contains("accumulator")) return RunAccumulatorCase(one_case, client, name);
  if (one_case.contains("optimizer")) return RunOptimizerCase(one_case, client, name);
  if (one_case.contains("nodes")) return RunAutodiffCase(one_case);
  return InvalidArgument("this is no kind of case that is known");
} catch (const std::exception& error) {
  return InvalidArgument("%s", error.what());
}

// Returns whether all cases passed.
bool RunFile(const char* path) {
  std::ifstream file(path);
  if (!file) throw std::runtime_error("it cannot be opened");
  const json cases = json::parse(file);
  if (!cases.is_array() || cases.empty()) throw std::runtime_error("it is not a list of cases");

  const Server server = Server::Start().value();
  const Client client = Connect(server.address(), {.timeout = absl::Seconds(20)}).value();
  size_t failed = 0;
  for (size_t i = 0; i < cases.size(); ++i) {
    const std::string name = absl::StrFormat("case %d", i);
    const absl::Status status = RunCase(cases[i], client, name);
    if (status.ok()) continue;
    ++failed;
    absl::PrintF("FAILED %s: %s\n", cases[i].is_object() ? cases[i].value("name", name) : name,
                 status.message());
  }
  absl::PrintF("%d passed, %d failed\n", cases.size() - failed, failed);
  return failed == 0;
}

}  // namespace
}  // namespace gradpool::conformance

int main(int argc, char** argv) {
  if (argc != 2) {
    std::fputs("usage: conformance FILE.json\n", stderr);
    return 2;
  }
  try {
    return gradpool::conformance::RunFile(argv[1]) ? 0 : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "conformance: %s: %s\n", argv[1], error.what());
    return 1;
  }
}
