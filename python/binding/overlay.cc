// Parameters that are mapped onto a model's results.
#include "client/overlay.h"

#include <malloc.h>

#include <memory>
#include <optional>
#include <vector>

#include "python/binding/arrays.h"
#include "python/binding/call.h"
#include "python/binding/casters.h"
#include "python/binding/module.h"

namespace gradpool::python {
namespace {

using client::Overlay;

struct HeldOverlay {
  std::shared_ptr<Overlay> overlay;
};

std::vector<Overlay::Bytes> BytesOfEach(const nb::list& arrays) {
  std::vector<Overlay::Bytes> bytes;
  bytes.reserve(arrays.size());
  for (const nb::handle array : arrays) bytes.push_back(BytesOfArray(array));
  return bytes;
}

// A write to a result that is shown would change the parameters, and nobody would know.
void ForbidWritesToEach(const nb::list& arrays) {
  for (const nb::handle array : arrays) ForbidWrites(array);
}

}  // namespace

void BindOverlay(nb::module_& module) {
  module.def("prepare_overlay", [](Owned<Model>& model) { Overlay::Prepare(*model); });
  module.def("overlay_of", [](const nb::list& arrays) -> nb::object {
    const std::shared_ptr<Overlay> overlay = Overlay::Of(BytesOfEach(arrays));
    if (!overlay) return nb::none();
    ForbidWritesToEach(arrays);
    nb::list views;
    for (const nb::handle array : arrays) {
      const Tensor like = BorrowArray(array);
      views.append(ToArray(
          Tensor::Adopt(like.dtype(), like.shape(), overlay->address(views.size()), overlay)));
    }
    return nb::make_tuple(HeldOverlay{overlay}, views);
  });
  // Once tensors have moved out of the heap, it would keep their pages.
  module.def("trim_heap", [] {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
  });
  nb::class_<HeldOverlay>(module, "Overlay")
      .def("is_clean", [](const HeldOverlay& self) { return self.overlay->IsClean(); })
      .def("show", [](HeldOverlay& self, const nb::list& arrays) {
        std::optional<std::vector<size_t>> differing = self.overlay->Show(BytesOfEach(arrays));
        if (differing) ForbidWritesToEach(arrays);
        return differing;
      });
}

}  // namespace gradpool::python
