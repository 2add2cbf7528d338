// The layout of E4M3 floats. A block has its header and then, for each input, a byte for each output. The activations
// stay in float32, prepared as for the layout of floats.
#pragma once
#include "floats.h"

namespace forerun {
namespace {
namespace fp8 {

using floats::RUN;
constexpr long TILE_ROWS = TILE < 6 ? TILE : 6;
constexpr float BIAS_FACTOR = 256;  // read as float16, an exponent of E4M3 is 8 too low

// Both strips for one input, over BIAS_FACTOR.
INLINE Pair load_weights(const char* from) {
  Bits bits = masked<0xbf80bf80>((Bits)((UnsignedShorts)widen(load<BytePairs>(from)) << 7));
  return {from_half(half_of<0>(bits)), from_half(half_of<1>(bits))};
}

bool holds(const Format& format) {
  return format.fp8 && format.bits == 8 && has_whole_groups(format) && !format.group && !format.has_table &&
         !format.zero && format.offset == Offset::none;
}

void lay_out(Matrix& matrix) {
  matrix.panel_bytes = panel_bytes(matrix, header_bytes(matrix.format), 2 * LANES * GROUP);
  matrix.tile_rows = TILE_ROWS, matrix.row_bytes = matrix.groups * GROUP * sizeof(float);
}

// E4M3 has one pattern that is not a number, with either sign.
INLINE bool holds_nan(const GroupCodes& codes) {
  Bits found = {};
  for (const auto& strip : codes.steps)
    for (Bits word : strip) found |= (word & 127 * EACH_BYTE) + EACH_BYTE;
  return any((found & 128 * EACH_BYTE) != 0);
}

void pack(const Matrix& matrix, PanelSource& source, char* to) {
  for (long group = 0; group < matrix.groups; group++) {
    to = source.write_header(group, to);
    const GroupCodes& codes = source.codes(group);
    source.fits &= !holds_nan(codes);
    for (long k = 0; k < GROUP; k++)
      for (long strip = 0; strip < 2; strip++, to += LANES)
        store(to, __builtin_convertvector(codes.steps[strip][k / 4] >> k % 4 * 8, LaneBytes));
  }
}

void unpack(const Matrix& matrix, const char* from, long strip, long lane, float* weights) {
  float scale = 0;
  for (long k = 0; k < matrix.inputs; k++, from += 2 * LANES) {
    if (k % matrix.format.block == 0)
      scale = load_scales(matrix.format.scale_type, from, strip)[lane], from += header_bytes(matrix.format);
    const Pair both = load_weights(from);
    weights[k] = scale * ((strip ? both.second : both.first)[lane] * BIAS_FACTOR);
  }
}

template <long ROWS>
NOINLINE void multiply_tile(const Matrix& matrix, const char* weights, const float* x, Prefetcher ahead, RowSums* out) {
  constexpr long BYTES = 2 * LANES;
  const long header = header_bytes(matrix.format), block = matrix.format.block;
  UNROLLED for (long row = 0; row < ROWS; row++) out[row][0] = out[row][1] = Floats{};
  for (long left = matrix.groups * GROUP; left > 0; left -= block) {
    const char *scales = weights, *end = weights + header + min(left, block) * BYTES;
    weights += header;
    ahead.fetch_within(0, VECTOR_BYTES * 2), ahead.next += ahead.stride(header);
    Floats sums[ROWS][2] = {};
    do {
      UNROLLED for (long k = 0; k < RUN; k++, weights += BYTES) {
        ahead.fetch_within(k * BYTES, (k + 1) * BYTES);
        Pair w = load_weights(weights);
        UNROLLED for (long row = 0; row < ROWS; row++) {
          Floats input = (Floats)broadcast(x + row * RUN + k);
          accumulate(sums[row][0], w.first, input);
          accumulate(sums[row][1], w.second, input);
        }
      }
      x += ROWS * RUN, ahead.next += ahead.stride(RUN * BYTES);
    } while (weights != end);
    UNROLLED for (long strip = 0; strip < 2; strip++) {
      const Floats scale = load_scales(matrix.format.scale_type, scales, strip) * BIAS_FACTOR;
      UNROLLED for (long row = 0; row < ROWS; row++)
          out[row][strip] = mul_add(sums[row][strip], scale, out[row][strip]);
    }
  }
}

void multiply(const Matrix& matrix, const Panel& panel, const char* tile, long rows, Prefetcher ahead, RowSums* out) {
  with_count<TILE_ROWS>(
      rows, [&](auto count) { multiply_tile<count.value>(matrix, panel.packed, (const float*)tile, ahead, out); });
}

constexpr Layout LAYOUT{holds, lay_out, pack, unpack, floats::prepare_float32, multiply};

}  // namespace fp8
}  // namespace
}  // namespace forerun
