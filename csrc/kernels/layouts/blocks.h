// The layout of GGUF's K-quants and IQ types, whose groups have small integer scales within a block's float one. With
// codes of 2, 3 or 6 bits, each half of a group has a scale of its own.
//
// With minimums (Q2_K, Q4_K, Q5_K), a block has its header, its integer scales and minimums, and the codes of its
// groups. Without (Q3_K, Q6_K, the IQ types), a group begins with a signed byte for each output and each of its scales.
//
// The activations are rounded to bytes with one scale for a block, which is applied only at the block's end.
#pragma once
#include "byte_tile.h"

namespace forerun {
namespace {
namespace blocks {

constexpr long MOST_GROUPS = 8;

// One row's group. A prepared tile has one of each row in turn.
struct Input {
  int8_t bytes[GROUP];
  float scale;  // the block's
  union {
    uint32_t corrections[2];  // without minimums: one for each of the group's scales
    int16_t sums[2];          // with minimums, where a pair of scales begins: the sum of the bytes under each
  };
};

INLINE bool has_minimums(const Format& format) { return format.offset == Offset::minimum; }

constexpr long scales_in_group(long bits) { return bits == 4 || bits == 5 ? 1 : 2; }

// A block's integer scales and minimums, which are kept like codes: in one unit of 6 bits, or with two scales in a
// group, in two of 4 bits. Each strip has PAIRS vectors, and a lane has a scale, its minimum, and then the next two.
template <long SCALES_IN_GROUP> struct Integers {
  static constexpr long SCALES = SCALES_IN_GROUP, RUN = GROUP / SCALES, PAIRS = MOST_GROUPS * SCALES / 2;
  static constexpr long BITS = SCALES == 1 ? 6 : 4, UNIT_BYTES = BITS * VECTOR_BYTES, BYTES = SCALES * UNIT_BYTES;

  static INLINE void read(const char* from, long strip, Bits* pairs) {
    const char* half = from + strip * BYTES / 2;
    repeat<PAIRS>([&](auto pair) INLINED {
      pairs[pair.value] = unit_vector<BITS, in_reading_order(BITS, pair.value)>(half);
    });
  }

  static void write(PanelSource& source, long first_input, long inputs, char* to) {
    Bits units[SCALES][UNIT_VECTORS] = {};
    for (long run = 0; run < inputs / RUN; run++) {
      char scales[2 * LANES], minimums[2 * LANES];
      source.write_group_bytes(&QuantizedRow::group_scales, first_input + run * RUN, scales);
      source.write_group_bytes(&QuantizedRow::group_minimums, first_input + run * RUN, minimums);
      for (long strip = 0; strip < 2; strip++) {
        const Bits scale = (Bits)widen_bytes(scales + strip * LANES);
        const Bits minimum = (Bits)widen_bytes(minimums + strip * LANES);
        const long place = strip * PAIRS + run / 2;
        source.fits &= !any((scale | minimum) >> BITS != 0);
        units[place / UNIT_VECTORS][in_reading_order(BITS, place % UNIT_VECTORS)] |=
            (scale | minimum << 8) << run % 2 * 16;
      }
    }
    for (long unit = 0; unit < SCALES; unit++) write_unit<BITS>(units[unit], to + unit * UNIT_BYTES);
  }
};

template <class Body> INLINE void with_integers(const Format& format, Body body) {
  if (format.group == GROUP) body(Integers<1>{});
  else body(Integers<2>{});
}

// The bytes of integer scales and minimums that come after a block's header, and before a group's codes.
INLINE long block_integers_bytes(const Format& format) {
  return !has_minimums(format) ? 0 : format.group == GROUP ? Integers<1>::BYTES : Integers<2>::BYTES;
}
INLINE long group_integers_bytes(const Format& format) {
  return has_minimums(format) ? 0 : 2 * LANES * GROUP / format.group;
}

bool holds(const Format& format) {
  if (!has_whole_groups(format) || format.block > MOST_GROUPS * GROUP || format.fp8 || !has_plain_table(format) ||
      format.group != GROUP / scales_in_group(format.bits))
    return false;
  if (format.has_table) return true;
  if (format.bits == 3 || format.bits == 6) return format.zero == centre_of(format) && format.offset == Offset::none;
  return (format.bits == 2 || format.bits == 4 || format.bits == 5) && !format.zero && has_minimums(format);
}

void lay_out(Matrix& matrix) {
  const Format& format = matrix.format;
  matrix.panel_bytes = panel_bytes(matrix, header_bytes(format) + block_integers_bytes(format),
                                   group_integers_bytes(format) + codes_bytes(format));
  // A short block reads sums beyond its end, and multiplies them by 0.
  matrix.tile_rows = TILE, matrix.row_bytes = (matrix.groups + MOST_GROUPS) * sizeof(Input);
  choose_planes(matrix);
}

void pack(const Matrix& matrix, PanelSource& source, char* to) {
  const Format& format = matrix.format;
  for (long group = 0; group < matrix.groups; group++) {
    to = source.write_header(group, to);
    if (!has_minimums(format)) {
      for (long k = 0; k < GROUP; k += format.group, to += 2 * LANES)
        source.write_group_bytes(&QuantizedRow::group_scales, group * GROUP + k, to);
    } else if (group * GROUP % format.block == 0) {
      with_integers(format, [&](auto integers) { integers.write(source, group * GROUP, format.block, to); });
      to += block_integers_bytes(format);
    }
    to = write_codes(format, source.codes(group), to);
  }
}

void expand(const Matrix& matrix, const char* panel, char* to) {
  const Format& format = matrix.format;
  expand_codes(matrix, panel, header_bytes(format) + block_integers_bytes(format), group_integers_bytes(format), to);
}

// In the order of operations of ops.blocks, so that the values are the same.
void unpack(const Matrix& matrix, const char* from, long strip, long lane, float* weights) {
  const Format& format = matrix.format;
  float block_scale = 0, block_minimum = 0, levels[GROUP];
  Bits pairs[MOST_GROUPS] = {};
  for (long start = 0; start < matrix.inputs; start += GROUP, from += codes_bytes(format)) {
    if (start % format.block == 0) {
      block_scale = load_scales(format.scale_type, from, strip)[lane];
      block_minimum = load_minimums(format, from, strip)[lane];
      from += header_bytes(format);
      if (has_minimums(format)) with_integers(format, [&](auto integers) { integers.read(from, strip, pairs); });
      from += block_integers_bytes(format);
    }
    const char* own_scales = from + strip * LANES + lane;
    from += group_integers_bytes(format);
    read_levels(format, from, strip, lane, levels);
    for (long first = 0; first < GROUP; first += format.group, own_scales += 2 * LANES) {
      const long run = (start + first) % format.block / format.group;
      const uint32_t integers = pairs[run / 2][lane] >> run % 2 * 16;
      const float scale = block_scale * float(int8_t(has_minimums(format) ? integers : *own_scales));
      const float minimum = block_minimum * float(integers >> 8 & 255);
      for (long k = first; k < min(first + format.group, matrix.inputs - start); k++)
        weights[start + k] = scale * levels[k] - minimum;
    }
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
      if (has_minimums(format) && format.group == GROUP) {
        (group % 2 ? to[-rows].sums[1] : to->sums[0]) = int16_t(rounded.sums().all());
      } else if (has_minimums(format)) {
        to->sums[0] = int16_t(rounded.sums(0, HALF_GROUP).all());
        to->sums[1] = int16_t(rounded.sums(HALF_GROUP, GROUP).all());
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
  using I = Integers<scales_in_group(C::BITS)>;
  // The inputs that are summed before a scale is applied. Codes that are not centred have one bit less of room.
  constexpr long RUN = C::BITS == 5 && !DOTS_BYTES ? HALF_GROUP : I::RUN;
  const Storage scale_type = matrix.format.scale_type;
  const long stride = ahead.stride(matrix.group_bytes * WIDTH / 2);
  const char *unit = header + 2 * scales_bytes(scale_type), *weights = unit + I::BYTES;

  IntegerScale scales[2 * I::PAIRS][WIDTH];
  Shorts minimums[I::PAIRS][WIDTH];
  UNROLLED for (long strip = 0; strip < WIDTH; strip++) {
    Bits pairs[I::PAIRS];
    I::read(unit, first_strip + strip, pairs);
    UNROLLED for (long pair = 0; pair < I::PAIRS; pair++) {
      scales[2 * pair][strip] = byte_as_scale<0>(pairs[pair]);
      scales[2 * pair + 1][strip] = byte_as_scale<2>(pairs[pair]);
      minimums[pair][strip] = (Shorts)((UnsignedShorts)pairs[pair] >> 8);
    }
  }
  forget(minimums);

  ScaledSums totals[ROWS][WIDTH];
  each_sum<ROWS, WIDTH>([&](long row, long strip) INLINED { totals[row][strip] = ScaledSums{}; });
  const Input* x = inputs;
  ROLLED for (const auto* scale = scales; scale != scales + count * I::SCALES; scale += I::SCALES) {
    repeat<GROUP / RUN>([&](auto run) INLINED {
      ByteSums sums[ROWS][WIDTH];
      sum_bytes<C, run.value * RUN, RUN>(matrix, weights + first_strip * C::UNIT_BYTES, 0, x, ahead, sums);
      add_to_totals(totals, sums, scale[run.value * RUN / I::RUN]);
    });
    x += ROWS, weights += 2 * C::UNIT_BYTES, ahead.next += stride;
  }

  Floats scale[WIDTH], minimum[WIDTH];
  UNROLLED for (long strip = 0; strip < WIDTH; strip++) {
    scale[strip] = load_scales(scale_type, header, first_strip + strip);
    minimum[strip] = -load_scales(scale_type, header + scales_bytes(scale_type), first_strip + strip);
  }
  spill_if_crowded(totals), inputs = opaque(inputs);
  UNROLLED for (long row = 0; row < ROWS; row++) {
    Ints offsets[WIDTH] = {};
    UNROLLED for (long pair = 0; pair < I::PAIRS; pair++) {
      const Shorts sums = (Shorts)broadcast(inputs[2 * pair / I::SCALES * ROWS + row].sums);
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
  constexpr long RUNS = scales_in_group(C::BITS), RUN = GROUP / RUNS, SCALES_BYTES = RUNS * 2 * LANES;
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
      if constexpr (C::TABLE || C::BITS == 3 || C::BITS == 6)
        weights = sweep_centred<C, ROWS, WIDTH>(matrix, header, strip, x, min(left, block), ahead, out);
      else weights = sweep_with_minimums<C, ROWS, WIDTH>(matrix, header, strip, x, min(left, block), ahead, out);
    }
  }
}

void multiply(const Matrix& matrix, const Panel& panel, const char* tile, long rows, Prefetcher ahead, RowSums* out) {
  with_codes<4, 6, 5, 3, 2>(matrix.format, panel, rows, [&](auto codes, auto count, const char* weights) {
    multiply_tile<decltype(codes), count.value>(matrix, weights, (const Input*)tile, ahead, out);
  });
}

constexpr Layout LAYOUT{holds, lay_out, pack, unpack, prepare, multiply, EXPANDS ? expand : nullptr};

}  // namespace blocks
}  // namespace
}  // namespace forerun
