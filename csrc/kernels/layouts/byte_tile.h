// The inner loop of the layouts `groups` and `blocks`: codes times a tile of activations that are rounded to bytes.
// Sums of integers are exact, so the shape of the tile cannot change a result.
#pragma once
#include "codes.h"
#include "layout.h"
#if defined(FORERUN_NEON_DOT)
#include "neon_dots.h"
#endif

namespace forerun {
namespace {

constexpr long HALF_GROUP = GROUP / 2;

// How many strips a tile takes at once. It has twelve sums at most, so that with 32 registers the totals stay in
// registers beside them: up to 6 rows by two strips, or up to 12 rows by one. Each code is then unpacked only once.
template <long ROWS> constexpr long WIDTH_FOR = STRIPS_APART && ROWS > 6 ? 1 : 2;

// Where a tile's totals do not fit beside its sums, this keeps them all in memory. Else GCC spills some of each.
template <class V, long ROWS, long WIDTH> INLINE void spill_if_crowded(V (&totals)[ROWS][WIDTH]) {
  if constexpr (2 * ROWS * WIDTH > REGISTERS - 6) forget(totals);
}

// Calls body(row, strip) for each of a tile's sums.
template <long ROWS, long WIDTH, class Body> INLINE void each_sum(Body body) {
  UNROLLED for (long row = 0; row < ROWS; row++) {
    UNROLLED for (long strip = 0; strip < WIDTH; strip++) body(row, strip);
  }
}

// Calls body(codes, rows, weights) with the Codes and the tile's height as types, and the copy of the panel to read.
// The layout has codes of these BITS, and those of 3 or 4 may have a table.
template <long... BITS, class Body>
INLINE void with_codes(const Format& format, const Panel& panel, long rows, Body body) {
  with_count(rows, [&](auto count) INLINED {
    auto with_copy = [&](auto expanded, const char* weights) INLINED {
      with_one_of<BITS...>(format.bits, [&](auto bits) INLINED {
        constexpr bool EXPANDED = decltype(expanded)::value;
        if constexpr (bits.value == 3 || bits.value == 4)
          if (format.has_table) return body(Codes<bits.value, true, EXPANDED>{}, count, weights);
        body(Codes<bits.value, false, EXPANDED>{}, count, weights);
      });
    };
    // Where there are many tiles, all are nearly full.
    if constexpr (EXPANDS && count.value >= TILE - 1)
      if (panel.expanded) return with_copy(Constant<true>{}, panel.expanded);
    with_copy(Constant<false>{}, panel.packed);
  });
}

// Sums of rounded activations: of those in even pairs, and of those in odd pairs.
struct InputSums {
  int32_t even, odd;

  int32_t all() const { return even + odd; }
  // What a sum of products starts from, so that the codes count from their centre. Where products are summed in 16
  // bits, a lane's low short has the even pairs and its high short the odd ones.
  uint32_t correction(int centre) const {
    return DOTS_BYTES ? uint32_t(-centre * all()) : (uint32_t(-centre * even) & 0xffff) | uint32_t(-centre * odd) << 16;
  }
};

// One row's group of activations, times a factor that brings them within 127.
struct RoundedGroup {
  Ints values[GROUP / LANES];

  INLINE RoundedGroup(const float* x, float factor) {
    UNROLLED for (long i = 0; i < GROUP / LANES; i++) values[i] = nearest_ints(load<Floats>(x + i * LANES) * factor);
  }

  INLINE InputSums sums(long first = 0, long end = GROUP) const {
    Ints total = {};
    UNROLLED for (long i = first / LANES; i < end / LANES; i++) total += values[i];
    total = fold<4>(total, [](Ints a, Ints b) { return a + b; });
    total += swap_lanes<1>(total);
    return {total[0], total[2]};
  }
};

// The sums of a tile over COUNT inputs of a group, from input FIRST. `x` has each row's group, with its `bytes`, and
// `start(x[row])` gives the address of a row's correction; without `start`, the codes are not centred.
//
// A centred 16-bit sum is at most 16 * 16 * 127 or 8 * 32 * 127, and what wraps around on the way wraps back.
template <class C, long FIRST, long COUNT, class Input, long ROWS, long WIDTH, class... Start>
INLINE void sum_bytes(const Matrix& matrix, const char* codes, long plane, const Input* x, Prefetcher ahead,
                      ByteSums (&sums)[ROWS][WIDTH], Start... start) {
  constexpr bool CENTRED = sizeof...(Start);
  // For each group, with a line for its scales. An expanded panel has five tiles or more to share the fetching.
  constexpr long FETCHED = C::EXPANDED ? CACHE_LINE * 2 : WIDTH * C::UNIT_BYTES + CACHE_LINE;
  x = opaque(x), codes = opaque(codes), ahead.next = opaque(ahead.next);
  if constexpr (CENTRED) {
    UNROLLED for (long row = 0; row < ROWS; row++) {
      const ByteSums correction = (ByteSums)broadcast(start(x[row])...);
      UNROLLED for (ByteSums& sum : sums[row]) sum = correction;
    }
  }
#if defined(FORERUN_NEON_DOT)
  if constexpr (CENTRED) exchange_rows(sums);
  else each_sum<ROWS, WIDTH>([&](long row, long strip) INLINED { sums[row][strip] = Ints{}; });
  repeat<COUNT / 16>([&](auto i) INLINED {
    constexpr long STEP = FIRST / 4 + 4 * i.value;
    ahead.fetch_within(STEP * FETCHED / STEPS, (STEP + 4) * FETCHED / STEPS);
    Bits bytes[4][WIDTH];
    repeat<4>([&](auto j) INLINED { C::template read<STEP + j.value>(matrix, codes, plane, bytes[j.value]); });
    add_four_steps<sizeof(Input)>(bytes, x->bytes + 4 * STEP, sums);
  });
  exchange_rows(sums);
#else
  repeat<COUNT / 4>([&](auto i) INLINED {
    constexpr long STEP = FIRST / 4 + i.value;
    ahead.fetch_within(STEP * FETCHED / STEPS, (STEP + 1) * FETCHED / STEPS);
    Bits bytes[WIDTH];
    C::template read<STEP>(matrix, codes, plane, bytes);
    UNROLLED for (long row = 0; row < ROWS; row++)
        add_step<!CENTRED && i.value == 0>(sums[row], bytes, x[row].bytes + 4 * STEP);
  });
#endif
}

}  // namespace
}  // namespace forerun
