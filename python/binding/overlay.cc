// Parameters that are mapped onto a model's results.
#include "client/overlay.h"

#include <malloc.h>

#include <memory>
#include <utility>
#include <vector>

#include "python/binding/arrays.h"
#include "python/binding/call.h"
#include "python/binding/casters.h"
#include "python/binding/module.h"

namespace gradpool::python {
namespace {

using client::Overlay;

// The parameters keep the overlay for longer than anyone shows results in it.
struct HeldOverlay {
  explicit HeldOverlay(std::shared_ptr<Overlay> made) : overlay(std::move(made)) {}
  HeldOverlay(HeldOverlay&&) = default;
  ~HeldOverlay() {
    if (overlay) overlay->Unpark();
  }

  std::shared_ptr<Overlay> overlay;
};

std::vector<Overlay::Bytes> BytesOfEach(const nb::list& arrays) {
  std::vector<Overlay::Bytes> bytes;
  bytes.reserve(arrays.size());
  for (const nb::handle array : arrays) bytes.push_back(BytesOfArray(array));
  return bytes;
}

}  // namespace

void BindOverlay(nb::module_& module) {
  module.def("prepare_overlay", [](Owned<Model>& model) { Overlay::Prepare(*model); });
  module.def("overlay_of", [](const nb::list& arrays) -> nb::object {
    const std::shared_ptr<Overlay> overlay = Overlay::Of(BytesOfEach(arrays));
    if (!overlay) return nb::none();
    nb::list views;
    for (const nb::handle array : arrays) {
      const Tensor like = BorrowArray(array);
      views.append(ToArray(
          Tensor::Adopt(like.dtype(), like.shape(), overlay->address(views.size()), overlay)));
    }
    return nb::make_tuple(HeldOverlay(overlay), views);
  });
  // Once tensors have moved out of the heap, it would keep their pages.
  module.def("trim_heap", [] {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
  });
  nb::class_<HeldOverlay>(module, "Overlay")
      .def("written_share", [](const HeldOverlay& self) { return self.overlay->WrittenShare(); })
      .def("show", [](HeldOverlay& self, const nb::list& arrays) {
        return self.overlay->Show(BytesOfEach(arrays));
      });
}

}  // namespace gradpool::python
