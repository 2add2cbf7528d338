// The layout of GGUF's K-quants and IQ4_XS, whose groups have small integer scales within a block's float one.
//
// With minimums (Q4_K, Q5_K), a block has its header, a unit of 6 bits and the codes of its groups. That unit has four
// vectors for each strip, and a lane of each has the scale and the minimum of an even group and then those of the next.
// Without (Q6_K, IQ4_XS), a group begins with a signed byte for each output and each of its scales.
//
// The activations are rounded to bytes with one scale for a block, which is applied only at the block's end.
#pragma once
#include "byte_tile.h"

namespace forerun {
namespace {
namespace blocks {

constexpr long MOST_GROUPS = 8, GROUP_PAIRS = MOST_GROUPS / 2;
constexpr long INTEGER_BITS = 6, INTEGERS_BYTES = INTEGER_BITS * VECTOR_BYTES;

// One row's group. A prepared tile has one of each row in turn.
struct Input {
  int8_t bytes[GROUP];
  float scale;  // the block's
  union {
    uint32_t corrections[2];  // without minimums: one for each of the group's scales
    int16_t sums[2];          // with minimums, in an even group: the sum of its bytes, and that of the next group's
  };
};

INLINE bool has_minimums(const Format& format) { return format.offset == Offset::minimum; }

// The unit's vectors for one strip.
INLINE void load_integers(const char* unit, long strip, Bits (&pairs)[GROUP_PAIRS]) {
  const char* half = unit + strip * INTEGERS_BYTES / 2;
  repeat<GROUP_PAIRS>([&](auto pair) INLINED {
    pairs[pair.value] = unit_vector<INTEGER_BITS, in_reading_order(INTEGER_BITS, pair.value)>(half);
  });
}

bool holds(const Format& format) {
  if (!has_whole_groups(format) || format.block > MOST_GROUPS * GROUP || format.fp8 || !has_plain_table(format))
    return false;
  if (format.bits == 6) return format.group == HALF_GROUP && format.zero == 32 && format.offset == Offset::none;
  return (format.bits == 4 || format.bits == 5) && format.group == GROUP && !format.zero &&
         (format.has_table || has_minimums(format));
}

void lay_out(Matrix& matrix) {
  const Format& format = matrix.format;
  const long header = header_bytes(format), codes = codes_bytes(format);
  matrix.panel_bytes = has_minimums(format) ? panel_bytes(matrix, header + INTEGERS_BYTES, codes)
                                            : panel_bytes(matrix, header, 2 * LANES * GROUP / format.group + codes);
  // A short block reads sums beyond its end, and multiplies them by 0.
  matrix.tile_rows = TILE, matrix.row_bytes = (matrix.groups + MOST_GROUPS) * sizeof(Input);
  choose_planes(matrix);
}

void write_integers(const Matrix& matrix, PanelSource& source, long first_group, char* to) {
  Bits unit[UNIT_VECTORS] = {};
  for (long group = 0; group < matrix.format.block / GROUP; group++) {
    char scales[2 * LANES], minimums[2 * LANES];
    source.write_group_bytes(&QuantizedRow::group_scales, (first_group + group) * GROUP, scales);
    source.write_group_bytes(&QuantizedRow::group_minimums, (first_group + group) * GROUP, minimums);
    for (long strip = 0; strip < 2; strip++) {
      const Bits scale = (Bits)widen_bytes(scales + strip * LANES);
      const Bits minimum = (Bits)widen_bytes(minimums + strip * LANES);
      source.fits &= !any((scale | minimum) >> INTEGER_BITS != 0);
      unit[in_reading_order(INTEGER_BITS, strip * GROUP_PAIRS + group / 2)] |= (scale | minimum << 8) << group % 2 * 16;
    }
  }
  write_unit<INTEGER_BITS>(unit, to);
}

void pack(const Matrix& matrix, PanelSource& source, char* to) {
  const Format& format = matrix.format;
  for (long group = 0; group < matrix.groups; group++) {
    to = source.write_header(group, to);
    if (!has_minimums(format)) {
      for (long k = 0; k < GROUP; k += format.group, to += 2 * LANES)
        source.write_group_bytes(&QuantizedRow::group_scales, group * GROUP + k, to);
    } else if (group * GROUP % format.block == 0) {
      write_integers(matrix, source, group, to), to += INTEGERS_BYTES;
    }
    to = write_codes(format, source.codes(group), to);
  }
}

void expand(const Matrix& matrix, const char* panel, char* to) {
  const Format& format = matrix.format;
  if (has_minimums(format)) expand_codes(matrix, panel, header_bytes(format) + INTEGERS_BYTES, 0, to);
  else expand_codes(matrix, panel, header_bytes(format), 2 * LANES * GROUP / format.group, to);
}

// In the order of operations of ops.blocks, so that the values are the same.
void unpack(const Matrix& matrix, const char* from, long strip, long lane, float* weights) {
  const Format& format = matrix.format;
  float block_scale = 0, block_minimum = 0, levels[GROUP];
  Bits pairs[GROUP_PAIRS] = {};
  for (long start = 0; start < matrix.inputs; start += GROUP, from += codes_bytes(format)) {
    const long group = start % format.block / GROUP;
    if (group == 0) {
      block_scale = load_scales(format.scale_type, from, strip)[lane];
      block_minimum = load_minimums(format, from, strip)[lane];
      from += header_bytes(format);
      if (has_minimums(format)) load_integers(from, strip, pairs), from += INTEGERS_BYTES;
    }
    const uint32_t integers = pairs[group / 2][lane] >> group % 2 * 16;
    int scales[2] = {int(integers & 255), 0};
    for (long run = 0; !has_minimums(format) && run < GROUP / format.group; run++, from += 2 * LANES)
      scales[run] = int8_t(from[strip * LANES + lane]);
    const float minimum = block_minimum * float(integers >> 8 & 255);
    read_levels(format, from, strip, lane, levels);
    for (long k = 0; k < min(GROUP, matrix.inputs - start); k++)
      weights[start + k] = block_scale * float(scales[k >= format.group]) * levels[k] - minimum;
  }
}

float prepare(const Matrix& matrix, const float* x, char* tile, long row, long rows) {
  const Format& format = matrix.format;
  const long block = format.block / GROUP;
  const int centre = centre_of(format);
  Input* to = (Input*)tile + row;
  for (long left = matrix.groups; left > 0; left -= block) {
    const long groups = min(left, block);
    const float largest = largest_magnitude(x, groups * GROUP), factor = largest > 1e-30f ? 127 / largest : 0;
    to->scale = largest / 127;
    for (long group = 0; group < groups; group++, x += GROUP, to += rows) {
      const RoundedGroup rounded(x, factor);
      store_bytes(to->bytes, rounded.values);
      if (has_minimums(format)) {
        (group % 2 ? to[-rows].sums[1] : to->sums[0]) = int16_t(rounded.sums().all());
      } else if (format.group == GROUP) {
        to->corrections[0] = rounded.sums().correction(centre);
      } else {
        to->corrections[0] = rounded.sums(0, HALF_GROUP).correction(centre);
        to->corrections[1] = rounded.sums(HALF_GROUP, GROUP).correction(centre);
      }
    }
  }
  return 1;
}

// sum += a * b, in memory. Else GCC keeps a copy of each sum from block to block, and spills that.
INLINE void add_to(Floats& sum, Floats a, Floats b) {
  sum = mul_add(a, b, sum);
  forget(sum);
}

template <long ROWS, long WIDTH> INLINE void add_to_totals(ScaledSums (&totals)[ROWS][WIDTH],
                                                          const ByteSums (&sums)[ROWS][WIDTH],
                                                          const IntegerScale (&scales)[WIDTH]) {
  IntegerScale held[WIDTH];
  UNROLLED for (long strip = 0; strip < WIDTH; strip++) held[strip] = scales[strip], settle(held[strip]);
  spill_if_crowded(totals);
  each_sum<ROWS, WIDTH>(
      [&](long row, long strip) INLINED { add_scaled(totals[row][strip], sums[row][strip], held[strip]); });
  spill_if_crowded(totals);
}

// Adds one block of `count` groups with minimums to WIDTH strips from `first_strip`. Returns where its weights end.
template <class C, long ROWS, long WIDTH>
INLINE const char* sweep_with_minimums(const Matrix& matrix, const char* header, long first_strip, const Input* inputs,
                                       long count, Prefetcher& ahead, RowSums* out) {
  // The inputs that are summed before a scale is applied. Codes that are not centred have one bit less of room.
  constexpr long RUN = C::BITS == 5 && !DOTS_BYTES ? HALF_GROUP : GROUP;
  const Storage scale_type = matrix.format.scale_type;
  const long stride = ahead.stride(matrix.group_bytes * WIDTH / 2);
  const char *unit = header + 2 * scales_bytes(scale_type), *weights = unit + INTEGERS_BYTES;

  IntegerScale scales[MOST_GROUPS][WIDTH];
  Shorts minimums[GROUP_PAIRS][WIDTH];
  UNROLLED for (long strip = 0; strip < WIDTH; strip++) {
    Bits pairs[GROUP_PAIRS];
    load_integers(unit, first_strip + strip, pairs);
    UNROLLED for (long pair = 0; pair < GROUP_PAIRS; pair++) {
      scales[2 * pair][strip] = byte_as_scale<0>(pairs[pair]);
      scales[2 * pair + 1][strip] = byte_as_scale<2>(pairs[pair]);
      minimums[pair][strip] = (Shorts)((UnsignedShorts)pairs[pair] >> 8);
    }
  }
  forget(minimums);

  ScaledSums totals[ROWS][WIDTH];
  each_sum<ROWS, WIDTH>([&](long row, long strip) INLINED { totals[row][strip] = ScaledSums{}; });
  const Input* x = inputs;
  ROLLED for (const auto* scale = scales; scale != scales + count; scale++, x += ROWS, weights += 2 * C::UNIT_BYTES) {
    repeat<GROUP / RUN>([&](auto run) INLINED {
      ByteSums sums[ROWS][WIDTH];
      sum_bytes<C, run.value * RUN, RUN>(matrix, weights + first_strip * C::UNIT_BYTES, 0, x, ahead, sums);
      add_to_totals(totals, sums, *scale);
    });
    ahead.next += stride;
  }

  Floats scale[WIDTH], minimum[WIDTH];
  UNROLLED for (long strip = 0; strip < WIDTH; strip++) {
    scale[strip] = load_scales(scale_type, header, first_strip + strip);
    minimum[strip] = -load_scales(scale_type, header + scales_bytes(scale_type), first_strip + strip);
  }
  spill_if_crowded(totals), inputs = opaque(inputs);
  UNROLLED for (long row = 0; row < ROWS; row++) {
    Ints offsets[WIDTH] = {};
    UNROLLED for (long pair = 0; pair < GROUP_PAIRS; pair++) {
      const Shorts sums = (Shorts)broadcast(inputs[2 * pair * ROWS + row].sums);
      UNROLLED for (long strip = 0; strip < WIDTH; strip++) add_shorts(offsets[strip], minimums[pair][strip], sums);
    }
    const Floats input_scale = (Floats)broadcast(&inputs[row].scale);
    UNROLLED for (long strip = 0; strip < WIDTH; strip++) {
      const Floats sum =
          mul_add(to_floats(offsets[strip]), minimum[strip], to_floats(totals[row][strip]) * scale[strip]);
      add_to(out[row][first_strip + strip], sum, input_scale);
    }
  }
  return weights;
}

// The same for codes that count from their centre.
template <class C, long ROWS, long WIDTH>
INLINE const char* sweep_centred(const Matrix& matrix, const char* header, long first_strip, const Input* inputs,
                                 long count, Prefetcher& ahead, RowSums* out) {
  constexpr long RUNS = C::BITS == 6 ? 2 : 1, RUN = GROUP / RUNS, SCALES_BYTES = RUNS * 2 * LANES;
  const Storage scale_type = matrix.format.scale_type;
  const long stride = ahead.stride(matrix.group_bytes * WIDTH / 2), planes = C::PLANES ? matrix.planes : 1;
  const char* weights = header + scales_bytes(scale_type);

  ScaledSums totals[ROWS][WIDTH];
  each_sum<ROWS, WIDTH>([&](long row, long strip) INLINED { totals[row][strip] = ScaledSums{}; });
  ROLLED for (const Input* x = inputs; x != inputs + count * ROWS; x += ROWS) {
    const char* codes = weights + SCALES_BYTES + first_strip * C::UNIT_BYTES;
    long plane = 0;
    do {
      repeat<RUNS>([&](auto run) INLINED {
        ByteSums sums[ROWS][WIDTH];
        sum_bytes<C, run.value * RUN, RUN>(matrix, codes, plane, x, ahead, sums, [](const Input& own) INLINED {
          return own.corrections + decltype(run)::value;
        });
        IntegerScale scales[WIDTH];
        UNROLLED for (long strip = 0; strip < WIDTH; strip++) {
          const Ints scale = widen_bytes(weights + (2 * run.value + first_strip + strip) * LANES);
          scales[strip] = as_scale(C::PLANES ? (Ints)((Bits)scale << 4 * plane) : scale);
        }
        add_to_totals(totals, sums, scales);
      });
    } while (++plane < planes);
    weights += SCALES_BYTES + 2 * C::UNIT_BYTES, ahead.next += stride;
  }

  Floats scale[WIDTH];
  UNROLLED for (long strip = 0; strip < WIDTH; strip++)
      scale[strip] = load_scales(scale_type, header, first_strip + strip);
  spill_if_crowded(totals), inputs = opaque(inputs);
  UNROLLED for (long row = 0; row < ROWS; row++) {
    const Floats input_scale = (Floats)broadcast(&inputs[row].scale);
    UNROLLED for (long strip = 0; strip < WIDTH; strip++)
        add_to(out[row][first_strip + strip], to_floats(totals[row][strip]) * scale[strip], input_scale);
  }
  return weights;
}

template <class C, long ROWS>
NOINLINE void multiply_tile(const Matrix& matrix, const char* weights, const Input* x, Prefetcher ahead, RowSums* out) {
  constexpr long WIDTH = WIDTH_FOR<ROWS>;
  const long block = matrix.format.block / GROUP;
  UNROLLED for (long row = 0; row < ROWS; row++) out[row][0] = out[row][1] = Floats{};
  for (long left = matrix.groups; left > 0; left -= block, x += block * ROWS) {
    const char* header = weights;
    ROLLED for (long strip = 0; strip < 2; strip += WIDTH) {
      if constexpr (C::TABLE || C::BITS == 6)
        weights = sweep_centred<C, ROWS, WIDTH>(matrix, header, strip, x, min(left, block), ahead, out);
      else weights = sweep_with_minimums<C, ROWS, WIDTH>(matrix, header, strip, x, min(left, block), ahead, out);
    }
  }
}

void multiply(const Matrix& matrix, const Panel& panel, const char* tile, long rows, Prefetcher ahead, RowSums* out) {
  with_codes<6>(matrix.format, panel, rows, [&](auto codes, auto count, const char* weights) {
    multiply_tile<decltype(codes), count.value>(matrix, weights, (const Input*)tile, ahead, out);
  });
}

constexpr Layout LAYOUT{holds, lay_out, pack, unpack, prepare, multiply, EXPANDS ? expand : nullptr};

}  // namespace blocks
}  // namespace
}  // namespace forerun
