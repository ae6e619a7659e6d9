// The steps of a Loader. The package drives them, since its samples are Python's objects.
#include "gradpool/loader.h"
#include "python/binding/call.h"
#include "python/binding/casters.h"
#include "python/binding/module.h"

namespace gradpool::python {
namespace {

using OwnedLoader = Owned<Loader>;
// A tuple, because it goes to other processes: epoch, begin, end, file and first.
using PieceFields = std::tuple<int64_t, int64_t, int64_t, int64_t, int64_t>;

PieceFields FieldsOf(const Piece& piece) {
  return {piece.span.epoch, piece.span.begin, piece.span.end, piece.file, piece.first};
}

Piece PieceOf(const PieceFields& fields) {
  const auto& [epoch, begin, end, file, first] = fields;
  return {{epoch, begin, end}, file, first};
}

}  // namespace

void BindLoader(nb::module_& module) {
  nb::class_<OwnedLoader> loader(module, "Loader");
  loader.def_prop_ro("epoch", [](OwnedLoader& self) { return self->epoch(); });
  loader.def_prop_ro("num_in_hand", [](OwnedLoader& self) { return self->num_in_hand(); });
  loader.def("set_epoch", [](OwnedLoader& self, int64_t epoch) { Unwrap(self->SetEpoch(epoch)); });
  loader.def("read_ahead", [](OwnedLoader& self, int64_t pieces, int64_t readers, int64_t ranks) {
    self->ReadAhead(pieces, readers, ranks);
  });
  loader.def("await_batch", [](OwnedLoader& self, bool wait, std::optional<Bookmark> unpushed) {
    const Loader::Awaited awaited = Call({}, self, &Loader::Await, wait, unpushed);
    return nb::make_tuple(static_cast<int>(awaited.outcome), awaited.job);
  });
  loader.def("plan", [](OwnedLoader& self, int64_t reader) {
    const std::optional<Piece> piece = self->Plan(reader);
    return piece ? std::optional(FieldsOf(*piece)) : std::nullopt;
  });
  loader.def("indices_of", [](OwnedLoader& self, const PieceFields& piece) {
    return self->IndicesOf(PieceOf(piece));
  });
  loader.def("deliver", [](OwnedLoader& self, const PieceFields& piece, int64_t count) {
    return self->Deliver(PieceOf(piece), count);
  });
  loader.def("draw", [](OwnedLoader& self) -> nb::object {
    const std::optional<Batch> batch = self->Draw();
    if (!batch) return nb::none();
    nb::list pieces;
    for (const Piece& piece : batch->pieces) pieces.append(FieldsOf(piece));
    return nb::make_tuple(batch->ticket, batch->epoch, batch->step, batch->is_first, pieces);
  });
  loader.def("begin", [](OwnedLoader& self, uint64_t ticket) { self->Begin(ticket); });
  loader.def("put_back", [](OwnedLoader& self, int64_t keep, Timeout timeout) {
    Call(timeout, self, &Loader::PutBack, keep);
  });
}

}  // namespace gradpool::python
