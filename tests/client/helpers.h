// Shorthand for the tests that play a job's workers through the public client.
#pragma once

#include <algorithm>
#include <cstdint>
#include <future>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "tests/support/eventually.h"
#include "tests/support/local_server.h"
#include "tests/support/proxy.h"

namespace gradpool::test {

using enum absl::StatusCode;
using testing::ElementsAre;
using testing::HasSubstr;

inline constexpr int64_t kMiB = 1 << 20;
// Of float32, to fill three chunks and begin a fourth.
inline constexpr int64_t kChunkedSize = 3 * kMiB / 2 + 5;
// Longer than any test: what happens under it did not happen because time ran out.
inline constexpr absl::Duration kNever = absl::Hours(1);
// For a call that can never complete.
inline const CallOptions kBriefly = {.timeout = absl::Milliseconds(50)};

inline Client ConnectBy(Transport transport, const std::string& address, std::string worker = "") {
  return Must(Connect(address,
                      {.worker = std::move(worker), .timeout = kPatience, .transport = transport}));
}

// A proxy stands for a network, which shared memory would go around.
inline Client ConnectThrough(const Proxy& proxy, std::string worker = "") {
  return ConnectBy(Transport::kGrpc, proxy.address(), std::move(worker));
}

inline Model Open(const Proxy& proxy, const std::string& worker, const ModelSpec& spec) {
  return Must(ConnectThrough(proxy, worker).OpenModel("m", spec));
}

// Opens the model "m" as a new client. `place` is a server or a daemon.
template <typename Place>
Model Open(const Place& place, const std::string& worker, const ModelSpec& spec) {
  return Must(ConnectAs(place.address(), worker).OpenModel("m", spec));
}

inline Tensor Filled(int64_t size, double value) {
  return Tensor::Full(DType::kFloat32, {size}, value);
}

// A vector "w" of zeros, under SGD with a learning rate of 1.
inline ModelSpec VectorModel(int64_t size, const Settings& settings = {}) {
  return {.variables = {{"w", Filled(size, 0)}}, .optimizer = Sgd{.lr = 1}, .settings = settings};
}

// A table "t" of zeros, under SGD with a learning rate of 1.
inline ModelSpec TableModel(int64_t dim, const Settings& settings = {}) {
  return {.tables = {{"t", {.dim = dim, .init = Table::Init::kZeros}}},
          .optimizer = Sgd{.lr = 1},
          .settings = settings};
}

// Rows of one value each.
inline IndexedSlices Rows(const std::vector<int64_t>& ids, const std::vector<float>& values) {
  return {Ids(ids), Tensor::Of({std::ssize(ids), 1}, values)};
}

inline Tensor Range(int64_t size) {
  Tensor ids = Tensor::Uninitialized(DType::kInt64, {size});
  int64_t* out = ids.mutable_values<int64_t>().data();
  for (int64_t id = 0; id < size; ++id) out[id] = id;
  return ids;
}

// Whether a ScalarModel accepts the push.
inline bool Push(const Model& model, float gradient, int64_t local_step, double weight = 1) {
  return Must(model.Push(ScalarGradient(gradient), local_step, {.weight = weight})).accepted;
}

inline double W(const Model& model) { return W(Must(model.Pull())); }
inline int64_t StepOf(const Model& model) { return Must(model.Info()).step; }

inline std::vector<double> RowsOf(const Model& model, const std::vector<int64_t>& ids) {
  return Must(model.Lookup({{"t", Ids(ids)}})).rows.at("t").ToDoubles();
}

inline WorkerInfo WorkerOf(const Model& model, const std::string& name) {
  for (const WorkerInfo& worker : Must(model.Info()).workers) {
    if (worker.name == name) return worker;
  }
  throw std::runtime_error("the model knows no worker " + name);
}

// Of a model or an accumulator.
template <typename Handle>
void AwaitWaiters(const Handle& handle, int64_t count) {
  WaitUntil(std::to_string(count) + " calls wait",
            [&] { return Must(handle.Info()).num_waiting == count; });
}

inline bool SameBits(const Tensor& a, const Tensor& b) {
  return a.dtype() == b.dtype() && a.shape() == b.shape() &&
         std::equal(a.data(), a.data() + a.byte_size(), b.data());
}

// Whether every element of a float32 tensor is `value`.
inline testing::AssertionResult IsAll(const Tensor& tensor, double value) {
  const float* values = tensor.values<float>().data();
  const int64_t size = tensor.size();
  if (size == 0) return testing::AssertionFailure() << "there are no elements";
  for (int64_t i = 0; i < size; ++i) {
    if (values[i] == value) continue;
    return testing::AssertionFailure()
           << "element " << i << " is " << values[i] << ", not " << value;
  }
  return testing::AssertionSuccess();
}

// Runs `body(0)` to `body(count - 1)`, each on a thread of its own, and passes on what they throw.
inline void InParallel(int count, const std::function<void(int)>& body) {
  std::vector<std::future<void>> threads(count);
  for (int i = 0; i < count; ++i) threads[i] = std::async(std::launch::async, body, i);
  for (std::future<void>& thread : threads) thread.get();
}

// Collects the warnings of the clients that it connects, and must outlive them.
class WarningLog {
 public:
  Client Connect(const std::string& address, std::string worker = "") {
    const auto add = [this](const std::string& text) {
      const std::scoped_lock lock(mu_);
      warnings_.push_back(text);
    };
    return Must(gradpool::Connect(address, {std::move(worker), kPatience, add}));
  }

  std::vector<std::string> warnings() const {
    const std::scoped_lock lock(mu_);
    return warnings_;
  }

 private:
  mutable std::mutex mu_;
  std::vector<std::string> warnings_;
};

}  // namespace gradpool::test
