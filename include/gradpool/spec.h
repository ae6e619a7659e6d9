// What an accumulator and a model are made of.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "gradpool/optimizers.h"
#include "gradpool/tensor.h"

namespace gradpool {

enum class Reduction { kMean, kSum };

struct AccumulatorSpec {
  DType dtype = DType::kFloat32;  // A float type.
  PartialShape shape;             // For a sparse accumulator, that of the dense tensor.
  Reduction reduction = Reduction::kMean;

  bool operator==(const AccumulatorSpec&) const = default;
};

// The quorum that waits for whoever holds a lease.
inline constexpr std::nullopt_t kLive = std::nullopt;

// When a model takes a step, and with which gradients. These can be changed while it trains.
struct Settings {
  // How many workers a step waits for, or kLive: every lease holder but `backups`, at least
  // `min_quorum`, and for the first step at least `start_quorum`.
  std::optional<int64_t> quorum = kLive;
  int64_t backups = 0;
  int64_t min_quorum = 1;
  int64_t start_quorum = 1;
  // This long after a step's first gradient, `min_quorum` is enough.
  std::optional<absl::Duration> deadline;
  // How long a step that has its quorum still waits for other holders. By default a model with
  // backups waits for those that are only a little slower than the rest.
  std::optional<absl::Duration> grace;

  // How many steps old a gradient may be. With no value, any age will do.
  std::optional<int64_t> max_staleness = 0;
  // A gradient that is s steps old is multiplied by (1 + s) ^ -staleness_discount.
  double staleness_discount = 0;
  // Counts pushes and not workers, and Step does not wait.
  bool repeat_pushes = false;

  // A worker that is not heard from for this long loses its lease.
  absl::Duration lease = absl::Seconds(10);
  // So does one that keeps a step waiting for this long.
  absl::Duration max_idle = absl::Minutes(5);

  // Clips the step's gradient to this norm, taken over all variables and tables.
  std::optional<double> max_norm;

  // This long after the first gradient, `start_quorum` counts only the workers that have connected,
  // less `backups`. By default it waits on for those that have never come.
  std::optional<absl::Duration> start_wait;

  // A step is taken once its pushes weigh this much, or no worker has more to give. Model::Step
  // then only sums its gradients, until the job as a whole has enough.
  std::optional<double> target_weight;

  bool operator==(const Settings&) const = default;
};

// An embedding table: a row of `dim` values for any int64 id.
struct Table {
  enum class Init { kNormal, kUniform, kZeros };

  int64_t dim = 0;
  DType dtype = DType::kFloat32;       // A float type.
  std::optional<Optimizer> optimizer;  // By default the model's.

  // A new row depends only on these and its id. `init_scale` is the standard deviation of kNormal
  // and the bound of kUniform. By default the seed comes from the table's name.
  Init init = Init::kNormal;
  double init_scale = 0.01;
  std::optional<uint64_t> seed;

  // An id gets a row at its `admit_after`-th sighting. Until then it reads as its initial values,
  // and its gradients are dropped.
  int64_t admit_after = 1;
  // A row is dropped once it has gone unused for this many steps.
  std::optional<int64_t> evict_after;
  // Above this many rows, those unused for longest are dropped.
  std::optional<int64_t> max_rows;
  // A row is dropped once it has gone unused for this long, whether or not the model trains.
  std::optional<absl::Duration> expire_after;

  bool operator==(const Table&) const = default;
};

// Variables, or tables with no optimizer of their own, that override some hyperparameters.
struct Group {
  std::vector<std::string> variables;
  Hyperparameters hyperparameters;

  bool operator==(const Group&) const = default;
};

// What becomes of a variable that is not trained. A push carries its new value, not a gradient.
enum class BufferRule {
  kAverage,  // The weighted mean over the pushes that name it.
  kAssign,   // The value from the first of them. The only rule for integers and bools.
};

// The type and shape under which `gradpool export` writes some bytes.
struct Form {
  std::string dtype;  // As safetensors spells it, such as "U8" or "C64".
  Shape shape;

  bool operator==(const Form&) const = default;
};

// One key of an export: a further name of a variable, or a type that the server lacks.
struct ExportedKey {
  std::string variable;
  // With as many elements as the variable, each is the low bytes of one of the variable's.
  // Otherwise they are the variable's first bytes. By default the variable is written as it is.
  std::optional<Form> form;

  bool operator==(const ExportedKey&) const = default;
};

struct ModelSpec {
  NamedTensors variables;  // Their initial values.
  std::map<std::string, Table> tables;
  // With no value the caller is the optimizer, through Model::Take and Model::Assign.
  std::optional<Optimizer> optimizer;
  std::map<std::string, Group> groups;
  std::map<std::string, BufferRule> buffers;  // By the name of a variable.
  Reduction reduction = Reduction::kMean;
  // Sums in the order of the workers' names, and so keeps every push of a step until its end.
  bool deterministic = false;
  Settings settings;
  // By key. A variable that none of them names is exported under its own name.
  std::map<std::string, ExportedKey> exports;
};

}  // namespace gradpool
