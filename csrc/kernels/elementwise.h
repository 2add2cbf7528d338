// What is done to one row without a matrix: norms, rotations and functions.
#pragma once
#include "maths.h"

namespace forerun {
namespace {

INLINE float squares_around(float mean, const float* x, long count) {
  Floats squares = {};
  for (long i = 0; i < count; i += LANES) {
    Floats centred = load_some(x + i, count - i, mean) - mean;
    squares += centred * centred;
  }
  return sum_of(squares);
}

[[maybe_unused]] float dot(const float* first, const float* second, long count) {
  Floats sums = {};
  for (long i = 0; i < count; i += LANES) sums += load_some(first + i, count - i) * load_some(second + i, count - i);
  return sum_of(sums);
}

INLINE Floats signed_sqrt(Floats x) {
  Floats root = max(magnitude(x), splat(1e-6f));
  for (long lane = 0; lane < LANES; lane++) root[lane] = __builtin_sqrtf(root[lane]);
  return x > 0 ? root : x < 0 ? -root : x;
}

void normalize(const Norm& norm, const float* from, float* to, long count, const float* mean_square) {
  float mean = 0;
  if (norm.bias) {
    Floats sums = {};
    for (long i = 0; i < count; i += LANES) sums += load_some(from + i, count - i);
    mean = sum_of(sums) / count;
  }
  float variance = mean_square ? *mean_square : squares_around(mean, from, count) / count;
  float scale = 1 / __builtin_sqrtf(variance + norm.eps);
  for (long i = 0; i < count; i += LANES) {
    Floats x = (load_some(from + i, count - i) - mean) * scale * load_some(norm.weight + i, count - i);
    store_some(to + i, norm.bias ? x + load_some(norm.bias + i, count - i) : x, count - i);
  }
}

[[maybe_unused]] void map(Function function, float scale, const float* weights, const float* from, float* to,
                          long count) {
  for (long i = 0; i < count; i += LANES) {
    Floats x = load_some(from + i, count - i);
    if (function == Function::silu) x = silu(x);
    else if (function == Function::sigmoid) x = sigmoid(x);
    else if (function == Function::gelu_tanh) x = gelu_tanh(x);
    else if (function == Function::tanh) x = 2 * sigmoid(2 * x) - 1;
    else if (function == Function::signed_sqrt) x = signed_sqrt(x);
    x *= scale;
    store_some(to + i, weights ? x * load_some(weights + i, count - i) : x, count - i);
  }
}

[[maybe_unused]] void rotate(const float* angles, long pairs, long heads, long head_dim, const float* from,
                             float* to) {
  for (long head = 0; head < heads; head++, from += head_dim, to += head_dim) {
    for (long i = 0; i < pairs; i += LANES) {
      Floats cos = load_some(angles + i, pairs - i), sin = load_some(angles + pairs + i, pairs - i);
      Floats first = load_some(from + i, pairs - i), second = load_some(from + pairs + i, pairs - i);
      store_some(to + i, first * cos - second * sin, pairs - i);
      store_some(to + pairs + i, second * cos + first * sin, pairs - i);
    }
    for (long i = 2 * pairs; i < head_dim; i++) to[i] = from[i];
  }
}

}  // namespace
}  // namespace forerun
