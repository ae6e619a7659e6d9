#include "examples/text/classifier.h"

#include <cmath>
#include <string>
#include <string_view>
#include <vector>

namespace text {
namespace {

using gradpool::Tensor;
using gradpool::examples::Gloss;
namespace ad = gradpool::autodiff;

constexpr double kShareKept = 0.6;

ad::Dense OutputLayer() { return {"output", kDim, gradpool::examples::WordNet::kClasses}; }

// FNV-1a, which is the same in every process, unlike the hashes that are made for containers.
// Any int64 is an id, so there is no vocabulary to agree on and no number of buckets to choose.
uint64_t Hash(std::string_view text, uint64_t hash = 0xcbf29ce484222325) {
  for (const unsigned char byte : text) hash = (hash ^ byte) * 0x100000001b3;
  return hash;
}

class BatchBuilder {
 public:
  // `keep()` says whether the next feature stays, and does so `share_kept` of the time.
  template <typename Keep>
  void Add(const Gloss& gloss, double share_kept, Keep keep) {
    uint64_t previous = Hash("");  // So the first word makes a pair with the start of the gloss.
    for (const std::string& word : gloss.words) {
      const uint64_t alone = Hash(word);
      for (const uint64_t id : {alone, Hash(word, Hash(" ", previous))}) {
        if (keep()) ids_.push_back(static_cast<int64_t>(id));
      }
      previous = alone;
    }
    glosses_.resize(ids_.size(), static_cast<int32_t>(labels_.size()));
    scales_.push_back(1 / (share_kept * std::sqrt(gloss.words.size())));
    labels_.push_back(gloss.label);
  }

  Batch Build() const {
    return {Tensor::Vector(ids_), Tensor::Vector(glosses_),
            Tensor::Of({std::ssize(scales_), 1}, scales_), Tensor::Vector(labels_)};
  }

 private:
  std::vector<int64_t> ids_;
  std::vector<int32_t> glosses_;
  std::vector<float> scales_;
  std::vector<int32_t> labels_;
};

}  // namespace

Batch WholeBatch(std::span<const Gloss> glosses) {
  BatchBuilder batch;
  for (const Gloss& gloss : glosses) batch.Add(gloss, 1, [] { return true; });
  return batch.Build();
}

Batch TrainingBatch(std::span<const Gloss> glosses, std::span<const int64_t> indices,
                    std::mt19937_64& random) {
  std::bernoulli_distribution keep(kShareKept);
  BatchBuilder batch;
  for (const int64_t index : indices) {
    batch.Add(glosses[index], kShareKept, [&] { return keep(random); });
  }
  return batch.Build();
}

gradpool::NamedTensors InitialVariables() { return OutputLayer().Initialize(/*seed=*/1); }

ad::Value Logits(const ad::Weights& w, const Batch& batch) {
  const ad::Value bags = UnsortedSegmentSum(w[kTable], batch.glosses, batch.labels.size());
  return OutputLayer()(w, bags * batch.scales);
}

}  // namespace text
