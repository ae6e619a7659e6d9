// A worker for tests to kill, freeze and fork: scripted_worker ADDRESS NAME ACTION...
// It joins the model "m", whose variable is "w", and prints each action once it is done.
#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <iostream>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "gradpool/client.h"

namespace gradpool::test {
namespace {

constexpr int kChildren = 4;

bool is_child = false;

NamedGradients One(const Model& model) {
  return {{"w", Tensor::Full(DType::kFloat32, model.spec().variables.at("w").shape(), 1)}};
}

// Prints what each call says, and then winds up as a process that ends in good order does.
[[noreturn]] void ActAsChild(std::optional<Client>& client, std::optional<Model>& model) {
  is_child = true;
  for (const absl::Status& status :
       {model->Push(One(*model), 0).status(), model->Pull().status(), model->Leave(),
        client->Info().status(), Connect(client->address()).status()}) {
    // A whole status takes several lines with a newer Abseil.
    std::cout << status.code() << ": " << status.message() << '\n' << std::flush;
  }
  client->Close();
  client.reset();
  model.reset();
  std::exit(0);
}

void Fork(std::optional<Client>& client, std::optional<Model>& model) {
  for (int i = 0; i < kChildren; ++i) {
    const pid_t child = fork();
    if (child == 0) ActAsChild(client, model);
    int status = -1;
    waitpid(child, &status, 0);
    if (status != 0) throw std::runtime_error("a child ended with " + std::to_string(status));
  }
}

// The child outlives its parent, as a DataLoader's may, and ends when nothing reads its output.
void ForkSurvivor() {
  if (fork() != 0) return;
  std::cout << "survivor\n" << std::flush;
  pollfd output = {STDOUT_FILENO};
  poll(&output, 1, /*timeout=*/-1);
  _exit(0);
}

void Run(const std::string& address, const std::string& name,
         const std::vector<std::string>& actions) {
  std::optional<Client> client = Connect(address, {.worker = name}).value();
  std::optional<Model> model = client->JoinModel("m").value();
  for (const std::string& action : actions) {
    if (action == "pull") {
      model->Pull().value();
    } else if (action == "step") {
      model->Step(One(*model), model->Pull().value().step).value();
    } else if (action == "claim-part") {
      model->ClaimPart("files", 2).value();
    } else if (action == "fork") {
      Fork(client, model);
    } else if (action == "fork-survivor") {
      ForkSurvivor();
    } else if (action == "idle") {
      while (true) pause();
    } else {
      throw std::runtime_error("there is no action " + action);
    }
    std::cout << action << '\n' << std::flush;
  }
}

}  // namespace
}  // namespace gradpool::test

// A child lacks its parent's threads, so LeakSanitizer would report what only their stacks point
// to.
extern "C" int __lsan_is_turned_off() { return gradpool::test::is_child ? 1 : 0; }

int main(int argc, char** argv) try {
  if (argc < 3) throw std::runtime_error("it needs an address and a name");
  gradpool::test::Run(argv[1], argv[2], {argv + 3, argv + argc});
} catch (const std::exception& error) {
  std::cerr << "scripted_worker: " << error.what() << '\n';
  return 1;
}
