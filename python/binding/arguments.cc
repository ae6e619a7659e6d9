#include "python/binding/arguments.h"

#include "python/binding/arrays.h"
#include "spec/settings.h"

namespace gradpool::python {

void Read(nb::handle value, Tensor& out) { out = BorrowArray(value); }

void Read(nb::handle value, Gradient& out) {
  if (!nb::isinstance<nb::tuple>(value)) return Read(value, out.emplace<Tensor>());
  const auto parts = nb::borrow<nb::tuple>(value);
  IndexedSlices& slices = out.emplace<IndexedSlices>();
  Read(parts[0], slices.indices);
  Read(parts[1], slices.values);
  Read(parts[2], slices.dense_shape);
}

void Read(nb::handle value, std::string& out) {
  if (nb::isinstance<nb::bytes>(value)) {
    const auto bytes = nb::borrow<nb::bytes>(value);
    out.assign(bytes.c_str(), bytes.size());
  } else {
    out = nb::cast<std::string>(value);
  }
}

void Read(nb::handle value, PartialShape& out) {
  out = value.is_none() ? PartialShape() : nb::cast<Shape>(value);
}

std::function<void(Settings&)> ReadSettingsEdit(nb::handle fields) {
  std::vector<std::function<void(Settings&)>> edits;
  ForEachSetting([&]<typename T>(const Setting<T>& setting) {
    if (!nb::cast<nb::dict>(fields).contains(setting.name)) return;
    const T value = FromPython<T>(nb::object(fields[setting.name]));
    edits.emplace_back(
        [member = setting.member, value](Settings& settings) { settings.*member = value; });
  });
  return [edits = std::move(edits)](Settings& settings) {
    for (const auto& edit : edits) edit(settings);
  };
}

void Read(nb::handle fields, Settings& out) { ReadSettingsEdit(fields)(out); }

}  // namespace gradpool::python
