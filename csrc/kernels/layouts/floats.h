// The layout of float32, float16 and bfloat16. For each input, a panel has:
//   float32, float16   the first strip's vector and then the second's
//   bfloat16           one vector: the first strip in the low half of each lane, and the second in the high half
// Where one instruction takes a dot product of bfloat16, it has both strips for each pair of inputs, two to a lane.
//
// A prepared tile has RUN floats of each row in turn, or as many pairs of bfloat16.
#pragma once
#include "layout.h"

namespace forerun {
namespace {
namespace floats {

constexpr long RUN = 8;
constexpr long INPUTS_AHEAD = 192;  // floats; a tile's inputs outgrow the first level of cache

template <Storage S> constexpr bool PAIRED = DOTS_BFLOAT16 && S == Storage::bfloat16;

// Both strips for one input, or for two if they are paired.
template <Storage S> INLINE Pair load_weights(const char* from) {
  if constexpr (PAIRED<S>) return {load<Floats>(from), load<Floats>(from + VECTOR_BYTES)};
  else if constexpr (S == Storage::bfloat16) return split_bfloat16(from);
  else return {load_as<S>(from), load_as<S>(from + LANES * ELEMENT_BYTES<S>)};
}

bool holds(const Format& format) { return format.bits > 8; }

void lay_out(Matrix& matrix) {
  matrix.panel_bytes = matrix.groups * 2 * LANES * GROUP * matrix.format.bits / 8;
  matrix.tile_rows = TILE, matrix.row_bytes = matrix.groups * GROUP * sizeof(float);
}

// False if float16 cannot hold a weight.
template <Storage S> bool write_group(const GroupColumns& group, char* to) {
  Ints overflow = {};
  for (long k = 0; k < GROUP; k++, to += 2 * LANES * ELEMENT_BYTES<S>) {
    Floats first = group.columns[0][k], second = group.columns[1][k];
    if constexpr (PAIRED<S>) {
      const Floats* two = group.columns[k % 2] + k / 2 * 2;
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

void pack(const Matrix& matrix, PanelSource& source, char* to) {
  for (long group = 0; group < matrix.groups; group++, to += matrix.group_bytes) {
    GroupColumns columns;
    source.read_columns(group, columns);
    with_float_storage(matrix.format.scale_type,
                       [&](auto type) { source.fits &= write_group<type.value>(columns, to); });
  }
}

void unpack(const Matrix& matrix, const char* panel, long strip, long lane, float* weights) {
  with_float_storage(matrix.format.scale_type, [&](auto storage) {
    constexpr Storage S = decltype(storage)::value;
    for (long k = 0; k < matrix.inputs; k++) {
      if constexpr (PAIRED<S>) {
        uint32_t bits = load<uint16_t>(panel + (k / 2 * 2 + strip) * VECTOR_BYTES + lane * 4 + k % 2 * 2);
        bits <<= 16;
        weights[k] = load<float>(&bits);
      } else {
        Pair both = load_weights<S>(panel + k * 2 * LANES * ELEMENT_BYTES<S>);
        weights[k] = (strip ? both.second : both.first)[lane];
      }
    }
  });
}

float prepare_float32(const Matrix& matrix, const float* x, char* tile, long row, long rows) {
  for (long k = 0; k < matrix.groups * GROUP; k += RUN)
    memcpy((float*)tile + k * rows + row * RUN, x + k, RUN * sizeof(float));
  return 1;
}

float prepare(const Matrix& matrix, const float* x, char* tile, long row, long rows) {
  if (!DOTS_BFLOAT16 || matrix.format.scale_type != Storage::bfloat16)
    return prepare_float32(matrix, x, tile, row, rows);
  static_assert(!DOTS_BFLOAT16 || LANES == 2 * RUN);
  for (long k = 0; k < matrix.groups * GROUP; k += LANES)
    store_as<Storage::bfloat16>(tile + 2 * (k * rows + row * LANES), load<Floats>(x + k));
  return 1;
}

template <Storage S> INLINE void add_products(Floats& sum, Floats weights, Floats input) {
#if defined(FORERUN_BF16)
  if constexpr (PAIRED<S>) return accumulate_pairs(sum, weights, input);
#endif
  accumulate(sum, weights, input);
}

template <Storage S, long ROWS>
NOINLINE void multiply_tile(const char* weights, const float* x, long groups, Prefetcher ahead, RowSums* out) {
  constexpr long BYTES = 2 * LANES * ELEMENT_BYTES<S> * (PAIRED<S> ? 2 : 1);
  Floats first[ROWS] = {}, second[ROWS] = {};
  const char* end = weights + groups * GROUP * 2 * LANES * ELEMENT_BYTES<S>;
  do {
    UNROLLED for (long k = 0; k < RUN; k++, weights += BYTES) {
      ahead.fetch_within(k * BYTES, (k + 1) * BYTES);
      if (k * CACHE_LINE < ROWS * RUN * 4) __builtin_prefetch(x + INPUTS_AHEAD + k * CACHE_LINE / 4);
      Pair w = load_weights<S>(weights);
      UNROLLED for (long row = 0; row < ROWS; row++) {
        Floats input = (Floats)broadcast(x + row * RUN + k);
        add_products<S>(first[row], w.first, input);
        add_products<S>(second[row], w.second, input);
      }
    }
    x += ROWS * RUN, ahead.next += ahead.stride(RUN * BYTES);
  } while (weights != end);
  UNROLLED for (long row = 0; row < ROWS; row++) out[row][0] = first[row], out[row][1] = second[row];
}

void multiply(const Matrix& matrix, const Panel& panel, const char* tile, long rows, Prefetcher ahead, RowSums* out) {
  with_float_storage(matrix.format.scale_type, [&](auto storage) {
    with_count(rows, [&](auto count) {
      multiply_tile<decltype(storage)::value, count.value>(panel.packed, (const float*)tile, matrix.groups, ahead, out);
    });
  });
}

constexpr Layout LAYOUT{holds, lay_out, pack, unpack, prepare, multiply};

}  // namespace floats
}  // namespace
}  // namespace forerun
