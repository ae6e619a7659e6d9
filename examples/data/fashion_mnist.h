// Zalando's Fashion-MNIST, from Debian's package dataset-fashion-mnist: grey pictures of clothes.
#pragma once

#include <cstdint>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "gradpool/tensor.h"

namespace gradpool::examples {

struct ImageBatch {
  Tensor images;  // float32 [n, 784], scaled so that the training set has mean 0 and variance 1.
  Tensor labels;  // int32 [n].
};

// Immutable once loaded.
class FashionMnist {
 public:
  static constexpr int64_t kSide = 28;
  static constexpr int64_t kPixels = kSide * kSide;
  static constexpr int64_t kClasses = 10;
  static constexpr char kDirectory[] = "/usr/share/datasets/fashion-mnist";

  enum Part { kTrain, kTest };  // Of 60,000 and 10,000 images.

  // NotFound, saying what to install, if a file is missing. DataLoss if one is damaged.
  static absl::StatusOr<FashionMnist> Load(Part part, const std::string& directory = kDirectory);

  int64_t size() const { return std::ssize(labels_); }

  // Requires indices below size().
  ImageBatch Pick(std::span<const int64_t> indices) const;
  // `count` images, drawn with replacement.
  ImageBatch Sample(int64_t count, std::mt19937_64& random) const;
  // Those of the images [begin, end) that exist.
  ImageBatch Range(int64_t begin, int64_t end) const;
  ImageBatch All() const { return Range(0, size()); }

 private:
  FashionMnist() = default;

  std::vector<uint8_t> pixels_;
  std::vector<uint8_t> labels_;
};

}  // namespace gradpool::examples
