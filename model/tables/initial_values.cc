#include "model/tables/initial_values.h"

#include <cmath>
#include <cstring>
#include <span>
#include <type_traits>
#include <utility>

#include "model/tables/id_hash.h"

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

  // Two independent standard normal values, by Marsaglia's polar method.
  std::pair<double, double> Normal() {
    while (true) {
      const auto [x, y] = Uniform();
      const double square = x * x + y * y;
      if (square >= 1) continue;
      const double stretch = std::sqrt(-2 * std::log(square) / square);
      return {x * stretch, y * stretch};
    }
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

}  // namespace

void WriteInitialValues(const Table& table, int64_t id, DType dtype, std::byte* out) {
  if (table.init == Table::Init::kZeros) {
    std::memset(out, 0, table.dim * SizeOf(dtype));
    return;
  }
  Stream stream(table.seed, id);
  VisitDType(dtype, [&]<typename T>(T) {
    const std::span<T> row(reinterpret_cast<T*>(out), table.dim);
    for (size_t i = 0; i < row.size(); i += 2) {
      const auto [x, y] = table.init == Table::Init::kNormal ? stream.Normal() : stream.Uniform();
      row[i] = RoundTo<T>(x * table.init_scale);
      if (i + 1 < row.size()) row[i + 1] = RoundTo<T>(y * table.init_scale);
    }
  });
}

}  // namespace gradpool
