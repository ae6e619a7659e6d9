// How gradpool's value types look in Python. The package checks what a user passes, so these see
// only well-formed values.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "absl/time/time.h"
#include "gradpool/client.h"
#include "gradpool/server.h"
#include "spec/fields.h"

namespace gradpool {

// Each is a dict of these members. A result's are the fields of the package's class.
GP_FIELDS(ClientOptions, worker, token, ca_file, cert_file, key_file);
GP_FIELDS(ServerOptions, listen, insecure, data_dir, checkpoint_every, keep_checkpoints, shards,
          shard, tls_cert, tls_key, tls_client_ca, tls_ca, token_file, read_token_file, metrics,
          shared_memory, insecure_metrics);
GP_FIELDS(TableRows, ids, values, state);
GP_FIELDS(ModelState, step, variables, optimizer_state, tables, hyperparameters, data, claims,
          extras);
GP_FIELDS(Verdict, accepted, reason, step);
GP_FIELDS(Snapshot, step, count, weight, grad_norm, metrics, incarnation);
GP_FIELDS(StepGradient, step, count, weight, grad_norm, metrics, gradients);
GP_FIELDS(LookupResult, step, rows, incarnation, found, admit_after);
GP_FIELDS(TableChanges, ids, values, removed, is_full, cursor, step, since);
GP_FIELDS(Mirror::Rows, rows, found, step);
GP_FIELDS(WarmStart, source, step, copied, not_copied);
GP_FIELDS(PartClaim, part, unfinished);
GP_FIELDS(AccumulatorInfo, name, sparse, global_step, num_accumulated, num_waiting, accepted,
          stale);
GP_FIELDS(WorkerInfo, name, holds_lease, pushed, accepted, stale, last_heard, lateness, outlying,
          overflowing);
GP_FIELDS(ModelInfo, name, step, num_accumulated, num_waiting, accepted, stale, waiting_for,
          warnings, workers, table_rows, steps_per_second, diverging, memory, epochs);
GP_FIELDS(CheckpointInfo, number, tag, age, steps, diverging, bytes);
GP_FIELDS(StandbyInfo, address, ready);
GP_FIELDS(ShardInfo, address, problem, memory_limit, memory_stored, memory_in_flight,
          bytes_received, bytes_sent, standby);
GP_FIELDS(ServerInfo, version, memory_limit, memory_stored, memory_in_flight, accumulators, models,
          shards, saves_checkpoints, last_checkpoint, failed_checkpoints, warnings, uses_etcd);

}  // namespace gradpool

namespace nanobind::detail {

template <>
struct type_caster<gradpool::Shape> : list_caster<gradpool::Shape, int64_t> {};

// For a struct that is the tuple of these members.
template <typename Struct, auto... kMembers>
struct members_caster {
  NB_TYPE_CASTER(Struct, const_name("tuple"))
  using Members = std::tuple<std::remove_cvref_t<decltype(Struct().*kMembers)>...>;

  bool from_python(handle source, uint32_t flags, cleanup_list* cleanup) noexcept {
    make_caster<Members> members;
    if (!members.from_python(source, flags, cleanup)) return false;
    std::tie(value.*kMembers...) = members.operator cast_t<Members>();
    return true;
  }

  static handle from_cpp(const Struct& source, rv_policy policy, cleanup_list* cleanup) noexcept {
    return make_caster<Members>::from_cpp(Members(source.*kMembers...), policy, cleanup);
  }
};

template <std::same_as<gradpool::Bookmark> T>
struct type_caster<T> : members_caster<T, &T::incarnation, &T::step, &T::revision> {};
template <std::same_as<gradpool::EpochCount> T>
struct type_caster<T> : members_caster<T, &T::finished, &T::step, &T::unfinished, &T::lacking> {};
template <std::same_as<gradpool::Form> T>
struct type_caster<T> : members_caster<T, &T::dtype, &T::shape> {};
template <std::same_as<gradpool::Interval> T>
struct type_caster<T> : members_caster<T, &T::begin, &T::end> {};
template <std::same_as<gradpool::Span> T>
struct type_caster<T> : members_caster<T, &T::epoch, &T::begin, &T::end> {};

// Seconds.
template <>
struct type_caster<absl::Duration> {
  NB_TYPE_CASTER(absl::Duration, const_name("float"))

  bool from_python(handle source, uint32_t flags, cleanup_list* cleanup) noexcept {
    make_caster<double> seconds;
    if (!seconds.from_python(source, flags, cleanup)) return false;
    value = absl::Seconds(seconds.value);
    return true;
  }

  static handle from_cpp(absl::Duration duration, rv_policy, cleanup_list*) noexcept {
    return PyFloat_FromDouble(absl::ToDoubleSeconds(duration));
  }
};

}  // namespace nanobind::detail
