// The optimizers that a server can run. Their arguments and defaults are PyTorch's. FTRL's are
// TensorFlow's, and Lion's are its paper's.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace gradpool {

// Values by the names of the fields below: {{"lr", 0.1}, {"nesterov", true}}.
using Hyperparameters = std::map<std::string, double>;

// Hyperparameters by whose they are: a group's name, a table's name, or "" for the model's own.
using HyperparametersByGroup = std::map<std::string, Hyperparameters>;

// A factor on the learning rate that depends on the global step. The default is always 1.
struct Schedule {
  enum class Decay { kNone, kStep, kCosine };

  // At step s of the warm-up the factor is (s + 1) / warmup_steps. The decay begins after it.
  int64_t warmup_steps = 0;
  Decay decay = Decay::kNone;
  // kStep multiplies by `factor` every `decay_steps`. kCosine falls to `factor` over `decay_steps`
  // and stays there.
  int64_t decay_steps = 0;
  double factor = 0;

  bool operator==(const Schedule&) const = default;
};

// Any optimizer. The structs below convert to it: Optimizer optimizer = Adam{.lr = 2e-3}.
struct Optimizer {
  // The numbers are those of gradpool.v1.OptimizerKind.
  enum class Kind {
    kSgd = 1,
    kAdam,
    kAdamW,
    kSparseAdam,
    kAdagrad,
    kRmsProp,
    kFtrl,
    kRAdam,
    kNAdam,
    kLion
  };

  Kind kind = Kind::kSgd;
  Hyperparameters hyperparameters;  // Those left out have their defaults.
  Schedule schedule;

  bool operator==(const Optimizer&) const = default;
};

struct Sgd {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
  Schedule schedule;
  bool maximize = false;
  operator Optimizer() const;
};

struct Adam {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  Schedule schedule;
  bool amsgrad = false;
  bool maximize = false;
  operator Optimizer() const;
};

struct AdamW {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 1e-2;
  Schedule schedule;
  bool amsgrad = false;
  bool maximize = false;
  operator Optimizer() const;
};

struct SparseAdam {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  Schedule schedule;
  bool maximize = false;
  operator Optimizer() const;
};

struct Adagrad {
  double lr = 1e-2;
  double lr_decay = 0;
  double weight_decay = 0;
  double initial_accumulator_value = 0;
  double eps = 1e-10;
  // Keeps one sum for each row, of its mean squared gradient, and so nearly halves a table.
  bool rowwise = false;
  Schedule schedule;
  bool maximize = false;
  operator Optimizer() const;
};

struct RmsProp {
  double lr = 1e-2;
  double alpha = 0.99;
  double eps = 1e-8;
  double weight_decay = 0;
  double momentum = 0;
  bool centered = false;
  Schedule schedule;
  bool maximize = false;
  operator Optimizer() const;
};

struct Ftrl {
  double lr = 1e-3;
  double lr_power = -0.5;
  double initial_accumulator_value = 0.1;
  double l1 = 0;
  double l2 = 0;
  double l2_shrinkage = 0;
  Schedule schedule;
  operator Optimizer() const;
};

struct RAdam {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  bool decoupled_weight_decay = false;
  bool maximize = false;
  Schedule schedule;
  operator Optimizer() const;
};

struct NAdam {
  double lr = 2e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  double momentum_decay = 4e-3;
  bool decoupled_weight_decay = false;
  bool maximize = false;
  Schedule schedule;
  operator Optimizer() const;
};

// From Chen et al., "Symbolic Discovery of Optimization Algorithms". Its decay is decoupled.
struct Lion {
  double lr = 1e-4;
  double beta1 = 0.9;
  double beta2 = 0.99;
  double weight_decay = 0;
  Schedule schedule;
  operator Optimizer() const;
};

}  // namespace gradpool
