// Functions of vectors, and reductions.
#pragma once
#include "simd.h"

namespace forerun {
namespace {

constexpr float INFINITE = __builtin_inff(), LARGEST_HALF = 65504.f, LARGEST_FLOAT = __FLT_MAX__;
constexpr float LARGEST_SHORT = 32767;

struct Pair {
  Floats first, second;
};

// Both keep a NaN in `a`.
template <class T> INLINE T min(T a, T b) { return b < a ? b : a; }
template <class T> INLINE T max(T a, T b) { return b > a ? b : a; }
INLINE Floats clamp(Floats x, float low, float high) { return min(max(x, splat(low)), splat(high)); }
INLINE Floats magnitude(Floats x) { return (Floats)((Bits)x & 0x7fffffff); }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats to_floats(Floats x) { return x; }

INLINE Ints lane_indices() {
  static constexpr int32_t indices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(indices);
}

// Adding this leaves the nearest integer in the low bits of a float.
constexpr float ROUNDER = 0x1.8p23f;
INLINE Ints nearest_ints(Floats x) { return (Ints)((Bits)(x + ROUNDER) - (Bits)splat(ROUNDER)); }

// `count` may exceed LANES, and for a load it may be negative.
INLINE Floats load_some(const float* from, long count, float rest = 0) {
  if (count >= LANES) return load<Floats>(from);
  float lanes[LANES];
  for (long i = 0; i < LANES; i++) lanes[i] = i < count ? from[i] : rest;
  return load<Floats>(lanes);
}
INLINE void store_some(float* to, Floats x, long count) {
  if (count >= LANES) return store(to, x);
  for (long i = 0; i < count; i++) to[i] = x[i];
}

// Lane i of the result is lane i ^ DISTANCE of x.
template <int DISTANCE, class V> INLINE V swap_lanes(V x) {
#if defined(__clang__)
  V result = {};
  UNROLLED for (int i = 0; i < LANES; i++) result[i] = x[i ^ DISTANCE];
  return result;
#else
  return __builtin_shuffle(x, lane_indices() ^ DISTANCE);
#endif
}

// Combines the two halves of x, and again, until KEPT lanes are left.
template <int KEPT, int WIDTH = LANES, class V, class Combine> INLINE V fold(V x, Combine combine) {
  if constexpr (WIDTH == KEPT) return x;
  else return fold<KEPT, WIDTH / 2>(combine(x, swap_lanes<WIDTH / 2>(x)), combine);
}
template <class V, class Combine> INLINE auto reduce(V x, Combine combine) { return +fold<1>(x, combine)[0]; }
template <class V> INLINE auto sum_of(V x) {
  return reduce(x, [](auto a, auto b) { return a + b; });
}
template <class V> INLINE auto max_of(V x) {
  return reduce(x, [](auto a, auto b) { return max(a, b); });
}

// Compares bits, so that a NaN wins and reaches the result through the scale.
INLINE float largest_magnitude(const float* x, long count) {
  Ints largest = {};
  long i = 0;
  for (; i + LANES <= count; i += LANES) largest = max(largest, (Ints)magnitude(load<Floats>(x + i)));
  if (i < count) largest = max(largest, (Ints)magnitude(load_some(x + i, count - i)));
  int32_t bits = max_of(largest);
  return load<float>(&bits);
}

INLINE Bits to_bfloat16_bits(Floats x) {
  Bits bits = (Bits)x;
  return (x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) >> 16;
}

template <Storage S> constexpr long ELEMENT_BYTES = S == Storage::float32 ? 4 : 2;

template <Storage S> INLINE Floats load_as(const void* from) {
  if constexpr (S == Storage::float32) return load<Floats>(from);
  else if constexpr (S == Storage::float16) return from_half(load<Halves>(from));
  else return (Floats)(widen(load<Halves>(from)) << 16);
}

// The low halves of a vector's lanes, and the high ones.
INLINE Pair split_bfloat16(const char* from) {
  Bits both = load<Bits>(from), high = masked<0xffff0000>(both);
  return {(Floats)(both << 16), (Floats)high};
}

// float16 saturates.
template <Storage S> INLINE void store_as(void* to, Floats x) {
  if constexpr (S == Storage::float32) store(to, x);
  else if constexpr (S == Storage::float16) store(to, to_half(clamp(x, -LARGEST_HALF, LARGEST_HALF)));
  else store(to, __builtin_convertvector(to_bfloat16_bits(x), Halves));
}

// Zero below -87, so that no result is subnormal.
INLINE Floats exp(Floats x) {
  Floats bounded = clamp(x, -87.f, 88.f);
  Floats shifted = mul_add(bounded, splat(1.44269504f), splat(ROUNDER)), n = shifted - ROUNDER;
  Floats r = mul_add(n, splat(2.12194440e-4f), mul_add(n, splat(-0.693359375f), bounded));  // ln 2, in two parts
  static constexpr float taylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1};
  Floats series = splat(1.f / 5040);
  UNROLLED for (float term : taylor) series = mul_add(series, r, splat(term));
  return x < -87.f ? Floats{} : series * (Floats)(((Bits)shifted + 127) << 23);
}

// For positive, normal x.
INLINE Floats log(Floats x) {
  Ints exponent = ((Ints)x - (Ints)splat(0.70710678f)) >> 23;
  Floats m = (Floats)((Bits)x - ((Bits)exponent << 23));
  Floats s = (m - 1) / (m + 1), square = s * s;  // log m = 2 atanh s
  static constexpr float taylor[] = {2.f / 7, 2.f / 5, 2.f / 3, 2};
  Floats series = splat(2.f / 9);
  UNROLLED for (float term : taylor) series = mul_add(series, square, splat(term));
  return mul_add(to_floats(exponent), splat(0.69314718f), s * series);
}

INLINE Floats sigmoid(Floats x) { return 1 / (1 + exp(-x)); }
INLINE Floats silu(Floats x) { return x / (1 + exp(-x)); }
INLINE Floats relu_squared(Floats x) { return x * max(x, splat(0)); }  // the first factor keeps a NaN
INLINE Floats gelu_tanh(Floats x) { return x / (1 + exp(-1.59576912f * (x + 0.044715f * x * x * x))); }

// Turn a value known at run time into a template argument: `body` reads it as decltype(argument)::value.
template <auto V> struct Constant {
  static constexpr auto value = V;
};
template <long MOST = TILE, class Body> INLINE void with_count(long count, Body body) {
  if (count == MOST) body(Constant<MOST>{});
  else if constexpr (MOST > 1) with_count<MOST - 1>(count, body);
}
template <long COUNT, class Body> INLINE void repeat(Body body) {
  if constexpr (COUNT > 1) repeat<COUNT - 1>(body);
  body(Constant<COUNT - 1>{});
}
template <class Body> INLINE void with_float_storage(Storage storage, Body body) {
  if (storage == Storage::float32) body(Constant<Storage::float32>{});
  else if (storage == Storage::float16) body(Constant<Storage::float16>{});
  else body(Constant<Storage::bfloat16>{});
}

}  // namespace
}  // namespace forerun
