// The members of structs by name, for checkpoints and for the Python binding.
#pragma once

#include <nlohmann/json.hpp>

#include "gradpool/results.h"
#include "gradpool/spec.h"

namespace gradpool {

// Its `Visit(value, field)` calls `field(name, member)` for each member.
template <typename T>
struct Fields;

template <typename T>
concept HasFields = requires { sizeof(Fields<T>); };

#define GP_VISIT_FIELD(member) field(#member, value.member);

// Defines Fields<Type>. Use it in the namespace gradpool.
#define GP_FIELDS(Type, ...)                           \
  template <>                                          \
  struct Fields<Type> {                                \
    static void Visit(auto& value, auto field) {       \
      NLOHMANN_JSON_PASTE(GP_VISIT_FIELD, __VA_ARGS__) \
    }                                                  \
  }

// Checkpoints hold these names: a change to any of them needs a new checkpoint::kFormatVersion.
GP_FIELDS(Schedule, warmup_steps, decay, decay_steps, factor);
GP_FIELDS(Optimizer, kind, hyperparameters, schedule);
GP_FIELDS(Table, dim, dtype, optimizer, init, init_scale, seed, admit_after, evict_after, max_rows,
          expire_after);
GP_FIELDS(Group, variables, hyperparameters);
GP_FIELDS(ExportedKey, variable, form);
GP_FIELDS(ModelSpec, variables, tables, optimizer, groups, buffers, reduction, deterministic,
          settings, exports);
GP_FIELDS(AccumulatorSpec, dtype, shape, reduction);
GP_FIELDS(Dataset, size, batch_size, shuffle, seed, drop_last, is_stream);
GP_FIELDS(DataState, dataset, epochs, lacking, finished_at);
GP_FIELDS(Extra, form, kind, data);

}  // namespace gradpool
