#include <algorithm>
#include <deque>
#include <numeric>
#include <stdexcept>

#include "absl/strings/str_format.h"
#include "bench/rounds/worker.h"
#include "gradpool/client.h"

namespace gradpool::bench {
namespace {

constexpr char kModel[] = "rounds";
constexpr char kTable[] = "table";
constexpr int64_t kRowsCreatedAtOnce = 1 << 15;

Client ConnectFor(const Job& job) {
  return Connect(job.address, {.transport = ParseTransport(job.transport).value(),
                               .compression = ParseCompression(job.compression).value()})
      .value();
}

void CheckTransport(const Job& job, const Client& client) {
  const std::string used = TransportName(client.transport());
  if (used == job.transport) return;
  throw std::runtime_error(absl::StrFormat("asked for %s and got %s", job.transport, used));
}

// Their names sort in the order of their elements.
NamedTensors ZeroVariables(const Job& job) {
  NamedTensors variables;
  for (int64_t i = 0; i < job.tensors; ++i) {
    const int64_t size = job.floats * (i + 1) / job.tensors - job.floats * i / job.tensors;
    variables[absl::StrFormat("w%06d", i)] = Tensor::Zeros(DType::kFloat32, {size});
  }
  return variables;
}

Model CreateDense(const Job& job, const Client& client) {
  return client
      .OpenModel(kModel, {.variables = ZeroVariables(job),
                          .optimizer = Sgd{.lr = job.lr},
                          .settings = {.quorum = job.workers}})
      .value();
}

Model CreateSparse(const Job& job, const Client& client) {
  const ModelSpec spec = {
      .tables = {{kTable, {.dim = job.width, .init = Table::Init::kZeros}}},
      .optimizer = Adagrad{.lr = job.lr, .initial_accumulator_value = job.initial_accumulator},
      .reduction = Reduction::kSum,
      .settings = {.quorum = job.workers}};
  Model model = client.OpenModel(kModel, spec).value();
  for (int64_t first = 0; first < job.table_rows; first += kRowsCreatedAtOnce) {
    std::vector<int64_t> ids(std::min(kRowsCreatedAtOnce, job.table_rows - first));
    std::iota(ids.begin(), ids.end(), first);
    (void)model.Lookup({{kTable, Tensor::Vector(ids)}}).value();
  }
  if (model.Info().value().table_rows.at(kTable) != job.table_rows) {
    throw std::runtime_error("the table lacks rows");
  }
  return model;
}

class DenseWorker : public Worker {
 public:
  DenseWorker(const Job& job, int rank)
      : job_(job),
        client_(ConnectFor(job)),
        model_(rank == 0 ? CreateDense(job, client_) : client_.JoinModel(kModel).value()) {
    NamedTensors buffers = job.own_buffers ? model_.GradientBuffers().value() : ZeroVariables(job);
    int64_t first = 0;
    for (auto& [name, buffer] : buffers) {
      FillGradient(rank, first, buffer.mutable_values<float>());
      first += buffer.size();
      gradients_[name] = buffer;
    }
  }

  void Round() override { now_ = model_.Step(gradients_, now_.step).value(); }

  void Check(int64_t rounds) const override {
    CheckTransport(job_, client_);
    int64_t first = 0;
    for (const auto& [name, weights] : now_.variables) {
      CheckWeights(job_, rounds, first, weights.values<float>());
      first += weights.size();
    }
    if (first != job_.floats) throw std::runtime_error("weights are missing");
  }

 private:
  const Job job_;
  const Client client_;
  const Model model_;
  NamedGradients gradients_;
  StepResult now_;
};

class SparseWorker : public Worker {
 public:
  SparseWorker(const Job& job, int rank)
      : job_(job),
        rank_(rank),
        client_(ConnectFor(job)),
        model_(rank == 0 ? CreateSparse(job, client_) : client_.JoinModel(kModel).value()),
        gradient_(Tensor::Zeros(DType::kFloat32, {job.floats / job.width, job.width})) {
    FillGradient(rank, 0, gradient_.mutable_values<float>());
  }

  void Prepare(int count) override {
    for (int i = 0; i < count; ++i) {
      coming_ids_.push_back(Tensor::Vector(RowsOf(job_, rank_, found_.step + i)));
    }
  }

  void Round() override {
    const Tensor& ids = coming_ids_.front();
    const NamedGradients slices = {{kTable, IndexedSlices{ids, gradient_}}};
    (void)model_.Step(slices, found_.step, {.names = std::vector<std::string>()}).value();
    found_ = model_.Lookup({{kTable, ids}}).value();
    coming_ids_.pop_front();
  }

  void Check(int64_t rounds) const override {
    CheckTransport(job_, client_);
    CheckRows(job_, rounds, rank_, found_.rows.at(kTable).values<float>());
  }

 private:
  const Job job_;
  const int rank_;
  const Client client_;
  const Model model_;
  Tensor gradient_;
  std::deque<Tensor> coming_ids_;
  LookupResult found_;
};

}  // namespace

std::unique_ptr<Worker> MakeGradpoolWorker(const Job& job, int rank) {
  if (job.table_rows > 0) return std::make_unique<SparseWorker>(job, rank);
  return std::make_unique<DenseWorker>(job, rank);
}

}  // namespace gradpool::bench
