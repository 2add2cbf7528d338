// One unit of codes times a tile's bytes, with NEON's dot products, and with i8mm's products of 2 by 8 bytes where there
// are any. Both give the same integers.
#pragma once
#include "layout.h"

namespace forerun {
namespace {

#if defined(FORERUN_NEON_I8MM)
constexpr bool PAIRS_ROWS = true;
#else
constexpr bool PAIRS_ROWS = false;
#endif

INLINE int8x16_t low_halves(int8x16_t a, int8x16_t b) { return (int8x16_t)vzip1q_s64((int64x2_t)a, (int64x2_t)b); }
INLINE int8x16_t high_halves(int8x16_t a, int8x16_t b) { return (int8x16_t)vzip2q_s64((int64x2_t)a, (int64x2_t)b); }

// i8mm sums two rows by two outputs in a vector. This puts each pair of rows into that order, or back.
template <long ROWS> INLINE void exchange_rows(Ints (&sums)[ROWS][2]) {
  UNROLLED for (long row = 0; PAIRS_ROWS && row + 1 < ROWS; row += 2) {
    UNROLLED for (long half = 0; half < 2; half++) {
      const int8x16_t first = (int8x16_t)sums[row][half], second = (int8x16_t)sums[row + 1][half];
      sums[row][half] = (Ints)low_halves(first, second), sums[row + 1][half] = (Ints)high_halves(first, second);
    }
  }
}

// Adds the inputs from 4 * STEP to 4 * STEP + 8 of a unit, for one vector of outputs. `codes` has four inputs each.
template <long STEP, long ROWS>
INLINE void add_eight(const Bits (&codes)[2], const int8_t* steps, long half, Ints (&sums)[ROWS][2]) {
  auto inputs = [&](long row) INLINED { return vld1q_s8(steps + row * sizeof(ByteGroup)); };
  long row = 0;
#if defined(FORERUN_NEON_I8MM)
  const int8x16_t outputs[] = {(int8x16_t)vzip1q_u32((uint32x4_t)codes[0], (uint32x4_t)codes[1]),
                               (int8x16_t)vzip2q_u32((uint32x4_t)codes[0], (uint32x4_t)codes[1])};
  UNROLLED for (; row + 1 < ROWS; row += 2) {
    const int8x16_t both = (STEP ? high_halves : low_halves)(inputs(row), inputs(row + 1));
    UNROLLED for (long i = 0; i < 2; i++)
        sums[row + i][half] = (Ints)vmmlaq_s32((int32x4_t)sums[row + i][half], both, outputs[i]);
  }
#endif
  UNROLLED for (; row < ROWS; row++) {
    const int32x4_t sum = vdotq_laneq_s32((int32x4_t)sums[row][half], (int8x16_t)codes[0], inputs(row), STEP);
    sums[row][half] = (Ints)vdotq_laneq_s32(sum, (int8x16_t)codes[1], inputs(row), STEP + 1);
  }
}

}  // namespace
}  // namespace forerun
