// Writes float weights into their panels, and reads any panel back. layout.h has the bytes.
#pragma once
#include "quantize.h"

namespace forerun {
namespace {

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

template <Storage S> bool write_floats(const GroupColumns& columns, char*& to) {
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
  const Format& format = matrix.format;
  bool fits = true;
  char* to = matrix.data + panel * matrix.panel_bytes;
  for (long group = 0; group < matrix.groups; group++) {
    GroupColumns columns;
    for (long half = 0; half < 2; half++) read_group(rows + half * LANES, group * GROUP, matrix.inputs, columns[half]);
    if (format.bits <= 8) fits &= write_rounded(matrix, columns, to);
    else with_float_storage(format.scale_type, [&](auto type) { fits &= write_floats<type.value>(columns, to); });
  }
  return fits;
}

void unpack(const Matrix& matrix, long output, float* row) {
  const char* panel = matrix.data + output / (2 * LANES) * matrix.panel_bytes;
  long half = output / LANES % 2, lane = output % LANES;
  if (matrix.layout != Layout::floats) return unpack_quantized(matrix, panel, half, lane, row);
  with_float_storage(matrix.format.scale_type, [&](auto storage) {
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

}  // namespace
}  // namespace forerun
