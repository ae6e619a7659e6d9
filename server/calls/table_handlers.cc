// The methods on the rows of a model's tables.
#include "server/calls/table_handlers.h"

#include <algorithm>
#include <tuple>

#include "model/sizes.h"
#include "server/calls/methods.h"
#include "server/saving/checkpointer.h"
#include "wire/frames/limits.h"
#include "wire/messages/messages.h"

namespace gradpool::server {
namespace {

// One daemon must not run out of room for new rows once others have made theirs.
bool MustNotFailLater(const Call& call) {
  return (call.is_split() || call.daemon().member != nullptr) && !call.is_only_checked();
}

// Of an ExportRowsRequest or a RowsWanted.
template <typename Message>
absl::StatusOr<RowQuery> DecodeQuery(const std::string& table, const Message& message,
                                     const ModelChecks& checks) {
  const int64_t parts = message.has_parts() ? message.parts() : 1;
  GP_RETURN_IF_ERROR(checks.CheckExport(table, message.part(), parts));
  return RowQuery{static_cast<uint64_t>(message.part()), static_cast<uint64_t>(parts),
                  message.with_state()};
}

// Share::Lookup, with the rows written straight into the client's inbox if they travel as they are
// and the whole answer is sure to go there.
absl::StatusOr<LookupResult> LookUp(Share& share, const Call& call, const NamedTensors& ids,
                                    LookupRules rules, uint64_t rows_bytes) {
  const auto inbox = call.inbox();
  if (!inbox || call.request().lookup().round_to() != v1::DATA_TYPE_UNSPECIFIED ||
      rows_bytes < wire::kLeastSharedBytes || rows_bytes > inbox->size() ||
      wire::MostBytesOfLookup(ids, rows_bytes) > inbox->size()) {
    return share.Lookup(call.id(), ids, rules);
  }
  rules.past_caches = rows_bytes >= wire::kLargeForAnInbox;
  uint64_t end = 0;
  return share.Lookup(call.id(), ids, rules, [&](DType dtype, Shape shape) {
    const uint64_t bytes = NumElements(shape) * SizeOf(dtype);
    if (bytes > 0) end = wire::NextOffset(end, bytes) + bytes;
    return Tensor::Adopt(dtype, std::move(shape), inbox->data() + end - bytes, inbox);
  });
}

}  // namespace

absl::StatusOr<Pages> Pages::Of(const v1::PullRequest& request, const ModelChecks& checks,
                                const MemoryBudget& budget) {
  Pages pages;
  for (const auto& [table, wanted] : request.tables()) {
    GP_ASSIGN_OR_RETURN(RowQuery query, DecodeQuery(table, wanted, checks));
    if (wanted.has_since()) query.since = wanted.since();
    if (wanted.has_rest()) query.rest = wanted.rest();
    query.numbering = wanted.numbering();
    pages.queries_[table] = query;
  }
  constexpr uint64_t kSmallestPage = 4 << 20;
  const MemoryBudget::Usage usage = budget.usage();
  const uint64_t smallest = std::min(kSmallestPage, usage.limit / 256);
  const uint64_t taken = SaturatingAdd(usage.stored, DensePushBytes(checks.layout().spec()));
  const uint64_t room = (usage.limit - std::min(usage.limit, taken)) / 4 * 3;
  pages.most_bytes_ =
      std::clamp(room, smallest, smallest << (3 * std::min(request.page_scale(), 12U)));
  return pages;
}

uint64_t Pages::Bytes(const Parameters& parameters) const {
  uint64_t bytes = 0;
  for (auto [table, query] : queries_) {
    query.most_bytes = most_bytes_ - std::min(most_bytes_, bytes);
    bytes += parameters.TableNamed(table).BytesOf(query);
  }
  return bytes;
}

void Pages::Write(const Parameters& parameters, Reply& reply) const {
  const uint64_t before = reply.payload.size();
  for (auto [table, query] : queries_) {
    query.most_bytes = most_bytes_ - std::min(most_bytes_, reply.payload.size() - before);
    const RowPage page = parameters.TableNamed(table).Export(query);
    v1::RowPage& message = (*reply.message.mutable_pull()->mutable_tables())[table];
    wire::Encode(page.rows, reply.payload, *message.mutable_rows());
    reply.payload.Put(Tensor::Vector(page.removed), *message.mutable_removed());
    message.set_edition(page.edition);
    message.set_is_too_old(page.is_too_old);
    message.set_numbering(page.numbering);
    message.set_rest(page.rest);
  }
}

OrStaged Stage(const v1::LookupRequest& request, const CallPtr& call, const ModelChecks& checks) {
  GP_ASSIGN_OR_RETURN(NamedTensors ids, call->payload().Get(request.ids()));
  GP_ASSIGN_OR_RETURN(const uint64_t rows_bytes, checks.CheckLookup(ids));
  GP_ASSIGN_OR_RETURN(const wire::Rounding rounding, DecodeRounding(request.round_to()));
  const auto reservation = std::make_shared<Charge>(call->TakeReservation());
  const uint64_t bytes = SaturatingAdd(rows_bytes, reservation->bytes());
  if (!call->is_only_checked()) GP_RETURN_IF_ERROR(call->CheckCouldReserve(bytes));
  LookupRules rules = {.create = !request.read_only(), .is_serving = call->is_reader()};
  const auto growth = std::make_shared<Charge>();
  if (rules.create && MustNotFailLater(*call)) {
    GP_ASSIGN_OR_RETURN(*growth, call->model()->engine().ReserveGrowth(ids));
    rules.has_room = true;
  }
  Cargo cargo = request.read_only() ? Cargo() : CargoOf(*call, Cargo::Sighted{ids});
  const auto fill = [&call = *call, ids = std::move(ids), rounding, bytes, rows_bytes, rules,
                     growth](Share& share, Reply& reply) -> absl::Status {
    call.CountReply(bytes);
    GP_ASSIGN_OR_RETURN(const LookupResult result, LookUp(share, call, ids, rules, rows_bytes));
    growth->Release();
    v1::LookupResponse& response = *reply.message.mutable_lookup();
    response.set_step(result.step);
    response.set_incarnation(result.incarnation);
    for (const auto& [name, rows] : result.rows)
      reply.payload.Put(rows, (*response.mutable_rows())[name], rounding);
    reply.payload.Put(result.found, *response.mutable_found());
    wire::Encode(result.admit_after, *response.mutable_admit_after());
    return absl::OkStatus();
  };
  // The ids wait with the rows for their room, or two lookups could each hold what the other needs.
  const auto decide =
      [reservation,
       read =
           WithRoomFor(call, bytes, Submitter(call, input::Serve{call->Worker(request.worker())}))](
          std::shared_ptr<Part> part) {
        reservation->Release();
        return read(std::move(part));
      };
  return Staged{
      {.serve = ServeWith(call, fill), .serve_bytes = rows_bytes, .cargo = std::move(cargo)},
      decide};
}

OrStaged Stage(const v1::ImportRowsRequest& request, const CallPtr& call,
               const ModelChecks& checks) {
  const auto held = std::make_shared<std::tuple<TableRows, Charge, Charge>>();
  auto& [rows, reservation, room] = *held;
  GP_ASSIGN_OR_RETURN(rows, wire::Decode(request.rows(), call->payload()));
  GP_RETURN_IF_ERROR(checks.CheckImport(request.table(), rows));
  reservation = call->TakeReservation();
  if (MustNotFailLater(*call)) {
    GP_ASSIGN_OR_RETURN(room,
                        call->model()->engine().checks().ReserveForImport(request.table(), rows));
  }
  const auto import = [held, id = call->id(), &table = request.table()](Share& share, Reply&) {
    std::get<2>(*held).Release();
    return share.Import(id, table, std::get<TableRows>(*held));
  };
  return Staged{{.serve = ServeWith(call, import),
                 .serve_bytes = rows.values.byte_size(),
                 .cargo = CargoOf(*call, Cargo::Imported{request.table(), rows})},
                Submitter(call, input::Serve())};
}

OrStaged Stage(const v1::DeleteRowsRequest& request, const CallPtr& call,
               const ModelChecks& checks) {
  GP_ASSIGN_OR_RETURN(Tensor ids, call->payload().Get(request.ids()));
  GP_RETURN_IF_ERROR(checks.CheckDelete(request.table(), ids));
  const auto erase = [ids, reservation = std::make_shared<Charge>(call->TakeReservation()),
                      &call = *call, &table = request.table()](Share& share, Reply&) {
    // Nobody repeats a deletion that a crash has undone, as workers do a step.
    if (call.daemon().shard.index == 0) call.daemon().checkpointer->Soon();
    return share.Delete(call.id(), table, ids);
  };
  return Staged{{.serve = ServeWith(call, erase),
                 .serve_bytes = Engine::kMuchWork,
                 .cargo = CargoOf(*call, Cargo::Deleted{request.table(), ids})},
                Submitter(call, input::Serve())};
}

OrStaged Stage(const v1::ExportRowsRequest& request, const CallPtr& call,
               const ModelChecks& checks) {
  const std::string& table = request.table();
  GP_ASSIGN_OR_RETURN(RowQuery query, DecodeQuery(table, request, checks));
  query.is_sorted = true;
  return StageCopy(
      call, [table, query](const Parameters& all) { return all.TableNamed(table).BytesOf(query); },
      [table, query](const Share& share, Reply& reply) {
        wire::Encode(share.parameters().TableNamed(table).Export(query).rows, reply.payload,
                     *reply.message.mutable_export_rows()->mutable_rows());
      },
      Submitter(call, input::Serve()));
}

}  // namespace gradpool::server
