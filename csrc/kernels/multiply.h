// One panel times tiles of rows. Each output sums its inputs in ascending order whatever the tile's height, so a
// token's logits do not depend on its batch.
#pragma once
#include "pack_blocks.h"
#include "prepare.h"
#include "sum_bytes.h"

namespace forerun {
namespace {

constexpr long INPUTS_AHEAD = 192;  // floats; a tile's inputs outgrow the first level of cache

template <Storage S> INLINE void add_products(Floats& sum, Floats weights, Floats input) {
#if defined(FORERUN_BF16)
  if constexpr (PAIRED<S>) return accumulate_pairs(sum, weights, input);
#endif
  accumulate(sum, weights, input);
}

template <Storage S, long ROWS> NOINLINE void sum_floats(const char* weights, const float* x,
                                                                          long groups, Prefetcher ahead, Pair* out) {
  constexpr long BYTES = 2 * LANES * ELEMENT_BYTES<S> * (PAIRED<S> ? 2 : 1);
  Floats first[ROWS] = {}, second[ROWS] = {};
  const char* end = weights + groups * GROUP * 2 * LANES * ELEMENT_BYTES<S>;
  do {
    UNROLLED for (long k = 0; k < RUN_FLOATS; k++, weights += BYTES) {
      ahead.before<BYTES>(k);
      if (k * CACHE_LINE < ROWS * RUN_FLOATS * 4) __builtin_prefetch(x + INPUTS_AHEAD + k * CACHE_LINE / 4);
      Pair w = load_weights<S>(weights);
      UNROLLED for (long row = 0; row < ROWS; row++) {
        Floats input = (Floats)broadcast(x + row * RUN_FLOATS + k);
        add_products<S>(first[row], w.first, input);
        add_products<S>(second[row], w.second, input);
      }
    }
    x += ROWS * RUN_FLOATS;
  } while (weights != end);
  UNROLLED for (long row = 0; row < ROWS; row++) out[row] = {first[row], second[row]};
}

template <long ROWS> NOINLINE void sum_fp8(const Matrix& matrix, const char* weights, const float* x,
                                                            Prefetcher ahead, Pair* out) {
  const long header = header_bytes(matrix.format), block = matrix.format.block;
  UNROLLED for (long row = 0; row < ROWS; row++) out[row] = Pair{};
  for (long left = matrix.groups * GROUP; left > 0; left -= block) {
    const char *scales = weights, *end = weights + header + min(left, block) * 2 * LANES;
    weights += header;
    ahead.part(header);
    Floats first[ROWS] = {}, second[ROWS] = {};
    do {
      UNROLLED for (long k = 0; k < RUN_FLOATS; k++, weights += 2 * LANES) {
        ahead.before<2 * LANES>(k);
        Pair w = load_fp8(weights);
        UNROLLED for (long row = 0; row < ROWS; row++) {
          Floats input = (Floats)broadcast(x + row * RUN_FLOATS + k);
          accumulate(first[row], w.first, input);
          accumulate(second[row], w.second, input);
        }
      }
      x += ROWS * RUN_FLOATS;
    } while (weights != end);
    Pair scale = load_scales(matrix.format.scale_type, scales);
    UNROLLED for (long row = 0; row < ROWS; row++) {
      out[row].first = mul_add(first[row], scale.first * FP8_SCALE, out[row].first);
      out[row].second = mul_add(second[row], scale.second * FP8_SCALE, out[row].second);
    }
  }
}

template <long ROWS>
NOINLINE void sum_shorts(const char* weights, const char* x, long groups, Prefetcher ahead, Pair* out) {
  constexpr long STEPS = 4, SCALES_BYTES = 2 * sizeof(Halves);
  UNROLLED for (long row = 0; row < ROWS; row++) out[row] = Pair{};
  for (long group = 0; group < groups; group++, x += (ROWS - 1) * 2 * GROUP) {
    const char* scales = weights;
    weights += SCALES_BYTES;
    __builtin_prefetch(ahead.next);
    ahead.next += ahead.step * SCALES_BYTES / CACHE_LINE;
    Ints first[ROWS] = {}, second[ROWS] = {};
#pragma GCC unroll 1
    for (long k = 0; k < GROUP; k += 2 * STEPS) {
      UNROLLED for (long step = 0; step < STEPS; step++, weights += VECTOR_BYTES, x += 4) {
        ahead.before<VECTOR_BYTES>(step);
        Shorts a = widen(load<BytePairs>(weights)), b = widen(load<BytePairs>(weights + sizeof(BytePairs)));
        UNROLLED for (long row = 0; row < ROWS; row++) {
          Shorts input = (Shorts)broadcast(x + row * 2 * GROUP);
          accumulate(first[row], dot_shorts(a, input));
          accumulate(second[row], dot_shorts(b, input));
        }
      }
    }
    Pair scale = load_weights<Storage::float16>(scales);
    UNROLLED for (long row = 0; row < ROWS; row++) {
      out[row].first = mul_add(to_floats(first[row]), scale.first, out[row].first);
      out[row].second = mul_add(to_floats(second[row]), scale.second, out[row].second);
    }
  }
}

// Leaves each result in `first`.
void apply_gates(Activation activation, Pair* sums, long count) {
  if (activation == Activation::swiglu) {
    for (long i = 0; i < count; i++) sums[i].first = silu(sums[i].first) * sums[i].second;
  } else if (activation == Activation::geglu) {
    for (long i = 0; i < count; i++) sums[i].first = gelu_tanh(sums[i].first) * sums[i].second;
  } else {
    for (long i = 0; i < count; i++) {
      Floats gate = min(sums[i].first, splat(7));
      sums[i].first = gate * sigmoid(1.702f * gate) * (clamp(sums[i].second, -7, 7) + 1);
    }
  }
}

// Applies the scale, the bias and the activation to a tile's sums, and writes them out.
void finish(const Product& product, long panel, long first_row, long rows, Pair* sums) {
  const Matrix& matrix = *product.matrix;
  if (matrix.layout == Layout::shorts || matrix.layout == Layout::groups) {
    for (long row = 0; row < rows; row++) {
      float scale = product.row_scales[first_row + row];
      sums[row] = {sums[row].first * scale, sums[row].second * scale};
    }
  }
  if (matrix.bias) {
    Pair bias = load<Pair>(matrix.bias + 2 * panel * LANES);
    for (long row = 0; row < rows; row++) sums[row] = {sums[row].first + bias.first, sums[row].second + bias.second};
  }
  const bool gated = matrix.activation >= Activation::swiglu && !matrix.gate_only;
  const long outputs = matrix.outputs, output = panel * (gated ? LANES : 2 * LANES);
  const Rows residual = product.residual, y = product.y;
  if (gated) {
    apply_gates(matrix.activation, sums, rows);
  } else if (matrix.gate_only) {
    for (long row = 0; row < rows; row++) {
      const float* up = y.data + (first_row + row) * y.stride + output;
      Pair halves[] = {{sums[row].first, load_some(up, outputs - output)},
                       {sums[row].second, load_some(up + LANES, outputs - output - LANES)}};
      apply_gates(matrix.activation, halves, 2);
      sums[row] = {halves[0].first, halves[1].first};
    }
  } else if (matrix.activation == Activation::gelu_tanh) {
    for (long row = 0; row < rows; row++) sums[row] = {gelu_tanh(sums[row].first), gelu_tanh(sums[row].second)};
  }
  auto write = [&](long row, long column, Floats sum) __attribute__((always_inline)) {
    if (residual.data) sum = load_some(residual.data + row * residual.stride + column, outputs - column) + sum;
    store_some(y.data + row * y.stride + column, sum, outputs - column);
  };
  for (long row = 0; row < rows; row++) {
    write(first_row + row, output, sums[row].first);
    if (!gated) write(first_row + row, output + LANES, sums[row].second);
  }
}

template <long ROWS>
INLINE void sum_tile(const Matrix& matrix, const char* weights, const char* x, Prefetcher ahead, Pair* out) {
  if constexpr (ROWS <= BYTE_TILE) {
    if (matrix.layout >= Layout::groups) return sum_bytes<ROWS>(matrix, weights, (const ByteGroup*)x, ahead, out);
    if (matrix.layout == Layout::fp8) return sum_fp8<ROWS>(matrix, weights, (const float*)x, ahead, out);
  }
  if constexpr (!DOTS_BYTES)
    if (matrix.layout == Layout::shorts) return sum_shorts<ROWS>(weights, x, matrix.groups, ahead, out);
  with_float_storage(matrix.format.scale_type, [&](auto storage) {
    sum_floats<decltype(storage)::value, ROWS>(weights, (const float*)x, matrix.groups, ahead, out);
  });
}

void multiply(const Product& product, long panel, long first_tile, long end_tile) {
  const Matrix& matrix = *product.matrix;
  const char* weights = matrix.data + panel * matrix.panel_bytes;
  Prefetcher ahead{weights + PREFETCH_DISTANCE, CACHE_LINE};
  long share = 0;
  if (long tiles = end_tile - first_tile; tiles > 1) {
    // Several tiles find this panel in the cache and share the fetching of the next, so that memory is never idle.
    ahead = {weights + matrix.panel_bytes, (CACHE_LINE + tiles - 1) / tiles};
    share = matrix.panel_bytes / tiles;
  }
  for (long tile = first_tile; tile < end_tile; tile++, ahead.next += share) {
    long first = product.starts[tile], rows = product.starts[tile + 1] - first;
    Pair sums[TILE];
    with_count(rows, [&](auto count) {
      sum_tile<decltype(count)::value>(matrix, weights, tile_input(product, first), ahead, sums);
    });
    finish(product, panel, first, rows, sums);
  }
}

}  // namespace
}  // namespace forerun
