// The functions that generated kernels leave to the C library.
#include <cmath>

#include "rows.h"

namespace jax_ops {
namespace {

// Halley's method, from a start that is within 1% (Winitzki's formula). Each round cubes the error.
double InverseErf(double x) {
  const double size = std::fabs(x), root_pi = 1.7724538509055160273;
  if (!(size < 1)) return size == 1 ? x * INFINITY : NAN;
  if (size < 1e-9) return x * (root_pi / 2);
  const double logarithm = std::log1p(-size) + std::log1p(size), b = 4.33 + logarithm / 2;
  double y = size < 0.01 ? size * (root_pi / 2) : std::sqrt(std::sqrt(b * b - logarithm / 0.147) - b);
  for (int round = 0; round < 3; ++round) {
    const double excess = size < 0.5 ? std::erf(y) - size : (1 - size) - std::erfc(y);
    const double step = excess * (root_pi / 2) * std::exp(y * y);
    y -= step / (1 + y * step);
  }
  return std::copysign(y, x);
}

template <double (*kFunction)(double)>
double Unary(double x, double) {
  return kFunction(x);
}

// In the order of `_LIBRARY` in rows/steps.py.
constexpr double (*kFunctions[])(double, double) = {
    Unary<::sin>, Unary<::cos>, Unary<::tan>, Unary<::asin>, Unary<::acos>, Unary<::atan>, ::atan2,
    Unary<::cbrt>, ::pow, ::fmod, Unary<::erf>, Unary<::erfc>, Unary<InverseErf>};

}  // namespace

void ApplyFunction(int64_t function, double* x, const double* y, int64_t count) {
  for (int64_t i = 0; i < count; ++i) x[i] = kFunctions[function](x[i], y[i]);
}

}  // namespace jax_ops
