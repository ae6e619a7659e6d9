// The calls on the rows of a model's tables.
#include <algorithm>
#include <utility>

#include "base/status.h"
#include "base/text/text.h"
#include "client/default_rows.h"
#include "client/pushes.h"
#include "client/split_call.h"
#include "client/table_reads.h"
#include "gradpool/model.h"
#include "spec/tables.h"
#include "wire/messages/messages.h"

namespace gradpool {
namespace {

using client::Answer;
using client::Request;

// `routes` is null for a lone server.
absl::StatusOr<Tensor> DecodeFound(const std::string& table, const Shape& shape,
                                   const client::Routes* routes, std::vector<Answer>& answers) {
  Tensor found = Tensor::Uninitialized(DType::kBool, shape);
  const std::span<bool> all = found.mutable_values<bool>();
  std::ranges::fill(all, true);
  for (size_t shard = 0; shard < answers.size(); ++shard) {
    const auto& told = answers[shard].message.lookup().found();
    if (!told.contains(table)) continue;
    GP_ASSIGN_OR_RETURN(const Tensor own, answers[shard].payload.Get(told.at(table)));
    const size_t count = routes != nullptr ? (*routes)[shard].size() : all.size();
    if (own.byte_size() != count) return absl::InternalError("the server's `found` is misshapen");
    for (size_t i = 0; i < count; ++i)
      all[routes != nullptr ? (*routes)[shard][i] : i] = own.data()[i] != std::byte{0};
  }
  return found;
}

// At most. A batch's distinct ids vary in number, so the last answer's size would often be too
// small.
uint64_t BytesOfAnswer(const ModelSpec& spec, const NamedTensors& ids) {
  uint64_t rows_bytes = 0;
  for (const auto& [name, wanted] : ids) {
    if (const auto table = spec.tables.find(name); table != spec.tables.end())
      rows_bytes += wanted.size() * table->second.dim * SizeOf(table->second.dtype);
  }
  // The server may refuse a larger one, and the memory would then have been taken for nothing.
  constexpr uint64_t kMostTakenOnTrust = uint64_t{256} << 20;
  return rows_bytes > kMostTakenOnTrust ? 0 : wire::MostBytesOfLookup(ids, rows_bytes);
}

// Leaves the handle's last result as it is, and renews no lease.
absl::StatusOr<client::TableResult> ReadOneTable(const client::Handle& handle,
                                                 const std::string& table,
                                                 client::TableRequest request,
                                                 const CallOptions& options) {
  v1::PullRequest pull;
  pull.set_name(handle.name);
  pull.set_only_named(true);
  GP_ASSIGN_OR_RETURN(client::TablesRead read,
                      client::ReadTables(handle, pull, {{table, std::move(request)}}, options));
  return std::move(read.tables.at(table));
}

}  // namespace

absl::StatusOr<LookupResult> Model::Lookup(const NamedTensors& ids,
                                           const LookupOptions& options) const {
  if (options.create && !options.defaults.empty())
    return InvalidArgument("a default is for a lookup that creates no rows; turn `create` off");
  const auto fill = [&](const NamedTensors& share, Request& request) {
    v1::LookupRequest& lookup = *request.message.mutable_lookup();
    lookup.set_name(name());
    lookup.set_worker(handle_->connection->options().worker);
    lookup.set_read_only(!options.create);
    if (options.create) lookup.set_round_to(client::RoundTo(*handle_));
    request.payload.Put(share, *lookup.mutable_ids());
    request.room.expected_bytes = BytesOfAnswer(spec(), share);
  };
  const auto split = handle_->splitter ? handle_->splitter->SplitLookup(ids) : std::nullopt;
  GP_ASSIGN_OR_RETURN(
      auto answers,
      client::SendShares(*handle_, ids, split ? std::optional(split->ids) : std::nullopt,
                         options.call, fill));
  const auto decode = [&](Answer& answer) {
    auto rows = answer.payload.Get(answer.message.lookup().rows());
    if (rows.ok()) client::Widen(spec(), *rows);
    return rows;
  };
  const auto join = [&](const auto& rows) { return client::Splitter::JoinLookup(*split, rows); };
  GP_ASSIGN_OR_RETURN(NamedTensors rows,
                      client::Gather<NamedTensors>(*handle_, answers, decode, join));
  const v1::LookupResponse& first = answers.front().message.lookup();
  handle_->reached_step = first.step();
  if (spec().variables.empty()) {
    // With nothing to pull, these are the weights that the worker holds.
    MutexLock lock(handle_->mu);
    handle_->seen = {handle_->incarnation, first.step(), handle_->seen.revision};
  }
  LookupResult result = {
      first.step(), std::move(rows), first.incarnation(), {}, wire::Decode(first.admit_after())};
  for (const auto& [table, wanted] : ids) {
    const client::Routes* routes = split ? &split->tables.at(table).second : nullptr;
    GP_ASSIGN_OR_RETURN(result.found[table], DecodeFound(table, wanted.shape(), routes, answers));
  }
  for (const auto& [table, otherwise] : options.defaults) {
    if (!ids.contains(table))
      return InvalidArgument("there is a default for %s, which is not looked up", Quote(table));
    GP_RETURN_IF_ERROR(
        WithContext(client::FillUnfound(result.found.at(table), otherwise, result.rows.at(table)),
                    "table " + Quote(table)));
  }
  return result;
}

std::future<absl::StatusOr<LookupResult>> Model::LookupAsync(const NamedTensors& ids,
                                                             const LookupOptions& options) const {
  return std::async(std::launch::async, &Model::Lookup, *this, ids, options);
}

absl::Status Model::ImportRows(const std::string& table, const TableRows& rows,
                               const CallOptions& options) const {
  const auto fill = [&](const TableRows& share, Request& request) {
    v1::ImportRowsRequest& message = *request.message.mutable_import_rows();
    message.set_name(name());
    message.set_table(table);
    wire::Encode(share, request.payload, *message.mutable_rows());
  };
  const auto shares = handle_->splitter ? handle_->splitter->Split(table, rows) : std::nullopt;
  return client::SendShares(*handle_, rows, shares, options, fill).status();
}

absl::StatusOr<TableRows> Model::ExportRows(const std::string& table,
                                            const ExportOptions& options) const {
  client::TableRequest request;
  request.rows.set_with_state(options.with_state);
  request.rows.set_part(options.part);
  request.rows.set_parts(options.parts);
  GP_ASSIGN_OR_RETURN(client::TableResult read,
                      ReadOneTable(*handle_, table, request, options.call));
  return TableRows{std::move(read.changes.ids), std::move(read.changes.values),
                   std::move(read.state)};
}

absl::StatusOr<TableChanges> Model::Changes(const std::string& table, const std::string& since,
                                            const CallOptions& options) const {
  GP_ASSIGN_OR_RETURN(client::TableResult read,
                      ReadOneTable(*handle_, table, {.cursor = since}, options));
  return std::move(read.changes);
}

absl::Status Model::DeleteRows(const std::string& table, const Tensor& ids,
                               const CallOptions& options) const {
  const NamedTensors whole = {{table, ids}};
  const auto fill = [&](const NamedTensors& share, Request& request) {
    v1::DeleteRowsRequest& message = *request.message.mutable_delete_rows();
    message.set_name(name());
    message.set_table(table);
    request.payload.Put(share.at(table), *message.mutable_ids());
  };
  const auto split = handle_->splitter ? handle_->splitter->SplitLookup(whole) : std::nullopt;
  return client::SendShares(*handle_, whole, split ? std::optional(split->ids) : std::nullopt,
                            options, fill)
      .status();
}

absl::Status Model::ReconfigureTable(const std::string& table,
                                     const std::function<void(Table&)>& edit,
                                     const CallOptions& options) const {
  GP_ASSIGN_OR_RETURN(const ModelInfo info, Info(options));
  const auto before = info.spec.tables.find(table);
  if (before == info.spec.tables.end()) {
    return InvalidArgument("model %s: there is no table %s; the tables are %s", Quote(name()),
                           Quote(table), QuoteKeys(info.spec.tables));
  }
  Table edited = before->second;
  edit(edited);
  Request request;
  v1::ReconfigureRequest& message = *request.message.mutable_reconfigure();
  message.set_name(name());
  message.set_table(table);
  wire::Encode(edited, *message.mutable_options());
  for (const std::string& changed : ChangedOptions(before->second, edited))
    message.add_names(changed);
  return handle_->Call(std::move(request), options).status();
}

}  // namespace gradpool
