// Rounds float weights to INT8_FORMAT and INT4_FORMAT. A column is one input of a vector of outputs.
#pragma once
#include "pack_blocks.h"

namespace forerun {
namespace {

using GroupColumns = Floats[2][GROUP];

INLINE Floats reciprocal_or_zero(Floats x) { return magnitude(x) > 1e-30f ? 1 / x : Floats{}; }

// The nearest codes to column / scale + zero.
void round_columns(const Floats* columns, Floats scale, int zero, float low, float high, Bits* words) {
  Floats inverse = reciprocal_or_zero(scale);
  for (long k = 0; k < GROUP; k += 4) {
    Bits word = {};
    UNROLLED for (int i = 0; i < 4; i++)
        word |= (Bits)(nearest_ints(clamp(columns[k + i] * inverse, low, high)) + zero) << 8 * i;
    words[k / 4] = word;
  }
}

// Writes one group and moves `to` past it. False if a weight or a scale is not finite.
bool write_rounded(const Matrix& matrix, const GroupColumns& columns, char*& to) {
  const bool wide = matrix.format.bits == 8;
  GroupCodes codes;
  Ints broken = {};
  for (long half = 0; half < 2; half++, to += sizeof(Halves)) {
    Floats extreme = {};
    for (Floats column : columns[half]) {
      extreme = magnitude(column) > magnitude(extreme) ? column : extreme;
      broken |= ~(magnitude(column) < INFINITE);
    }
    // The largest weight stays exact. A least-squares scale leaves less error, but a model 4% higher in perplexity.
    Halves scale = to_half(wide ? magnitude(extreme) / 127 : extreme / -8);
    store(to, scale);
    broken |= magnitude(from_half(scale)) == INFINITE;
    round_columns(columns[half], from_half(scale), matrix.format.zero, wide ? -127 : -8, wide ? 127 : 7,
                  codes.words[half]);
  }
  to = write_codes(matrix, codes, 0, GROUP, to);
  return !any(broken);
}

}  // namespace
}  // namespace forerun
