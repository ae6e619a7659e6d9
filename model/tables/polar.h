// The arithmetic of Marsaglia's polar method, in the vector instructions that the CPU has.
#pragma once

#include <cmath>
#include <span>

namespace gradpool {

// A uniform point of the unit disc, at this squared distance from the centre, becomes a pair of
// standard normal values when it is multiplied by this.
inline double PolarStretch(double square) { return std::sqrt(-2 * std::log(square) / square); }

// The same for each of `squares`, within a relative error of kPolarError.
void EstimatePolarStretches(std::span<const double> squares, std::span<double> out);
inline constexpr double kPolarError = 0x1p-44;

}  // namespace gradpool
