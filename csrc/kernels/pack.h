// The layout of weights. A lane is one output, and a panel is two vectors of them. Group by group, a panel holds:
//   float32, float16   for each input, the first vector and then the second
//   bfloat16           for each input, one vector: the first in the low half of each lane, the second in the high
//   int8               the float16 scales; then for each pair of inputs, both vectors with two bytes to a lane
//   int4               the float16 scales; then for each four inputs, one vector with four bytes to a lane: the first
//                      vector in the low nibbles and the second in the high, both offset by 8
// Where one instruction takes a dot product, a lane holds its operands:
//   bfloat16           for each pair of inputs, both vectors with two inputs to a lane
//   int8               the float16 scales; then for each four inputs, both vectors with four bytes to a lane,
//                      offset by 128
#pragma once
#include "maths.h"

namespace forerun {
namespace {

template <Storage S> constexpr long PANEL_GROUP_BYTES = 2 * LANES * WEIGHT_GROUP_BYTES[int(S)];
constexpr long SCALES_BYTES = 2 * sizeof(Halves);

struct Pair {
  Floats first, second;
};

template <Storage S> constexpr bool PAIRED = DOTS_BFLOAT16 && S == Storage::bfloat16;

// Both vectors for one input, or for two if they are paired.
template <Storage S> INLINE Pair load_weights(const char* from) {
  if constexpr (PAIRED<S>) {
    return {load<Floats>(from), load<Floats>(from + VECTOR_BYTES)};
  } else if constexpr (S == Storage::bfloat16) {
    Bits both = load<Bits>(from), high = masked<0xffff0000>(both);
    return {(Floats)(both << 16), (Floats)high};
  } else {
    return {load_as<S>(from), load_as<S>(from + LANES * ELEMENT_BYTES<S>)};
  }
}

// Alternates the lanes of a and b, from lane START of each.
template <int START> INLINE Floats interleave(Floats a, Floats b) {
#if defined(__clang__)
  Floats result = {};
  UNROLLED for (long i = 0; i < LANES; i++) result[i] = (i % 2 ? b : a)[START + i / 2];
  return result;
#else
  return __builtin_shuffle(a, b, START + (lane_indices() >> 1) + (lane_indices() & 1) * int(LANES));
#endif
}

INLINE void transpose(Floats* square) {
  UNROLLED for (long round = 1; round < LANES; round *= 2) {
    Floats next[LANES];
    UNROLLED for (long i = 0; i < LANES / 2; i++) {
      next[2 * i] = interleave<0>(square[i], square[i + LANES / 2]);
      next[2 * i + 1] = interleave<LANES / 2>(square[i], square[i + LANES / 2]);
    }
    UNROLLED for (long i = 0; i < LANES; i++) square[i] = next[i];
  }
}

// One group of LANES rows, as a vector for each input.
void read_group(const SourceRow* rows, long start, long inputs, Floats* columns) {
  for (long lane = 0; lane < LANES; lane++) {
    with_float_storage(rows[lane].storage, [&](auto storage) {
      constexpr Storage S = decltype(storage)::value;
      constexpr long SIZE = ELEMENT_BYTES<S>;
      char padded[GROUP * SIZE];
      const char *data = (const char*)rows[lane].data, *from = padded;
      if (data && start + GROUP <= inputs) {
        from = data + start * SIZE;
        __builtin_prefetch(from + 4 * CACHE_LINE);
      } else {
        memset(padded, 0, sizeof padded);
        if (data) memcpy(padded, data + start * SIZE, (inputs - start) * SIZE);
      }
      UNROLLED for (long k = 0; k < GROUP; k += LANES) columns[k + lane] = load_as<S>(from + k * SIZE);
    });
  }
  for (long k = 0; k < GROUP; k += LANES) transpose(columns + k);
}

INLINE Floats reciprocal_or_zero(Floats x) { return magnitude(x) > 1e-30f ? 1 / x : Floats{}; }

// Stores the scales, and turns the columns into steps. False if a weight or a scale is not finite.
bool quantize_group(Storage storage, Floats* columns, char* scales_to, Ints* steps) {
  Floats extreme = {};
  Ints broken = {};
  for (long k = 0; k < GROUP; k++) {
    extreme = magnitude(columns[k]) > magnitude(extreme) ? columns[k] : extreme;
    broken |= columns[k] != columns[k];
  }
  bool wide = storage == Storage::int8;
  // The largest weight stays exact. A least-squares scale leaves less error, but a model 4% higher in perplexity.
  Halves rounded = to_half(wide ? magnitude(extreme) / 127 : extreme / -8);
  store(scales_to, rounded);
  Floats scales = from_half(rounded), inverse = reciprocal_or_zero(scales);
  for (long k = 0; k < GROUP; k++)
    steps[k] = nearest_ints(clamp(columns[k] * inverse, wide ? -127 : -8, wide ? 127 : 7));
  return !any(broken | (magnitude(extreme) == INFINITE) | (magnitude(scales) == INFINITE));
}

bool write_quantized(Storage storage, Floats (*columns)[GROUP], char* to) {
  Ints steps[2][GROUP];
  bool fits = quantize_group(storage, columns[0], to, steps[0]);
  fits &= quantize_group(storage, columns[1], to + sizeof(Halves), steps[1]);
  to += SCALES_BYTES;
  if (storage == Storage::int8 && DOTS_BYTES) {
    for (long k = 0; k < GROUP; k += 4) {
      for (long half = 0; half < 2; half++, to += VECTOR_BYTES) {
        Bits bytes = {};
        for (int i = 0; i < 4; i++) bytes |= (Bits)(steps[half][k + i] + 128) << 8 * i;
        store(to, bytes);
      }
    }
  } else if (storage == Storage::int8) {
    for (long k = 0; k < GROUP; k += 2)
      for (long half = 0; half < 2; half++, to += sizeof(Halves))
        store(to, __builtin_convertvector(((Bits)steps[half][k] & 0xff) | (Bits)steps[half][k + 1] << 8, Halves));
  } else {
    for (long k = 0; k < GROUP; k += 4, to += VECTOR_BYTES) {
      Bits bytes = {};
      for (int i = 0; i < 4; i++) bytes |= ((Bits)(steps[0][k + i] + 8) | (Bits)(steps[1][k + i] + 8) << 4) << 8 * i;
      store(to, bytes);
    }
  }
  return fits;
}

template <Storage S> bool write_floats(Floats (*columns)[GROUP], char* to) {
  Ints overflow = {};
  for (long k = 0; k < GROUP; k++, to += 2 * LANES * ELEMENT_BYTES<S>) {
    Floats first = columns[0][k], second = columns[1][k];
    if constexpr (PAIRED<S>) {
      const Floats* two = columns[k % 2] + k / 2 * 2;
      store(to, to_bfloat16_bits(two[0]) | to_bfloat16_bits(two[1]) << 16);
    } else if constexpr (S == Storage::bfloat16) {
      store(to, to_bfloat16_bits(first) | to_bfloat16_bits(second) << 16);
    } else {
      store_as<S>(to, first);
      store_as<S>(to + LANES * ELEMENT_BYTES<S>, second);
    }
    if constexpr (S == Storage::float16) overflow |= (magnitude(first) >= 65520.f) | (magnitude(second) >= 65520.f);
  }
  return !any(overflow);
}

bool pack(const Matrix& matrix, long panel, const SourceRow* rows) {
  bool fits = true;
  char* to = matrix.data + panel * matrix.panel_bytes;
  for (long group = 0; group < matrix.groups; group++, to += 2 * LANES * WEIGHT_GROUP_BYTES[int(matrix.storage)]) {
    Floats columns[2][GROUP];
    read_group(rows, group * GROUP, matrix.inputs, columns[0]);
    read_group(rows + LANES, group * GROUP, matrix.inputs, columns[1]);
    if (matrix.storage >= Storage::int8) fits &= write_quantized(matrix.storage, columns, to);
    else with_float_storage(matrix.storage, [&](auto s) { fits &= write_floats<decltype(s)::value>(columns, to); });
  }
  return fits;
}

INLINE int stored_step(Storage storage, const uint8_t* bytes, long half, long lane, long k) {
  if (storage == Storage::int4) return (bytes[k / 4 * VECTOR_BYTES + lane * 4 + k % 4] >> 4 * half & 15) - 8;
  if (DOTS_BYTES) return bytes[(k / 4 * 2 + half) * VECTOR_BYTES + lane * 4 + k % 4] - 128;
  return int8_t(bytes[k / 2 * VECTOR_BYTES + (half * LANES + lane) * 2 + k % 2]);
}

void unpack(const Matrix& matrix, long output, float* row) {
  const char* panel = matrix.data + output / (2 * LANES) * matrix.panel_bytes;
  long half = output / LANES % 2, lane = output % LANES;
  if (matrix.storage < Storage::int8) {
    return with_float_storage(matrix.storage, [&](auto storage) {
      constexpr Storage S = decltype(storage)::value;
      for (long k = 0; k < matrix.inputs; k++) {
        if constexpr (PAIRED<S>) {
          uint32_t bits = load<uint16_t>(panel + (k / 2 * 2 + half) * VECTOR_BYTES + lane * 4 + k % 2 * 2);
          bits <<= 16;
          row[k] = load<float>(&bits);
        } else {
          Pair weights = load_weights<S>(panel + k * 2 * LANES * ELEMENT_BYTES<S>);
          row[k] = (half ? weights.second : weights.first)[lane];
        }
      }
    });
  }
  for (long start = 0; start < matrix.inputs; start += GROUP) {
    const char* group = panel + start / GROUP * 2 * LANES * WEIGHT_GROUP_BYTES[int(matrix.storage)];
    float scale = load_as<Storage::float16>(group + half * sizeof(Halves))[lane];
    for (long k = 0; k < min(GROUP, matrix.inputs - start); k++)
      row[start + k] = stored_step(matrix.storage, (const uint8_t*)group + SCALES_BYTES, half, lane, k) * scale;
  }
}

}  // namespace
}  // namespace forerun
