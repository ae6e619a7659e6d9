// How each type is written in a checkpoint's documents. The names are the format: a change to any
// of them needs a new kFormatVersion.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "checkpoint/documents.h"
#include "checkpoint/json.h"
#include "spec/optimizer_kinds.h"
#include "spec/settings.h"

namespace gradpool::checkpoint::json {

template <>
struct Names<DType> {
  using enum DType;
  static constexpr std::pair<DType, const char*> kAll[] = {
      {kFloat16, "F16"}, {kBFloat16, "BF16"}, {kFloat32, "F32"}, {kFloat64, "F64"},
      {kInt32, "I32"},   {kInt64, "I64"},     {kBool, "BOOL"}};
};

template <>
struct Names<Reduction> {
  using enum Reduction;
  static constexpr std::pair<Reduction, const char*> kAll[] = {{kMean, "mean"}, {kSum, "sum"}};
};

template <>
struct Names<BufferRule> {
  using enum BufferRule;
  static constexpr std::pair<BufferRule, const char*> kAll[] = {{kAverage, "average"},
                                                                {kAssign, "assign"}};
};

template <>
struct Names<Table::Init> {
  using enum Table::Init;
  static constexpr std::pair<Table::Init, const char*> kAll[] = {
      {kNormal, "normal"}, {kUniform, "uniform"}, {kZeros, "zeros"}};
};

template <>
struct Names<Schedule::Decay> {
  using enum Schedule::Decay;
  static constexpr std::pair<Schedule::Decay, const char*> kAll[] = {
      {kNone, "none"}, {kStep, "step"}, {kCosine, "cosine"}};
};

template <>
struct StandIn<Optimizer::Kind> {
  using Stand = std::string;
  static std::string From(Optimizer::Kind kind) {
    Require(FindOptimizer(kind) != nullptr, "a known optimizer");
    return FindOptimizer(kind)->name;
  }
  static Optimizer::Kind To(const std::string& name) {
    Require(FindOptimizer(name) != nullptr, "a known optimizer");
    return FindOptimizer(name)->kind;
  }
};

template <>
struct Fields<Form> {
  static void Visit(auto& value, auto field) {
    field("dtype", value.dtype);
    field("shape", value.shape);
  }
};

struct Outline {
  DType dtype = DType::kFloat32;
  Shape shape;
};

template <>
struct Fields<Outline> : Fields<Form> {};

template <>
struct StandIn<Tensor> {
  using Stand = Outline;
  static Outline From(const Tensor& tensor) { return {tensor.dtype(), tensor.shape()}; }
  static Tensor To(Outline outline) {
    Require(ByteSize(outline.dtype, outline.shape).ok(), "a shape that a tensor can have");
    return Tensor::Outline(outline.dtype, std::move(outline.shape));
  }
};

struct Base64Extra : Extra {};

template <>
struct Fields<Base64Extra> {
  static void Visit(auto& value, auto field) {
    field("form", value.form);
    field("kind", value.kind);
    field("data", value.data);
  }
};

template <>
struct StandIn<Extra> {
  using Stand = Base64Extra;
  static Stand From(const Extra& extra) {
    return {{extra.form, extra.kind, absl::Base64Escape(extra.data)}};
  }
  static Extra To(const Stand& stand) {
    Extra extra = {stand.form, stand.kind};
    Require(absl::Base64Unescape(stand.data, &extra.data), "base64");
    return extra;
  }
};

template <>
struct StandIn<PartialShape> {
  using Stand = std::optional<Shape>;
  static Stand From(const PartialShape& shape) {
    return shape.has_rank() ? Stand(shape.dims()) : std::nullopt;
  }
  static PartialShape To(const Stand& dims) { return dims ? PartialShape(*dims) : PartialShape(); }
};

template <>
struct StandIn<absl::Duration> {
  using Stand = std::string;
  static std::string From(absl::Duration duration) { return absl::FormatDuration(duration); }
  static absl::Duration To(const std::string& text) {
    absl::Duration duration;
    Require(absl::ParseDuration(text, &duration), "a duration");
    return duration;
  }
};

template <>
struct StandIn<absl::Time> {
  using Stand = std::string;
  static std::string From(absl::Time time) { return absl::FormatTime(time, absl::UTCTimeZone()); }
  static absl::Time To(const std::string& text) {
    absl::Time time;
    Require(absl::ParseTime(absl::RFC3339_full, text, &time, nullptr), "a time");
    return time;
  }
};

// The holders of parts of some work, by the part's number.
template <>
struct StandIn<std::map<int64_t, std::string>> {
  using Stand = std::map<std::string, std::string>;
  static Stand From(const std::map<int64_t, std::string>& holders) {
    Stand stand;
    for (const auto& [part, holder] : holders) stand[std::to_string(part)] = holder;
    return stand;
  }
  static std::map<int64_t, std::string> To(const Stand& stand) {
    std::map<int64_t, std::string> holders;
    for (const auto& [digits, holder] : stand) {
      int64_t part = 0;
      Require(absl::SimpleAtoi(digits, &part), "the number of a part");
      holders[part] = holder;
    }
    return holders;
  }
};

template <>
struct Fields<Settings> {
  // A setting that is newer than the checkpoint has its default.
  static constexpr bool kMayBeLeftOut = true;
  static void Visit(auto& value, auto field) {
    ForEachSetting([&](const auto& setting) { field(setting.name, value.*setting.member); });
  }
};

template <>
struct Fields<Schedule> {
  static void Visit(auto& value, auto field) {
    field("warmup_steps", value.warmup_steps);
    field("decay", value.decay);
    field("decay_steps", value.decay_steps);
    field("factor", value.factor);
  }
};

template <>
struct Fields<Optimizer> {
  static void Visit(auto& value, auto field) {
    field("kind", value.kind);
    field("hyperparameters", value.hyperparameters);
    field("schedule", value.schedule);
  }
};

template <>
struct Fields<Table> {
  static void Visit(auto& value, auto field) {
    field("dim", value.dim);
    field("dtype", value.dtype);
    field("optimizer", value.optimizer);
    field("init", value.init);
    field("init_scale", value.init_scale);
    field("seed", value.seed);
    field("admit_after", value.admit_after);
    field("evict_after", value.evict_after);
    field("max_rows", value.max_rows);
  }
};

template <>
struct Fields<Group> {
  static void Visit(auto& value, auto field) {
    field("variables", value.variables);
    field("hyperparameters", value.hyperparameters);
  }
};

template <>
struct Fields<ExportedKey> {
  static void Visit(auto& value, auto field) {
    field("variable", value.variable);
    field("form", value.form);
  }
};

template <>
struct Fields<ModelSpec> {
  static void Visit(auto& value, auto field) {
    field("variables", value.variables);
    field("tables", value.tables);
    field("optimizer", value.optimizer);
    field("groups", value.groups);
    field("buffers", value.buffers);
    field("reduction", value.reduction);
    field("deterministic", value.deterministic);
    field("settings", value.settings);
    field("exports", value.exports);
  }
};

template <>
struct Fields<AccumulatorSpec> {
  static void Visit(auto& value, auto field) {
    field("dtype", value.dtype);
    field("shape", value.shape);
    field("reduction", value.reduction);
  }
};

template <>
struct Fields<Claims::Work> {
  static void Visit(auto& value, auto field) {
    field("parts", value.parts);
    field("given_out", value.given_out);
    field("unfinished", value.unfinished);
  }
};

template <>
struct Fields<Dataset> {
  static void Visit(auto& value, auto field) {
    field("size", value.size);
    field("batch_size", value.batch_size);
    field("shuffle", value.shuffle);
    field("seed", value.seed);
    field("drop_last", value.drop_last);
    field("is_stream", value.is_stream);
  }
};

template <>
struct Fields<Interval> {
  static void Visit(auto& value, auto field) {
    field("begin", value.begin);
    field("end", value.end);
  }
};

template <>
struct Fields<Span> {
  static void Visit(auto& value, auto field) {
    field("epoch", value.epoch);
    field("begin", value.begin);
    field("end", value.end);
  }
};

template <>
struct Fields<DataState> {
  static void Visit(auto& value, auto field) {
    field("dataset", value.dataset);
    field("epochs", value.epochs);
    field("lacking", value.lacking);
    field("finished_at", value.finished_at);
  }
};

template <>
struct Fields<Seal> {
  static void Visit(auto& value, auto field) {
    field("bytes", value.bytes);
    field("checksum", value.checksum);
  }
};

template <>
struct Fields<Manifest> {
  static void Visit(auto& value, auto field) {
    field("tag", value.tag);
    field("written", value.written);
    field("models", value.models);
    field("accumulators", value.accumulators);
    field("parts", value.parts);
    field("since", value.since);
    field("is_interim", value.is_interim);
    field("diverging", value.diverging);
    field("origins", value.origins);
  }
};

template <>
struct Fields<Receipt> {
  static void Visit(auto& value, auto field) {
    field("number", value.number);
    field("shard", value.shard);
    field("shards", value.shards);
    field("models", value.models);
    field("accumulators", value.accumulators);
    field("part", value.part);
    field("diverging", value.diverging);
    field("origins", value.origins);
  }
};

template <>
struct Fields<FileEntry> {
  static void Visit(auto& value, auto field) {
    field("number", value.number);
    field("bytes", value.bytes);
    field("checksum", value.checksum);
  }
};

template <>
struct Fields<Range> {
  static void Visit(auto& value, auto field) {
    field("grid", value.grid);
    field("begin", value.begin);
    field("end", value.end);
  }
};

template <>
struct Fields<NormLevel> {
  static void Visit(auto& value, auto field) {
    field("usual", value.usual);
    field("first_steps", value.first_steps);
    field("far_steps", value.far_steps);
  }
};

template <>
struct Fields<ModelEntry> {
  static void Visit(auto& value, auto field) {
    field("step", value.step);
    field("spec", value.spec);
    field("pieces", value.pieces);
    field("files", value.files);
    field("tables", value.tables);
    field("has_stepped", value.has_stepped);
    field("accepted", value.accepted);
    field("stale", value.stale);
    field("lease_holders", value.lease_holders);
    field("claimed", value.claimed);
    field("work", value.work);
    field("data", value.data);
    field("extras", value.extras);
    field("starting_hyperparameters", value.starting_hyperparameters);
    field("set_at", value.set_at);
    field("origin", value.origin);
    field("norms", value.norms);
  }
};

template <>
struct Fields<AccumulatorEntry> {
  static void Visit(auto& value, auto field) {
    field("sparse", value.sparse);
    field("spec", value.spec);
    field("step", value.step);
    field("count", value.count);
    field("accepted", value.accepted);
    field("stale", value.stale);
    field("sum", value.sum);
  }
};

template <>
struct Fields<Part> {
  static void Visit(auto& value, auto field) {
    field("models", value.models);
    field("accumulators", value.accumulators);
  }
};

}  // namespace gradpool::checkpoint::json
