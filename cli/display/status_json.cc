#include "cli/display/status_json.h"

#include <nlohmann/json.hpp>

#include "spec/hyperparameters.h"

namespace gradpool::cli {
namespace {

using Json = nlohmann::ordered_json;

Json ToJson(const WorkerInfo& worker);
Json ToJson(const ModelInfo& model);
Json ToJson(const AccumulatorInfo& accumulator);
Json ToJson(const ShardInfo& shard);

template <typename Info>
Json ToJson(const std::vector<Info>& all) {
  Json list = Json::array();
  for (const Info& info : all) list.push_back(ToJson(info));
  return list;
}

Json ToJson(const WorkerInfo& worker) {
  return {{"name", worker.name},
          {"holds_lease", worker.holds_lease},
          {"pushed", worker.pushed},
          {"accepted", worker.accepted},
          {"stale", worker.stale},
          {"outlying", worker.outlying},
          {"overflowing", worker.overflowing},
          {"lateness_seconds", absl::ToDoubleSeconds(worker.lateness)},
          {"last_heard_seconds", absl::ToDoubleSeconds(worker.last_heard)}};
}

Json ToJson(const ModelInfo& model) {
  const auto& optimizer = model.spec.optimizer;
  Json epochs = Json::object();
  for (const auto& [name, count] : model.epochs) {
    epochs[name] = {{"finished", count.finished}, {"unfinished", count.unfinished}};
  }
  return {{"name", model.name},
          {"optimizer", optimizer ? Json(std::string(OptimizerName(optimizer->kind))) : Json()},
          {"step", model.step},
          {"steps_per_second", model.steps_per_second},
          {"waiting_for", model.waiting_for},
          {"num_accumulated", model.num_accumulated},
          {"num_waiting", model.num_waiting},
          {"accepted", model.accepted},
          {"stale", model.stale},
          {"diverging", model.diverging},
          {"memory", model.memory},
          {"epochs", epochs},
          {"table_rows", model.table_rows},
          {"warnings", model.warnings},
          {"workers", ToJson(model.workers)}};
}

Json ToJson(const AccumulatorInfo& accumulator) {
  return {{"name", accumulator.name},
          {"sparse", accumulator.sparse},
          {"dtype", std::string(DTypeName(accumulator.spec.dtype))},
          {"global_step", accumulator.global_step},
          {"num_accumulated", accumulator.num_accumulated},
          {"num_waiting", accumulator.num_waiting},
          {"accepted", accumulator.accepted},
          {"stale", accumulator.stale}};
}

Json ToJson(const ShardInfo& shard) {
  return {{"address", shard.address},
          {"up", shard.problem.empty()},
          {"problem", shard.problem.empty() ? Json() : Json(shard.problem)},
          {"memory_limit", shard.memory_limit},
          {"memory_stored", shard.memory_stored},
          {"memory_in_flight", shard.memory_in_flight},
          {"bytes_received", shard.bytes_received},
          {"bytes_sent", shard.bytes_sent},
          {"standby", shard.standby ? Json{{"address", shard.standby->address},
                                           {"ready", shard.standby->ready}}
                                    : Json()}};
}

Json ToJson(const std::optional<CheckpointInfo>& checkpoint) {
  if (!checkpoint) return {};
  return {{"number", checkpoint->number},
          {"tag", checkpoint->tag.empty() ? Json() : Json(checkpoint->tag)},
          {"age_seconds", absl::ToDoubleSeconds(checkpoint->age)},
          {"steps", checkpoint->steps}};
}

}  // namespace

std::string StatusJson(const std::string& address, const ServerInfo& server) {
  const Json status = {{"version", server.version},
                       {"address", address},
                       {"memory_limit", server.memory_limit},
                       {"memory_stored", server.memory_stored},
                       {"memory_in_flight", server.memory_in_flight},
                       {"saves_checkpoints", server.saves_checkpoints},
                       {"last_checkpoint", ToJson(server.last_checkpoint)},
                       {"failed_checkpoints", server.failed_checkpoints},
                       {"warnings", server.warnings},
                       {"shards", ToJson(server.shards)},
                       {"models", ToJson(server.models)},
                       {"accumulators", ToJson(server.accumulators)}};
  return status.dump(/*indent=*/2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

}  // namespace gradpool::cli
