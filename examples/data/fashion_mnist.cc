#include "examples/data/fashion_mnist.h"

#include <zlib.h>

#include <algorithm>
#include <memory>
#include <numeric>

#include "base/status.h"

namespace gradpool::examples {
namespace {

// Of the training set's pixels.
constexpr float kMean = 72.94F;
constexpr float kDeviation = 90.02F;

constexpr int64_t kMostItems = 1 << 20;

absl::Status Damaged(const std::string& path, const char* how) {
  return Failure(absl::StatusCode::kDataLoss, "%s %s; reinstall dataset-fashion-mnist", path, how);
}

// Reads a gzipped IDX file of bytes, in which every item has the shape `item`.
absl::StatusOr<std::vector<uint8_t>> ReadIdx(const std::string& path, const Shape& item) {
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rb"), gzclose);
  if (file == nullptr) {
    return Failure(
        absl::StatusCode::kNotFound,
        "cannot open %s; on Debian or Ubuntu, run: apt-get install dataset-fashion-mnist", path);
  }
  const auto next_word = [&]() -> int64_t {
    uint8_t bytes[4];
    if (gzread(file.get(), bytes, sizeof bytes) != sizeof bytes) return -1;
    return int64_t{bytes[0]} << 24 | bytes[1] << 16 | bytes[2] << 8 | bytes[3];
  };
  constexpr int64_t kUnsignedBytes = 0x0800;
  const bool is_idx = next_word() == kUnsignedBytes + 1 + std::ssize(item);
  const int64_t count = next_word();
  if (!is_idx || count < 1 || count > kMostItems ||
      !std::ranges::all_of(item, [&](int64_t dim) { return next_word() == dim; })) {
    return Damaged(path, "has the wrong header");
  }
  std::vector<uint8_t> data(count * NumElements(item));
  if (gzread(file.get(), data.data(), data.size()) != std::ssize(data)) {
    return Damaged(path, "ends early");
  }
  return data;
}

}  // namespace

absl::StatusOr<FashionMnist> FashionMnist::Load(Part part, const std::string& directory) {
  const std::string prefix = directory + (part == kTrain ? "/train" : "/t10k");
  const std::string labels_path = prefix + "-labels-idx1-ubyte.gz";
  FashionMnist data;
  GP_ASSIGN_OR_RETURN(data.pixels_, ReadIdx(prefix + "-images-idx3-ubyte.gz", {kSide, kSide}));
  GP_ASSIGN_OR_RETURN(data.labels_, ReadIdx(labels_path, {}));
  if (std::ssize(data.pixels_) != data.size() * kPixels ||
      std::ranges::max(data.labels_) >= kClasses) {
    return Damaged(labels_path, "does not give a class for each image");
  }
  return data;
}

ImageBatch FashionMnist::Sample(int64_t count, std::mt19937_64& random) const {
  std::uniform_int_distribution<int64_t> any(0, size() - 1);
  std::vector<int64_t> indices(count);
  for (int64_t& index : indices) index = any(random);
  return Pick(indices);
}

ImageBatch FashionMnist::Range(int64_t begin, int64_t end) const {
  begin = std::clamp<int64_t>(begin, 0, size());
  std::vector<int64_t> indices(std::clamp(end, begin, size()) - begin);
  std::iota(indices.begin(), indices.end(), begin);
  return Pick(indices);
}

ImageBatch FashionMnist::Pick(std::span<const int64_t> indices) const {
  ImageBatch batch{Tensor::Uninitialized(DType::kFloat32, {std::ssize(indices), kPixels}),
                   Tensor::Uninitialized(DType::kInt32, {std::ssize(indices)})};
  float* image = batch.images.mutable_values<float>().data();
  int32_t* label = batch.labels.mutable_values<int32_t>().data();
  for (const int64_t index : indices) {
    const uint8_t* pixels = &pixels_[index * kPixels];
    image = std::transform(pixels, pixels + kPixels, image,
                           [](float pixel) { return (pixel - kMean) * (1 / kDeviation); });
    *label++ = labels_[index];
  }
  return batch;
}

}  // namespace gradpool::examples
