// Tensors as the case files spell them, and the rule by which results are compared.
//
// The readers throw a std::exception if the JSON is not what they read.
#pragma once

#include "absl/status/status.h"
#include "gradpool/tensor.h"
#include "nlohmann/json_fwd.hpp"

namespace gradpool::conformance {

// {"dtype": "float32", "shape": [2], "data": [1.5, "-inf"]}
Tensor TensorFromJson(const nlohmann::json& json);

// {"indices": [3, 0], "values": Tensor, "dense_shape": [5, 2] or null}
IndexedSlices SlicesFromJson(const nlohmann::json& json);

// Slices if there is a key "indices", and otherwise a tensor.
Gradient GradientFromJson(const nlohmann::json& json);

// OK if dtype and shape are equal and, for each element, |actual - expected| is at most
// tolerance * (1 + |expected|). NaN matches only NaN, an infinity or an integer only itself. A
// failure names the first element that differs, and both values.
absl::Status Compare(const Tensor& actual, const Tensor& expected, double tolerance);

}  // namespace gradpool::conformance
