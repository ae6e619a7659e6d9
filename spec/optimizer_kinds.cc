#include "spec/optimizer_kinds.h"

#include <algorithm>
#include <map>

namespace gradpool {
namespace {

// The hyperparameters that one of the public structs has, with its values as their defaults.
template <typename Options>
std::vector<HyperparameterDescription> FieldsOf(const Options& options) {
  using enum HyperparameterDescription::Range;
  std::map<const void*, HyperparameterDescription> by_address;
#define GP_ADD_IF_FIELD(type, name, range, is_fixed) \
  if constexpr (requires { options.name; })          \
    by_address[&options.name] = {#name, range, is_fixed, static_cast<double>(options.name)};
  GP_HYPERPARAMETERS(GP_ADD_IF_FIELD)
#undef GP_ADD_IF_FIELD
  std::vector<HyperparameterDescription> fields;
  fields.reserve(by_address.size());
  for (const auto& [address, field] : by_address) fields.push_back(field);
  return fields;
}

template <typename Options>
Optimizer Convert(Optimizer::Kind kind, const Options& options) {
  Optimizer optimizer = {.kind = kind, .schedule = options.schedule};
  for (const auto& field : FieldsOf(options))
    optimizer.hyperparameters[field.name] = field.default_value;
  return optimizer;
}

std::vector<OptimizerDescription> DescribeOptimizers() {
  using enum Optimizer::Kind;
  constexpr SlotDescription kMomentum = {.name = "momentum_buffer", .only_with = "momentum"};
  constexpr SlotDescription kMean = {"exp_avg"};
  constexpr SlotDescription kMeanSquare = {.name = "exp_avg_sq", .has_squares = true};
  constexpr SlotDescription kMostMeanSquare = {
      .name = "max_exp_avg_sq", .has_squares = true, .only_with = "amsgrad"};
  constexpr const char* kInitial = "initial_accumulator_value";
  return {
      {kSgd,
       "SGD",
       "Stochastic gradient descent, as torch.optim.SGD.",
       FieldsOf(Sgd{}),
       {kMomentum}},
      {kAdam,
       "Adam",
       "As torch.optim.Adam. With `decoupled_weight_decay=True` the result is an AdamW.",
       FieldsOf(Adam{}),
       {kMean, kMeanSquare, kMostMeanSquare}},
      {kAdamW,
       "AdamW",
       "Adam with decoupled weight decay, as torch.optim.AdamW.",
       FieldsOf(AdamW{}),
       {kMean, kMeanSquare, kMostMeanSquare}},
      {kSparseAdam,
       "SparseAdam",
       "Adam on the named rows alone, as torch.optim.SparseAdam.",
       FieldsOf(SparseAdam{}),
       {kMean, kMeanSquare},
       /*is_sparse=*/true},
      {kAdagrad,
       "Adagrad",
       "As torch.optim.Adagrad. `rowwise` keeps one sum a row, which nearly halves a table.",
       FieldsOf(Adagrad{}),
       {{{.name = "sum", .has_squares = true, .starting_at = kInitial}}},
       /*is_sparse=*/true},
      {kRmsProp,
       "RMSprop",
       "As torch.optim.RMSprop.",
       FieldsOf(RmsProp{}),
       {{{.name = "square_avg", .has_squares = true},
         {.name = "grad_avg", .only_with = "centered"},
         kMomentum}}},
      {kFtrl,
       "FTRL",
       "Follow the regularized leader, as TensorFlow's. `l1` drives weights to exactly zero.",
       FieldsOf(Ftrl{}),
       {{{.name = "accumulator", .has_squares = true, .starting_at = kInitial}, {"linear"}}},
       /*is_sparse=*/true},
      {kRAdam,
       "RAdam",
       "Adam with a rectified variance, as torch.optim.RAdam.",
       FieldsOf(RAdam{}),
       {kMean, kMeanSquare}},
      {kNAdam,
       "NAdam",
       "Adam with Nesterov's momentum, as torch.optim.NAdam.",
       FieldsOf(NAdam{}),
       {kMean, kMeanSquare}},
      {kLion,
       "Lion",
       "Moves each weight by the sign of its momentum, with decoupled weight decay.",
       FieldsOf(Lion{}),
       {kMean}},
  };
}

template <typename Descriptions, typename Key, typename Member>
auto* FindBy(const Descriptions& all, const Key& key, Member member) {
  const auto found = std::ranges::find(all, key, member);
  return found == all.end() ? nullptr : &*found;
}

}  // namespace

Sgd::operator Optimizer() const { return Convert(Optimizer::Kind::kSgd, *this); }
Adam::operator Optimizer() const { return Convert(Optimizer::Kind::kAdam, *this); }
AdamW::operator Optimizer() const { return Convert(Optimizer::Kind::kAdamW, *this); }
SparseAdam::operator Optimizer() const { return Convert(Optimizer::Kind::kSparseAdam, *this); }
Adagrad::operator Optimizer() const { return Convert(Optimizer::Kind::kAdagrad, *this); }
RmsProp::operator Optimizer() const { return Convert(Optimizer::Kind::kRmsProp, *this); }
Ftrl::operator Optimizer() const { return Convert(Optimizer::Kind::kFtrl, *this); }
RAdam::operator Optimizer() const { return Convert(Optimizer::Kind::kRAdam, *this); }
NAdam::operator Optimizer() const { return Convert(Optimizer::Kind::kNAdam, *this); }
Lion::operator Optimizer() const { return Convert(Optimizer::Kind::kLion, *this); }

const HyperparameterDescription* OptimizerDescription::Find(std::string_view hyperparameter) const {
  return FindBy(hyperparameters, hyperparameter, &HyperparameterDescription::name);
}

std::span<const OptimizerDescription> AllOptimizers() {
  // Never destroyed, since threads may still use it as the process exits.
  static const auto* const kAll = new std::vector(DescribeOptimizers());
  return *kAll;
}

const OptimizerDescription* FindOptimizer(Optimizer::Kind kind) {
  return FindBy(AllOptimizers(), kind, &OptimizerDescription::kind);
}

const OptimizerDescription* FindOptimizer(std::string_view name) {
  return FindBy(AllOptimizers(), name, &OptimizerDescription::name);
}

}  // namespace gradpool
