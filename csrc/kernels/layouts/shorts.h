// The layout of int8 and Q8_0 where no instruction takes a dot product of bytes. A group has its scales and then, for
// each pair of inputs, both strips with two signed bytes to a lane, which are widened to 16 bits as they are read.
//
// The activations are rounded to 16 bits, with one scale for a row. A prepared tile has a group of each row in turn.
#pragma once
#include "layout.h"

namespace forerun {
namespace {
namespace shorts {

constexpr long SCALES_BYTES = 2 * sizeof(Halves), GROUP_BYTES = SCALES_BYTES + 2 * LANES * GROUP;

bool holds(const Format& format) {
  return !DOTS_BYTES && format.bits == 8 && format.block == GROUP && format.zero == 128 && !format.group &&
         !format.has_table && !format.fp8 && format.offset == Offset::none && format.scale_type == Storage::float16;
}

void lay_out(Matrix& matrix) {
  matrix.panel_bytes = matrix.groups * GROUP_BYTES;
  matrix.tile_rows = TILE, matrix.row_bytes = matrix.groups * GROUP * sizeof(int16_t);
}

void pack(const Matrix& matrix, PanelSource& source, char* to) {
  for (long group = 0; group < matrix.groups; group++) {
    to = source.write_header(group, to);
    const GroupCodes& codes = source.codes(group);
    for (long k = 0; k < GROUP; k += 2)
      for (long strip = 0; strip < 2; strip++, to += sizeof(Halves))
        store(to, __builtin_convertvector((codes.steps[strip][k / 4] ^ 128 * EACH_BYTE) >> k % 4 * 8, Halves));
  }
}

void unpack(const Matrix& matrix, const char* from, long strip, long lane, float* weights) {
  for (long start = 0; start < matrix.inputs; start += GROUP, from += GROUP_BYTES) {
    const float scale = load_scales(Storage::float16, from, strip)[lane];
    const char* own = from + SCALES_BYTES + (strip * LANES + lane) * 2;
    for (long k = 0; k < min(GROUP, matrix.inputs - start); k++)
      weights[start + k] = scale * int8_t(own[k / 2 * VECTOR_BYTES + k % 2]);
  }
}

float prepare(const Matrix& matrix, const float* x, char* tile, long row, long rows) {
  const float largest = largest_magnitude(x, matrix.groups * GROUP);
  const float factor = largest > 1e-30f ? LARGEST_SHORT / largest : 0;
  char* to = tile + row * 2 * GROUP;
  for (long group = 0; group < matrix.groups; group++, x += GROUP, to += rows * 2 * GROUP) {
    UNROLLED for (long k = 0; k < GROUP; k += LANES)
        store(to + 2 * k, __builtin_convertvector(nearest_ints(load<Floats>(x + k) * factor), Halves));
  }
  return largest / LARGEST_SHORT;
}

template <long ROWS>
NOINLINE void multiply_tile(const char* weights, const char* x, long groups, Prefetcher ahead, RowSums* out) {
  constexpr long PAIRS = 4;  // of inputs, in one turn of the loop
  UNROLLED for (long row = 0; row < ROWS; row++) out[row][0] = out[row][1] = Floats{};
  for (long group = 0; group < groups; group++, x += (ROWS - 1) * 2 * GROUP) {
    const char* scales = weights;
    weights += SCALES_BYTES;
    ahead.fetch_within(0, SCALES_BYTES), ahead.next += ahead.stride(SCALES_BYTES);
    Ints sums[ROWS][2] = {};
    ROLLED for (long k = 0; k < GROUP; k += 2 * PAIRS, ahead.next += ahead.stride(PAIRS * VECTOR_BYTES)) {
      UNROLLED for (long pair = 0; pair < PAIRS; pair++, weights += VECTOR_BYTES, x += 4) {
        ahead.fetch_within(pair * VECTOR_BYTES, (pair + 1) * VECTOR_BYTES);
        Shorts a = widen(load<BytePairs>(weights)), b = widen(load<BytePairs>(weights + sizeof(BytePairs)));
        UNROLLED for (long row = 0; row < ROWS; row++) {
          Shorts input = (Shorts)broadcast(x + row * 2 * GROUP);
          accumulate(sums[row][0], dot_shorts(a, input));
          accumulate(sums[row][1], dot_shorts(b, input));
        }
      }
    }
    UNROLLED for (long strip = 0; strip < 2; strip++) {
      const Floats scale = load_scales(Storage::float16, scales, strip);
      UNROLLED for (long row = 0; row < ROWS; row++)
          out[row][strip] = mul_add(to_floats(sums[row][strip]), scale, out[row][strip]);
    }
  }
}

void multiply(const Matrix& matrix, const Panel& panel, const char* tile, long rows, Prefetcher ahead, RowSums* out) {
  if constexpr (!DOTS_BYTES)
    with_count(rows, [&](auto count) { multiply_tile<count.value>(panel.packed, tile, matrix.groups, ahead, out); });
}

constexpr Layout LAYOUT{holds, lay_out, pack, unpack, prepare, multiply};

}  // namespace shorts
}  // namespace
}  // namespace forerun
