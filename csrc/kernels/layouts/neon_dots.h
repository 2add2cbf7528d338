// Four steps of codes times a tile's bytes, with NEON's dot products, and with i8mm's products of 2 by 8 bytes where
// there are any. Both give the same integers.
#pragma once
#include "../maths.h"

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
template <long ROWS, long WIDTH> INLINE void exchange_rows(Ints (&sums)[ROWS][WIDTH]) {
  UNROLLED for (long row = 0; PAIRS_ROWS && row + 1 < ROWS; row += 2) {
    UNROLLED for (long strip = 0; strip < WIDTH; strip++) {
      const int8x16_t first = (int8x16_t)sums[row][strip], second = (int8x16_t)sums[row + 1][strip];
      sums[row][strip] = (Ints)low_halves(first, second), sums[row + 1][strip] = (Ints)high_halves(first, second);
    }
  }
}

// Adds 16 inputs of each row. The first row's are at `inputs`, and the others follow at a distance of STRIDE.
template <long STRIDE, long ROWS, long WIDTH>
INLINE void add_four_steps(const Bits (&codes)[4][WIDTH], const int8_t* inputs, Ints (&sums)[ROWS][WIDTH]) {
  long row = 0;
#if defined(FORERUN_NEON_I8MM)
  UNROLLED for (; row + 1 < ROWS; row += 2) {
    const int8x16_t first = vld1q_s8(inputs + row * STRIDE), second = vld1q_s8(inputs + (row + 1) * STRIDE);
    UNROLLED for (long step = 0; step < 4; step += 2) {
      const int8x16_t both = step ? high_halves(first, second) : low_halves(first, second);
      UNROLLED for (long strip = 0; strip < WIDTH; strip++) {
        const uint32x4_t a = (uint32x4_t)codes[step][strip], b = (uint32x4_t)codes[step + 1][strip];
        Ints &low = sums[row][strip], &high = sums[row + 1][strip];
        low = (Ints)vmmlaq_s32((int32x4_t)low, both, (int8x16_t)vzip1q_u32(a, b));
        high = (Ints)vmmlaq_s32((int32x4_t)high, both, (int8x16_t)vzip2q_u32(a, b));
      }
    }
  }
#endif
  UNROLLED for (; row < ROWS; row++) {
    const int8x16_t own = vld1q_s8(inputs + row * STRIDE);
    UNROLLED for (long strip = 0; strip < WIDTH; strip++) {
      int32x4_t sum = vdotq_laneq_s32((int32x4_t)sums[row][strip], (int8x16_t)codes[0][strip], own, 0);
      sum = vdotq_laneq_s32(sum, (int8x16_t)codes[1][strip], own, 1);
      sum = vdotq_laneq_s32(sum, (int8x16_t)codes[2][strip], own, 2);
      sums[row][strip] = (Ints)vdotq_laneq_s32(sum, (int8x16_t)codes[3][strip], own, 3);
    }
  }
}

}  // namespace
}  // namespace forerun
