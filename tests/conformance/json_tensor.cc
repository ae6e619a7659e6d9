#include "tests/conformance/json_tensor.h"

#include <cmath>
#include <limits>
#include <stdexcept>
#include <string>
#include <vector>

#include "base/status.h"
#include "nlohmann/json.hpp"

namespace gradpool::conformance {
namespace {

template <typename T>
T ValueOrThrow(absl::StatusOr<T> result) {
  if (!result.ok()) throw std::invalid_argument(std::string(result.status().message()));
  return *std::move(result);
}

double DoubleFromJson(const nlohmann::json& json) {
  if (json == "nan") return std::numeric_limits<double>::quiet_NaN();
  if (json == "inf") return std::numeric_limits<double>::infinity();
  if (json == "-inf") return -std::numeric_limits<double>::infinity();
  return json.get<double>();
}

Shape ShapeFromJson(const nlohmann::json& json) {
  const auto dims = json.get<std::vector<int64_t>>();
  return {dims.begin(), dims.end()};
}

bool Accepts(double expected, double actual, double tolerance) {
  if (std::isnan(expected)) return std::isnan(actual);
  if (std::isinf(expected)) return actual == expected;
  return std::abs(actual - expected) <= tolerance * (1 + std::abs(expected));
}

// Compares in the type T, to which both tensors convert exactly.
template <typename T>
absl::Status CompareAs(const Tensor& actual, const Tensor& expected, double tolerance) {
  const Tensor wide_actual = actual.Cast(DTypeOf<T>());
  const Tensor wide_expected = expected.Cast(DTypeOf<T>());
  for (int64_t i = 0; i < expected.size(); ++i) {
    const T got = wide_actual.values<T>()[i];
    const T wanted = wide_expected.values<T>()[i];
    if constexpr (std::is_integral_v<T>) {
      if (got == wanted) continue;
      return FailedPrecondition("element %d of %s is %d, expected %d", i, Describe(actual), got,
                                wanted);
    } else if (!Accepts(wanted, got, tolerance)) {
      return FailedPrecondition("element %d of %s is %.17g, expected %.17g (tolerance %g)", i,
                                Describe(actual), got, wanted, tolerance);
    }
  }
  return absl::OkStatus();
}

}  // namespace

Tensor TensorFromJson(const nlohmann::json& json) {
  const DType dtype = ValueOrThrow(ParseDType(json.at("dtype").get<std::string>()));
  Shape shape = ShapeFromJson(json.at("shape"));
  const nlohmann::json& data = json.at("data");
  if (ValueOrThrow(ByteSize(dtype, shape)) != data.size() * SizeOf(dtype)) {
    throw std::invalid_argument(
        absl::StrFormat("a tensor of shape %s has %d elements", ToString(shape), data.size()));
  }
  Tensor tensor = Tensor::Uninitialized(dtype, std::move(shape));
  VisitDType(dtype, [&]<typename T>(T) {
    std::transform(data.begin(), data.end(), tensor.mutable_values<T>().begin(),
                   [](const nlohmann::json& element) {
                     if constexpr (std::is_integral_v<T>) {
                       return element.get<T>();
                     } else {
                       return static_cast<T>(DoubleFromJson(element));
                     }
                   });
  });
  return tensor;
}

IndexedSlices SlicesFromJson(const nlohmann::json& json) {
  IndexedSlices slices{.indices = Tensor::Vector(json.at("indices").get<std::vector<int64_t>>()),
                       .values = TensorFromJson(json.at("values"))};
  if (json.contains("dense_shape") && !json.at("dense_shape").is_null()) {
    slices.dense_shape = ShapeFromJson(json.at("dense_shape"));
  }
  return slices;
}

Gradient GradientFromJson(const nlohmann::json& json) {
  if (json.contains("indices")) return SlicesFromJson(json);
  return TensorFromJson(json);
}

absl::Status Compare(const Tensor& actual, const Tensor& expected, double tolerance) {
  if (actual.dtype() != expected.dtype() || actual.shape() != expected.shape()) {
    return FailedPrecondition("got %s, expected %s", Describe(actual), Describe(expected));
  }
  return IsFloat(expected.dtype()) ? CompareAs<double>(actual, expected, tolerance)
                                   : CompareAs<int64_t>(actual, expected, tolerance);
}

}  // namespace gradpool::conformance
