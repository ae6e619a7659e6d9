// The demo's classifier, which its workers train and its driver evaluates. A gloss is a bag of
// words and word pairs. Each of those has a row in a table, found by its hash.
#pragma once

#include <cstdint>
#include <random>
#include <span>

#include "examples/data/wordnet.h"
#include "gradpool/autodiff.h"

namespace text {

inline constexpr char kModelName[] = "wordnet";
inline constexpr char kTable[] = "features";
inline constexpr int64_t kDim = 64;
inline constexpr int64_t kSteps = 400;

// The features of some glosses, end to end.
struct Batch {
  gradpool::Tensor ids;      // int64[features]
  gradpool::Tensor glosses;  // int32[features]: whose each feature is.
  gradpool::Tensor scales;   // float32[glosses, 1]: evens out long and short glosses.
  gradpool::Tensor labels;   // int32[glosses]
};

// For testing: every feature of every gloss.
Batch WholeBatch(std::span<const gradpool::examples::Gloss> glosses);
// For training: the glosses at `indices`, each without some of its features, against overfitting.
Batch TrainingBatch(std::span<const gradpool::examples::Gloss> glosses,
                    std::span<const int64_t> indices, std::mt19937_64& random);

// The dense variables.
gradpool::NamedTensors InitialVariables();

// `w` has the variables, and under kTable the rows of the batch's ids.
gradpool::autodiff::Value Logits(const gradpool::autodiff::Weights& w, const Batch& batch);

}  // namespace text
