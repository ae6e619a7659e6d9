#include "model/tables/initial_values.h"

#include <algorithm>
#include <cstring>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "base/scramble.h"
#include "model/tables/polar.h"

namespace gradpool {
namespace {

// SplitMix64, begun at a point that the seed and the id choose.
class Stream {
 public:
  Stream(uint64_t seed, int64_t id) : state_(Scramble(Scramble(seed + kStride) ^ id)) {}

  // Two independent values, uniform in (-1, 1) and never 0.
  std::pair<double, double> Uniform() {
    const uint64_t bits = Scramble(state_ += kStride);
    const auto centre = [](uint64_t half) { return (static_cast<int32_t>(half) + 0.5) * 0x1p-31; };
    return {centre(bits), centre(bits >> 32)};
  }

 private:
  static constexpr uint64_t kStride = 0x9E3779B97F4A7C15;
  uint64_t state_;
};

// A 16-bit value is rounded from its float32 master, so that it is the same with and without a row.
template <typename T>
T RoundTo(double value) {
  return std::is_class_v<T> ? T(static_cast<float>(value)) : T(value);
}

// The points that become the normal values of some rows, a pair of values each.
class DiscPoints {
 public:
  DiscPoints(size_t rows, size_t dim)
      : pairs_((dim + 1) / 2),
        coordinates_(2 * rows * pairs_),
        squares_(rows * pairs_),
        stretches_(rows * pairs_) {}

  void Draw(uint64_t seed, std::span<const int64_t> ids) {
    size_t count = 0;
    for (const int64_t id : ids) {
      Stream stream(seed, id);
      // A point outside the disc is overwritten, since a branch on that could not be predicted.
      for (const size_t end = count + pairs_; count < end;) {
        const auto [x, y] = stream.Uniform();
        const double square = x * x + y * y;
        coordinates_[2 * count] = x;
        coordinates_[2 * count + 1] = y;
        squares_[count] = square;
        count += square < 1 ? 1 : 0;
      }
    }
    EstimatePolarStretches(std::span(squares_).first(count), stretches_);
  }

  template <typename T>
  void WriteRow(size_t row, double scale, std::span<T> out) const {
    const double* coordinates = &coordinates_[2 * row * pairs_];
    const double* stretches = &stretches_[row * pairs_];
    // The estimate will do where its error cannot change a float32, as is almost always so.
    unsigned doubts = std::is_same_v<T, double> ? 1 : 0;
    for (size_t pair = 0; pair < out.size() / 2; ++pair) {
      for (const size_t i : {2 * pair, 2 * pair + 1}) {
        const double value = coordinates[i] * stretches[pair] * scale;
        const auto low = static_cast<float>(value * (1 - kPolarError));
        doubts |= low != static_cast<float>(value * (1 + kPolarError)) ? 1 : 0;
        out[i] = T(low);
      }
    }
    for (size_t i = doubts != 0 ? 0 : out.size() / 2 * 2; i < out.size(); ++i)
      out[i] = RoundTo<T>(coordinates[i] * PolarStretch(squares_[row * pairs_ + i / 2]) * scale);
  }

 private:
  const size_t pairs_;  // In a row.
  std::vector<double> coordinates_, squares_, stretches_;
};

template <typename T>
void WriteUniformRow(const Table& table, int64_t id, std::span<T> row) {
  Stream stream(table.seed.value_or(0), id);
  for (size_t i = 0; i < row.size(); i += 2) {
    const auto [x, y] = stream.Uniform();
    row[i] = RoundTo<T>(x * table.init_scale);
    if (i + 1 < row.size()) row[i + 1] = RoundTo<T>(y * table.init_scale);
  }
}

template <typename T>
void WriteRows(const Table& table, std::span<const int64_t> ids,
               absl::FunctionRef<std::byte*(size_t)> out) {
  const auto row_at = [&](size_t i) { return std::span(reinterpret_cast<T*>(out(i)), table.dim); };
  if (table.init == Table::Init::kUniform) {
    for (size_t i = 0; i < ids.size(); ++i) WriteUniformRow<T>(table, ids[i], row_at(i));
    return;
  }
  constexpr size_t kValuesAtOnce = 512;
  const size_t batch = std::clamp<size_t>(kValuesAtOnce / table.dim, 1, ids.size());
  DiscPoints points(batch, table.dim);
  for (size_t first = 0; first < ids.size(); first += batch) {
    const size_t count = std::min(batch, ids.size() - first);
    points.Draw(table.seed.value_or(0), ids.subspan(first, count));
    for (size_t i = 0; i < count; ++i) points.WriteRow<T>(i, table.init_scale, row_at(first + i));
  }
}

}  // namespace

void WriteInitialValues(const Table& table, std::span<const int64_t> ids, DType dtype,
                        absl::FunctionRef<std::byte*(size_t)> out) {
  if (table.init == Table::Init::kZeros) {
    for (size_t i = 0; i < ids.size(); ++i) std::memset(out(i), 0, table.dim * SizeOf(dtype));
  } else if (!ids.empty()) {
    VisitDType(dtype, [&]<typename T>(T) { WriteRows<T>(table, ids, out); });
  }
}

}  // namespace gradpool
