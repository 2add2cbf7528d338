// The layout of integers whose blocks have only a float scale: int4, Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL, MXFP4, AWQ and
// GPTQ, and int8 and Q8_0 where one instruction takes a dot product of bytes. A block has its header and then the
// codes of its groups.
//
// The activations are rounded to bytes with a scale for each group, which is a whole multiple of the row's.
#pragma once
#include "byte_tile.h"

namespace forerun {
namespace {
namespace groups {

constexpr long SWEEP_GROUPS = 8;  // a tall tile changes strips this often, while its inputs are in the first cache

// One row's group. A prepared tile has one of each row in turn.
struct Input {
  int8_t bytes[GROUP];
  decltype(as_multiple(0)) multiple;
  uint32_t correction;
  float block_sum;  // in a block's first group: the sum over the block of the bytes times their multiples
};

// The code whose centred level is 0.
INLINE int middle_code(const Format& format) {
  return format.has_table ? 0 : format.bits < 8 ? centre_of(format) : DOTS_BYTES ? 128 : 8 * PLANE + 8;
}

INLINE bool has_offsets(const Format& format) {
  return format.offset != Offset::none || format.zero != middle_code(format);
}

bool holds(const Format& format) {
  return (format.bits == 4 || format.bits == 5 || format.bits == 8) && has_whole_groups(format) && !format.group &&
         !format.fp8 && has_plain_table(format);
}

void lay_out(Matrix& matrix) {
  matrix.panel_bytes = panel_bytes(matrix, header_bytes(matrix.format), codes_bytes(matrix.format));
  matrix.tile_rows = TILE, matrix.row_bytes = matrix.groups * sizeof(Input);
  choose_planes(matrix);
}

void pack(const Matrix& matrix, PanelSource& source, char* to) {
  for (long group = 0; group < matrix.groups; group++) {
    to = source.write_header(group, to);
    to = write_codes(matrix.format, source.codes(group), to);
  }
}

void expand(const Matrix& matrix, const char* panel, char* to) {
  expand_codes(matrix, panel, header_bytes(matrix.format), 0, to);
}

// In the order of operations of ops.blocks, so that the values are the same.
void unpack(const Matrix& matrix, const char* from, long strip, long lane, float* weights) {
  const Format& format = matrix.format;
  float scale = 0, minimum = 0, zero_point = 0, levels[GROUP];
  for (long start = 0; start < matrix.inputs; start += GROUP, from += codes_bytes(format)) {
    if (start % format.block == 0) {
      scale = load_scales(format.scale_type, from, strip)[lane], minimum = load_minimums(format, from, strip)[lane];
      zero_point = load_zero_points(format, from, strip)[lane];
      from += header_bytes(format);
    }
    read_levels(format, from, strip, lane, levels);
    for (long k = 0; k < min(GROUP, matrix.inputs - start); k++)
      weights[start + k] = scale * (levels[k] - zero_point) - minimum;
  }
}

float prepare(const Matrix& matrix, const float* x, char* tile, long row, long rows) {
  const float largest = largest_magnitude(x, matrix.groups * GROUP);
  const float per_multiple = largest > 1e-28f ? LARGEST_SHORT / largest : 0;
  const long block = matrix.format.block / GROUP;
  const int centre = centre_of(matrix.format);
  Input* to = (Input*)tile + row;
  for (long left = matrix.groups; left > 0; left -= block) {
    Input* first = to;
    float block_sum = 0;
    for (long group = 0; group < min(left, block); group++, x += GROUP, to += rows) {
      const int32_t multiple = int32_t(min(LARGEST_SHORT - 1, largest_magnitude(x, GROUP) * per_multiple)) + 1;
      const RoundedGroup rounded(x, 127 * per_multiple / float(multiple));
      const InputSums sums = rounded.sums();
      store_bytes(to->bytes, rounded.values);
      to->multiple = as_multiple(multiple), to->correction = sums.correction(centre);
      block_sum += float(multiple) * float(sums.all());
    }
    first->block_sum = block_sum;
  }
  return largest / LARGEST_SHORT / 127;
}

// Adds `count` groups, which begin a block, to WIDTH strips from `first_strip`. Returns where their weights end.
template <class C, long ROWS, long WIDTH>
INLINE const char* sweep(const Matrix& matrix, const char* weights, long first_strip, const Input* x, long count,
                         Prefetcher& ahead, RowSums* out) {
  const Format& format = matrix.format;
  const Storage scale_type = format.scale_type;
  const long block = format.block / GROUP, header_size = header_bytes(format), planes = C::PLANES ? matrix.planes : 1;
  const long stride = ahead.stride(matrix.group_bytes * WIDTH / 2);
  const bool offsets = has_offsets(format);
  Floats totals[ROWS][WIDTH];
  each_sum<ROWS, WIDTH>([&](long row, long strip) INLINED { totals[row][strip] = out[row][first_strip + strip]; });
  const char* header = nullptr;
  long left = 0;
  for (const Input* end = x + count * ROWS; x != end; left--, x += ROWS, weights += 2 * C::UNIT_BYTES) {
    if (left == 0) {
      header = weights, weights += header_size, left = block;
      // What a block's weights exceed the scale times their centred levels by multiplies the sum of its activations.
      if (__builtin_expect(offsets, 0)) {
        UNROLLED for (long strip = 0; strip < WIDTH; strip++) {
          const long own = first_strip + strip;
          const Floats level = float(middle_code(format) - format.zero) - load_zero_points(format, header, own);
          const Floats excess = load_scales(scale_type, header, own) * level - load_minimums(format, header, own);
          UNROLLED for (long row = 0; row < ROWS; row++)
              totals[row][strip] = mul_add(excess, (Floats)broadcast(&x[row].block_sum), totals[row][strip]);
        }
      }
    }
    long plane = 0;
    do {
      ByteSums sums[ROWS][WIDTH];
      spill_if_crowded(totals);
      sum_bytes<C, 0, GROUP>(matrix, weights + first_strip * C::UNIT_BYTES, plane, x, ahead, sums,
                             [](const Input& own) INLINED { return &own.correction; });
      Floats scales[WIDTH];
      UNROLLED for (long strip = 0; strip < WIDTH; strip++) {
        scales[strip] = load_scales(scale_type, header, first_strip + strip);
        if (C::PLANES && plane) scales[strip] *= float(PLANE);
      }
      spill_if_crowded(totals);
      const Input* inputs = opaque(x);
      UNROLLED for (long row = 0; row < ROWS; row++) {
        const Ints multiple = broadcast(&inputs[row].multiple);
        UNROLLED for (long strip = 0; strip < WIDTH; strip++)
            totals[row][strip] = mul_add(times_multiple(sums[row][strip], multiple), scales[strip], totals[row][strip]);
      }
      spill_if_crowded(totals);
    } while (++plane < planes);
    ahead.next += stride;
  }
  each_sum<ROWS, WIDTH>([&](long row, long strip) INLINED { out[row][first_strip + strip] = totals[row][strip]; });
  return weights;
}

template <class C, long ROWS>
NOINLINE void multiply_tile(const Matrix& matrix, const char* weights, const Input* x, Prefetcher ahead, RowSums* out) {
  UNROLLED for (long row = 0; row < ROWS; row++) out[row][0] = out[row][1] = Floats{};
  if constexpr (WIDTH_FOR<ROWS> == 2) {
    sweep<C, ROWS, 2>(matrix, weights, 0, x, matrix.groups, ahead, out);
  } else {
    const long block = matrix.format.block / GROUP, most = block * max(1L, SWEEP_GROUPS / block);
    for (long left = matrix.groups; left > 0; left -= most, x += most * ROWS) {
      const char* start = weights;
      ROLLED for (long strip = 0; strip < 2; strip++)
          weights = sweep<C, ROWS, 1>(matrix, start, strip, x, min(left, most), ahead, out);
    }
  }
}

void multiply(const Matrix& matrix, const Panel& panel, const char* tile, long rows, Prefetcher ahead, RowSums* out) {
  with_codes<4, 5, 8>(matrix.format, panel, rows, [&](auto codes, auto count, const char* weights) {
    multiply_tile<decltype(codes), count.value>(matrix, weights, (const Input*)tile, ahead, out);
  });
}

constexpr Layout LAYOUT{holds, lay_out, pack, unpack, prepare, multiply, EXPANDS ? expand : nullptr};

}  // namespace groups
}  // namespace
}  // namespace forerun
