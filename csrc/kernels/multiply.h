// One panel times tiles of rows. Each output sums its inputs in ascending order whatever the tile's height, so a
// token's logits do not depend on its batch.
#pragma once
#include "pack.h"
#include "prepare.h"

namespace forerun {
namespace {

constexpr long PREFETCH_DISTANCE = 3072, FAR_PREFETCH_DISTANCE = 8192;
constexpr long INPUTS_AHEAD = 192;  // floats; a tile's inputs outgrow the first level of cache

// Runs ahead of the weights: it moves `step` bytes for each cache line that a tile reads.
struct Prefetcher {
  const char* next;
  long step;

  INLINE void line() {
    __builtin_prefetch(next);
    // A Xeon core has too few fetches in flight into its first level of cache to keep memory busy.
    if (LANES == 16) __builtin_prefetch(next + FAR_PREFETCH_DISTANCE - PREFETCH_DISTANCE, 0, 2);
    next += step;
  }

  // Call before reading the index-th run of BYTES.
  template <long BYTES> INLINE void before(long index) {
    if constexpr (BYTES >= CACHE_LINE) {
      UNROLLED for (long i = 0; i < BYTES / CACHE_LINE; i++) line();
    } else if (index % (CACHE_LINE / BYTES) == 0) {
      line();
    }
  }
};

template <Storage S> INLINE void add_products(Floats& sum, Floats weights, Floats input) {
#if defined(FORERUN_BF16)
  if constexpr (PAIRED<S>) return accumulate_pairs(sum, weights, input);
#endif
  accumulate(sum, weights, input);
}

template <Storage S, long ROWS> __attribute__((noinline)) void sum_floats(const char* weights, const float* x,
                                                                          long groups, Prefetcher ahead, Pair* out) {
  constexpr long BYTES = 2 * LANES * ELEMENT_BYTES<S> * (PAIRED<S> ? 2 : 1);
  Floats first[ROWS] = {}, second[ROWS] = {};
  const char* end = weights + groups * PANEL_GROUP_BYTES<S>;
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

#if defined(FORERUN_VNNI)

template <Storage S, long ROWS> __attribute__((noinline)) void sum_bytes(const char* weights, const ByteGroup* x,
                                                                         long groups, Prefetcher ahead, Pair* out) {
  constexpr long BYTES = (S == Storage::int8 ? 2 : 1) * VECTOR_BYTES;
  Floats first_total[ROWS] = {}, second_total[ROWS] = {};
  for (long group = 0; group < groups; group++, x += ROWS) {
    const char* scales = weights;
    weights += SCALES_BYTES;
    ahead.line();
    Ints first[ROWS], second[ROWS];
    UNROLLED for (long row = 0; row < ROWS; row++) first[row] = second[row] = broadcast(&x[row].correction);
    UNROLLED for (long k = 0; k < GROUP; k += 4, weights += BYTES) {
      ahead.before<BYTES>(k / 4);
      Bits a = load<Bits>(weights), b;
      if constexpr (S == Storage::int8) b = load<Bits>(weights + VECTOR_BYTES);
      else b = masked<0x0f0f0f0f>(a >> 4), a = masked<0x0f0f0f0f>(a);
      UNROLLED for (long row = 0; row < ROWS; row++) {
        Ints input = broadcast(x[row].steps + k);
        accumulate_bytes(first[row], a, input);
        accumulate_bytes(second[row], b, input);
      }
    }
    Pair scale = load_weights<Storage::float16>(scales);
    UNROLLED for (long row = 0; row < ROWS; row++) {
      Floats input_scale = (Floats)broadcast(&x[row].scale);
      accumulate(first_total[row], to_floats(first[row]), scale.first * input_scale);
      accumulate(second_total[row], to_floats(second[row]), scale.second * input_scale);
    }
  }
  UNROLLED for (long row = 0; row < ROWS; row++) out[row] = {first_total[row], second_total[row]};
}

template <long ROWS>
INLINE void sum_int8(const char* weights, const char* x, long groups, Prefetcher ahead, Pair* out) {
  sum_bytes<Storage::int8, ROWS>(weights, (const ByteGroup*)x, groups, ahead, out);
}

template <long ROWS>
INLINE void sum_int4(const char* weights, const ByteGroup* x, long groups, Prefetcher ahead, Pair* out) {
  sum_bytes<Storage::int4, ROWS>(weights, x, groups, ahead, out);
}

#else

template <long ROWS>
__attribute__((noinline)) void sum_int8(const char* weights, const char* x, long groups, Prefetcher ahead, Pair* out) {
  constexpr long STEPS = 4;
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

// A 16-bit lane sums half a group: at most 16 * 15 * 127 on the way, so it cannot overflow.
template <long ROWS> __attribute__((noinline)) void sum_int4(const char* weights, const ByteGroup* x, long groups,
                                                             Prefetcher ahead, Pair* out) {
  UNROLLED for (long row = 0; row < ROWS; row++) out[row] = Pair{};
  for (long group = 0; group < groups; group++, x += ROWS) {
    const char* scales = weights;
    weights += SCALES_BYTES;
    __builtin_prefetch(ahead.next);
    ahead.next += ahead.step * SCALES_BYTES / CACHE_LINE;
    Shorts first[ROWS], second[ROWS];
    UNROLLED for (long row = 0; row < ROWS; row++) first[row] = second[row] = (Shorts)broadcast(&x[row].correction);
    UNROLLED for (long k = 0; k < GROUP; k += 4, weights += VECTOR_BYTES) {
      ahead.before<VECTOR_BYTES>(k / 4);
      Bits both = load<Bits>(weights), a = masked<0x0f0f0f0f>(both), b = masked<0x0f0f0f0f>(both >> 4);
      UNROLLED for (long row = 0; row < ROWS; row++) {
        Ints input = broadcast(x[row].steps + k);
        accumulate(first[row], dot_bytes(a, input));
        accumulate(second[row], dot_bytes(b, input));
      }
    }
    Pair scale = load_weights<Storage::float16>(scales);
    Shorts ones = Shorts{} + 1;
    UNROLLED for (long row = 0; row < ROWS; row++) {
      out[row].first = mul_add(to_floats(dot_shorts(first[row], ones)), scale.first * x[row].scale, out[row].first);
      out[row].second = mul_add(to_floats(dot_shorts(second[row], ones)), scale.second * x[row].scale, out[row].second);
    }
  }
}

#endif

// Applies the scale, the bias and the activation to a tile's sums, and writes them out.
void finish(const Product& product, long panel, long first_row, long rows, Pair* sums) {
  const Matrix& matrix = *product.matrix;
  if (matrix.storage == Storage::int8 && !takes_bytes(matrix.storage)) {
    for (long row = 0; row < rows; row++) {
      float scale = product.row_scales[first_row + row];
      sums[row] = {sums[row].first * scale, sums[row].second * scale};
    }
  }
  if (matrix.bias) {
    Pair bias = load<Pair>(matrix.bias + 2 * panel * LANES);
    for (long row = 0; row < rows; row++) sums[row] = {sums[row].first + bias.first, sums[row].second + bias.second};
  }
  switch (matrix.activation) {
    case Activation::none:
      break;
    case Activation::gelu_tanh:
      for (long row = 0; row < rows; row++) sums[row] = {gelu_tanh(sums[row].first), gelu_tanh(sums[row].second)};
      break;
    case Activation::swiglu:
      for (long row = 0; row < rows; row++) sums[row].first = silu(sums[row].first) * sums[row].second;
      break;
    case Activation::geglu:
      for (long row = 0; row < rows; row++) sums[row].first = gelu_tanh(sums[row].first) * sums[row].second;
      break;
    case Activation::clamped_swiglu:
      for (long row = 0; row < rows; row++) {
        Floats gate = min(sums[row].first, splat(7));
        sums[row].first = gate * sigmoid(1.702f * gate) * (clamp(sums[row].second, -7, 7) + 1);
      }
  }
  const bool gated = matrix.activation >= Activation::swiglu;
  const long outputs = matrix.outputs, output = panel * (gated ? LANES : 2 * LANES);
  const Rows residual = product.residual;
  float* const y = product.y;
  auto write = [&](long row, long column, Floats sum) __attribute__((always_inline)) {
    if (residual.data) sum = load_some(residual.data + row * residual.stride + column, outputs - column) + sum;
    store_some(y + row * outputs + column, sum, outputs - column);
  };
  for (long row = 0; row < rows; row++) {
    write(first_row + row, output, sums[row].first);
    if (!gated) write(first_row + row, output + LANES, sums[row].second);
  }
}

template <long ROWS>
INLINE void sum_tile(const Matrix& matrix, const char* weights, const char* x, Prefetcher ahead, Pair* out) {
  if constexpr (ROWS <= INTEGER_TILE) {
    if (matrix.storage == Storage::int4) return sum_int4<ROWS>(weights, (const ByteGroup*)x, matrix.groups, ahead, out);
    if (matrix.storage == Storage::int8) return sum_int8<ROWS>(weights, x, matrix.groups, ahead, out);
  }
  with_float_storage(matrix.storage, [&](auto storage) {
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
