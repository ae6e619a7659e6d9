// How each type is written in a checkpoint's documents. The names, here and in spec/fields.h, are
// the format: a change to any of them needs a new kFormatVersion.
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

struct Outline {
  DType dtype = DType::kFloat32;
  Shape shape;
};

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

}  // namespace gradpool::checkpoint::json

namespace gradpool {

GP_FIELDS(Form, dtype, shape);
GP_FIELDS(Claims::Work, parts, given_out, unfinished);
GP_FIELDS(Interval, begin, end);
GP_FIELDS(Span, epoch, begin, end);
GP_FIELDS(checkpoint::Seal, bytes, checksum);
GP_FIELDS(checkpoint::Manifest, tag, written, models, accumulators, parts, since, is_interim,
          diverging, origins);
GP_FIELDS(checkpoint::Receipt, number, shard, shards, models, accumulators, part, diverging,
          origins);
GP_FIELDS(checkpoint::FileEntry, number, bytes, checksum);
GP_FIELDS(checkpoint::Layer, files, has_all_sightings);
GP_FIELDS(checkpoint::Range, grid, begin, end);
GP_FIELDS(NormLevel, usual, first_steps, far_steps);
GP_FIELDS(checkpoint::ModelEntry, step, spec, pieces, files, tables, has_stepped, accepted, stale,
          lease_holders, claimed, work, data, extras, starting_hyperparameters, set_at, origin,
          norms);
GP_FIELDS(checkpoint::AccumulatorEntry, sparse, spec, step, count, accepted, stale, sum);
GP_FIELDS(checkpoint::Part, models, accumulators);
GP_FIELDS(checkpoint::json::Outline, dtype, shape);

template <>
struct Fields<checkpoint::json::Base64Extra> : Fields<Extra> {};

template <>
struct Fields<Settings> {
  // A setting that is newer than the checkpoint has its default.
  static constexpr bool kMayBeLeftOut = true;
  static void Visit(auto& value, auto field) {
    ForEachSetting([&](const auto& setting) { field(setting.name, value.*setting.member); });
  }
};

}  // namespace gradpool
