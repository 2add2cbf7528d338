// A panel of codes times a tile of activations that are rounded to bytes. Sums of integers are exact, so only the order
// of the float sums matters, and that is the order of the inputs.
#pragma once
#include "byte_dots.h"
#include "layout.h"
#include "prefetch.h"
#if defined(FORERUN_NEON_DOT)
#include "neon_dots.h"
#endif

namespace forerun {
namespace {

constexpr float PLANE_WORTH[] = {1, PLANE};

// How a unit's codes become the bytes that are multiplied.
template <long CODE_BITS, bool HAS_TABLE = false> struct Codes {
  static constexpr long BITS = CODE_BITS, UNIT_BYTES = BITS * VECTOR_BYTES;
  static constexpr bool TABLE = HAS_TABLE, PLANES = !DOTS_BYTES && (TABLE || BITS == 8);

  // The STEP-th four inputs, for both vectors of outputs.
  template <long STEP> static INLINE void read(const Matrix& matrix, const char* unit, long plane, Bits& a, Bits& b) {
    if constexpr (BITS == 4) {
      Bits both = load<Bits>(unit + STEP * VECTOR_BYTES);
      settle(both);
      a = masked<15 * EACH_BYTE>(both), b = masked<15 * EACH_BYTE>(both >> 4);
    } else {
      a = unit_vector<BITS, STEP>(unit), b = unit_vector<BITS, 4 + STEP>(unit);
    }
    if constexpr (TABLE) a = look_up(matrix.tables[plane], a), b = look_up(matrix.tables[plane], b);
    else if constexpr (PLANES) a = masked<15 * EACH_BYTE>(a >> 4 * plane), b = masked<15 * EACH_BYTE>(b >> 4 * plane);
  }
};

// Adds the products of one unit. `steps` are the first row's. A FRESH sum has no value yet. Other sums must go through
// `exchange_rows` before their first unit, and all must after their last.
#if defined(FORERUN_NEON_DOT)
template <class C, bool FRESH, long ROWS> INLINE void add_unit(const Matrix& matrix, const char* unit, long plane,
                                                               const int8_t* steps, Prefetcher& ahead,
                                                               ByteSums (&sums)[ROWS][2]) {
  ahead.lines<C::UNIT_BYTES>();
  UNROLLED for (long row = 0; FRESH && row < ROWS; row++) sums[row][0] = sums[row][1] = Ints{};
  repeat<2>([&](auto half) INLINED {
    constexpr long K = 2 * half.value;
    Bits a[2], b[2];
    C::template read<K>(matrix, unit, plane, a[0], b[0]);
    C::template read<K + 1>(matrix, unit, plane, a[1], b[1]);
    add_eight<K>(a, steps, 0, sums);
    add_eight<K>(b, steps, 1, sums);
  });
}
#else
template <long ROWS> INLINE void exchange_rows(ByteSums (&)[ROWS][2]) {}

template <class C, bool FRESH, long ROWS> INLINE void add_unit(const Matrix& matrix, const char* unit, long plane,
                                                               const int8_t* steps, Prefetcher& ahead,
                                                               ByteSums (&sums)[ROWS][2]) {
  constexpr long STEPS = UNIT / 4, LINES = C::UNIT_BYTES / CACHE_LINE;
  repeat<STEPS>([&](auto step) INLINED {
    constexpr long K = step.value;
    if constexpr ((K + 1) * LINES / STEPS > K * LINES / STEPS) ahead.line();
    if constexpr ((K + 1) * LINES / STEPS > K * LINES / STEPS + 1) ahead.line();
    Bits a, b;
    C::template read<K>(matrix, unit, plane, a, b);
    UNROLLED for (long row = 0; row < ROWS; row++) {
      Ints input = broadcast(steps + row * sizeof(ByteGroup) + 4 * K);
      add_bytes<FRESH && K == 0>(sums[row][0], a, input);
      add_bytes<FRESH && K == 0>(sums[row][1], b, input);
    }
  });
  if constexpr (C::UNIT_BYTES % CACHE_LINE) ahead.part(C::UNIT_BYTES % CACHE_LINE);
}
#endif

// The sums over RUN inputs of a group, from its `first`, with the codes counted from their centre. A 16-bit lane then
// holds at most 16 * 16 * 127 or 8 * 32 * 127; what wraps around on the way wraps back.
template <class C, long RUN, long ROWS> INLINE void sum_centred(const Matrix& matrix, const char* units, long plane,
                                                                const ByteGroup* x, long first, Prefetcher& ahead,
                                                                ByteSums (&sums)[ROWS][2]) {
  UNROLLED for (long row = 0; row < ROWS; row++)
      sums[row][0] = sums[row][1] = (ByteSums)broadcast(x[row].corrections + first / UNIT);
  exchange_rows(sums);
  ROLLED for (long k = 0; k < RUN; k += UNIT, units += C::UNIT_BYTES)
      add_unit<C, false>(matrix, units, plane, x->steps + first + k, ahead, sums);
  exchange_rows(sums);
}

// Adds what a block's weights exceed the scale times their centred levels by, times the sum of the activations.
NOINLINE void add_offsets(const Format& format, const char* header, const ByteGroup* x, long rows, Pair* out) {
  const char* offsets = header + scales_bytes(format.scale_type);
  const Floats middle = splat(float(middle_code(format) - format.zero));
  Pair scale = load_scales(format.scale_type, header), zero = {}, minimum = {};
  if (format.offset == Offset::zero_point) zero = to_pair(widen(load<BytePairs>(offsets)) & 255);
  if (format.offset == Offset::minimum) minimum = load_scales(format.scale_type, offsets);
  const Floats first = scale.first * (middle - zero.first) - minimum.first;
  const Floats second = scale.second * (middle - zero.second) - minimum.second;
  ROLLED for (long row = 0; row < rows; row++) {
    Floats sum = (Floats)broadcast(x[row].corrections + 1);
    out[row] = {mul_add(first, sum, out[row].first), mul_add(second, sum, out[row].second)};
  }
}

// Layout::groups. Each group has a scale for its activations, so its sums go straight to floats.
template <class C, long ROWS>
NOINLINE void sum_groups(const Matrix& matrix, const char* weights, const ByteGroup* x, Prefetcher ahead, Pair* out) {
  const long block = matrix.format.block / GROUP, header = header_bytes(matrix.format);
  const long planes = C::PLANES ? matrix.planes : 1;
  const bool offsets = has_offsets(matrix.format);
  Pair block_scale = {};
  long left = 0;
  for (const ByteGroup* end = x + matrix.groups * ROWS; x != end; left--, x += ROWS, weights += 2 * C::UNIT_BYTES) {
    if (left == 0) {
      block_scale = load_scales(matrix.format.scale_type, weights);
      if (offsets) add_offsets(matrix.format, weights, x, ROWS, out);
      ahead.part(header);
      left = block, weights += header;
    }
    const Prefetcher from = ahead;
    long plane = 0;
    do {
      ByteSums sums[ROWS][2];
      sum_centred<C, GROUP>(matrix, weights, plane, x, 0, ahead = from, sums);
      Pair scale = block_scale;
      if constexpr (C::PLANES) scale = {scale.first * PLANE_WORTH[plane], scale.second * PLANE_WORTH[plane]};
      forget(*(Pair(*)[ROWS])out);
      UNROLLED for (long row = 0; row < ROWS; row++) {
        Ints multiple = broadcast(&x[row].scale);
        out[row].first = mul_add(times_multiple(sums[row][0], multiple), scale.first, out[row].first);
        out[row].second = mul_add(times_multiple(sums[row][1], multiple), scale.second, out[row].second);
      }
      forget(*(Pair(*)[ROWS])out);
    } while (++plane < planes);
  }
}

#if defined(FORERUN_VNNI)
// The same, to the bit, for int8, int4, Q8_0 and Q4_0. Without offsets, the floats can stay in registers too.
template <class C, long ROWS>
NOINLINE void sum_plain_groups(const Matrix& matrix, const char* weights, const ByteGroup* x, Prefetcher ahead,
                               Pair* out) {
  Floats first[ROWS] = {}, second[ROWS] = {};
  for (const ByteGroup* end = x + matrix.groups * ROWS; x != end; x += ROWS, weights += 2 * C::UNIT_BYTES) {
    const char* scales = weights;
    weights += 2 * sizeof(Halves);
    ahead.line();
    ByteSums sums[ROWS][2];
    UNROLLED for (long row = 0; row < ROWS; row++) sums[row][0] = sums[row][1] = broadcast(x[row].corrections);
    add_unit<C, false>(matrix, weights, 0, x->steps, ahead, sums);
    add_unit<C, false>(matrix, weights + C::UNIT_BYTES, 0, x->steps + UNIT, ahead, sums);
    const Pair scale = load_weights<Storage::float16>(scales);
    UNROLLED for (long row = 0; row < ROWS; row++) {
      Ints multiple = broadcast(&x[row].scale);
      accumulate(first[row], times_multiple(sums[row][0], multiple), scale.first);
      accumulate(second[row], times_multiple(sums[row][1], multiple), scale.second);
    }
  }
  UNROLLED for (long row = 0; row < ROWS; row++) out[row] = {first[row], second[row]};
}
#endif

// A block's sums, with their groups' scales. They lie in memory, which leaves AVX2 the registers for six rows.
struct BlockSums {
  ScaledSums totals[BYTE_TILE][2] = {};
  Bits integers[UNIT_VECTORS];  // with minimums: the unit of the groups' scales

  // `scales` has one for each of a lane's two outputs.
  template <long ROWS> INLINE void add(ByteSums (&sums)[ROWS][2], Shorts scales) {
    const auto first = integer_scale<0>(scales), second = integer_scale<1>(scales);
    forget(totals);
    UNROLLED for (long row = 0; row < ROWS; row++) {
      totals[row][0] = add_scaled(totals[row][0], sums[row][0], first);
      totals[row][1] = add_scaled(totals[row][1], sums[row][1], second);
    }
    forget(totals);
  }

  NOINLINE void read_integers(const char* unit) { read_unit<GROUP_SCALE_BITS>(unit, integers); }

  // Moves the totals to `out`, less the minimums times the sums of the groups' activations. A short block reads
  // sums beyond its end, and multiplies them by 0.
  template <bool MINIMUMS>
  NOINLINE void finish(Storage scale_type, const char* header, const ByteGroup* x, long rows, Pair* out) {
    const Pair scale = load_scales(scale_type, header);
    const Pair minimum = MINIMUMS ? load_scales(scale_type, header + scales_bytes(scale_type)) : Pair{};
    Shorts minimums[MOST_GROUPS];
    if constexpr (MINIMUMS) {
      UNROLLED for (long i = 0; i < MOST_GROUPS; i++) minimums[i] = (Shorts)((UnsignedShorts)integers[i] >> 8);
    }
    ROLLED for (long row = 0; row < rows; row++) {
      Pair sum = {to_floats(totals[row][0]) * scale.first, to_floats(totals[row][1]) * scale.second};
      totals[row][0] = totals[row][1] = ScaledSums{};
      if constexpr (MINIMUMS) {
        Ints first = {}, second = {};
        UNROLLED for (long group = 0; group < MOST_GROUPS; group += 2) {
          Shorts steps = (Shorts)broadcast(x[group * rows + row].step_sums);
          first += dot_shorts(minimums[group], steps), second += dot_shorts(minimums[group + 1], steps);
        }
        sum = {mul_add(to_floats(first), -minimum.first, sum.first),
               mul_add(to_floats(second), -minimum.second, sum.second)};
      }
      Floats input_scale = (Floats)broadcast(&x[row].scale);
      out[row] = {mul_add(sum.first, input_scale, out[row].first), mul_add(sum.second, input_scale, out[row].second)};
    }
  }
};

// Layout::blocks. A block has one scale for its activations, so floats are touched only at its end.
template <class C, long ROWS>
NOINLINE void sum_blocks(const Matrix& matrix, const char* weights, const ByteGroup* x, Prefetcher ahead, Pair* out) {
  constexpr bool MINIMUMS = !C::TABLE && C::BITS < 6;
  // The inputs that are summed before a scale is applied. Codes that are not centred have one bit less of room.
  constexpr long RUN = C::BITS == 6 || (C::BITS == 5 && !DOTS_BYTES) ? UNIT : GROUP;
  const long block = matrix.format.block / GROUP, planes = C::PLANES ? matrix.planes : 1;
  const long header = header_bytes(matrix.format);
  BlockSums totals;
  for (long left = matrix.groups; left > 0; left -= block) {
    const char* scales = weights;
    const ByteGroup *inputs = x, *end = x + min(left, block) * ROWS;
    weights += header;
    ahead.part(header);
    if constexpr (MINIMUMS) {
      totals.read_integers(weights);
      weights += GROUP_SCALE_BITS * VECTOR_BYTES;
      ahead.lines<GROUP_SCALE_BITS * VECTOR_BYTES>();
    }
    const Bits* integers = totals.integers;
    do {
      ROLLED for (long first = 0; first < GROUP; first += RUN, weights += RUN / UNIT * C::UNIT_BYTES) {
        ByteSums sums[ROWS][2];
        if constexpr (MINIMUMS) {
          add_unit<C, true>(matrix, weights, 0, x->steps + first, ahead, sums);
          if constexpr (RUN > UNIT)
            add_unit<C, false>(matrix, weights + C::UNIT_BYTES, 0, x->steps + UNIT, ahead, sums);
          exchange_rows(sums);
          totals.add(sums, (Shorts)masked<0x00ff00ff>(*integers));
        } else {
          const char* group_scales = weights;
          weights += sizeof(BytePairs);
          ahead.part(sizeof(BytePairs));
          const Prefetcher from = ahead;
          long plane = 0;
          do {
            sum_centred<C, RUN>(matrix, weights, plane, x, first, ahead = from, sums);
            totals.add(sums, (Shorts)((UnsignedShorts)widen(load<BytePairs>(group_scales)) << 4 * plane));
          } while (++plane < planes);
        }
      }
      integers++, x += ROWS;
    } while (x != end);
    totals.finish<MINIMUMS>(matrix.format.scale_type, scales, inputs, ROWS, out);
  }
}

template <long ROWS>
INLINE void sum_bytes(const Matrix& matrix, const char* weights, const ByteGroup* x, Prefetcher ahead, Pair* out) {
  UNROLLED for (long row = 0; row < ROWS; row++) out[row] = Pair{};
  const long bits = matrix.format.has_table ? 0 : matrix.format.bits;
#if defined(FORERUN_VNNI)
  const Format& format = matrix.format;
  if (matrix.layout == Layout::groups && format.block == GROUP && format.scale_type == Storage::float16 &&
      !has_offsets(format)) {
    if (bits == 8) return sum_plain_groups<Codes<8>, ROWS>(matrix, weights, x, ahead, out);
    if (bits == 4) return sum_plain_groups<Codes<4>, ROWS>(matrix, weights, x, ahead, out);
  }
#endif
  auto* sum = matrix.layout == Layout::blocks ? (bits == 4   ? sum_blocks<Codes<4>, ROWS>
                                                 : bits == 5 ? sum_blocks<Codes<5>, ROWS>
                                                 : bits == 6 ? sum_blocks<Codes<6>, ROWS>
                                                             : sum_blocks<Codes<4, true>, ROWS>)
                                              : (bits == 4   ? sum_groups<Codes<4>, ROWS>
                                                 : bits == 5 ? sum_groups<Codes<5>, ROWS>
                                                 : bits == 8 ? sum_groups<Codes<8>, ROWS>
                                                             : sum_groups<Codes<4, true>, ROWS>);
  sum(matrix, weights, x, ahead, out);
}

}  // namespace
}  // namespace forerun
