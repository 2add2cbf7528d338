// Rounds float weights to INT8_FORMAT and INT4_FORMAT. A column is one input of a vector of outputs.
#pragma once
#include "pack_blocks.h"

namespace forerun {
namespace {

using GroupColumns = Floats[2][GROUP];

INLINE Floats reciprocal_or_zero(Floats x) { return magnitude(x) > 1e-30f ? 1 / x : Floats{}; }

// The nearest codes to (column + minimum) / scale + zero.
void round_columns(const Floats* columns, Floats scale, Floats minimum, int zero, float low, float high, Bits* words) {
  Floats inverse = reciprocal_or_zero(scale);
  for (long k = 0; k < GROUP; k += 4) {
    Bits word = {};
    UNROLLED for (int i = 0; i < 4; i++)
        word |= (Bits)(nearest_ints(clamp((columns[k + i] + minimum) * inverse, low, high)) + zero) << 8 * i;
    words[k / 4] = word;
  }
}

// The least and the greatest, with 0 between them.
struct Range {
  Floats low, high;
};

Range range_of(const Floats* columns, Ints& broken) {
  Range range = {};
  for (long k = 0; k < GROUP; k++) {
    range = {min(range.low, columns[k]), max(range.high, columns[k])};
    broken |= ~(magnitude(columns[k]) < INFINITE);
  }
  return range;
}

// These two write one block and move `to` past it. They return false if a weight or a scale is not finite.

bool write_int8(const Matrix& matrix, const GroupColumns& columns, char*& to) {
  GroupCodes codes;
  Ints broken = {};
  for (long half = 0; half < 2; half++, to += sizeof(Halves)) {
    Range range = range_of(columns[half], broken);
    Halves scale = to_half(max(range.high, 0 - range.low) / 127);
    store(to, scale);
    broken |= from_half(scale) == INFINITE;
    round_columns(columns[half], from_half(scale), Floats{}, 128, -127, 127, codes.words[half]);
  }
  to = write_codes(matrix, codes, 0, GROUP, to);
  return !any(broken);
}

// Stores the float scale under which the largest of `values` takes all the integer's bits, and rounds each to a multiple.
void round_to_multiples(Floats* values, long count, float bias, char* scale_to, Bits (*integers)[2], long half) {
  constexpr float MOST = (1 << GROUP_SCALE_BITS) - 1;
  Floats largest = {};
  for (long i = 0; i < count; i++) largest = max(largest, values[i]);
  store_as<Storage::bfloat16>(scale_to, largest / MOST);
  Floats scale = load_as<Storage::bfloat16>(scale_to), inverse = reciprocal_or_zero(scale);
  for (long i = 0; i < count; i++) {
    Ints integer = nearest_ints(clamp(values[i] * inverse + bias, 0, MOST));
    integers[i][half] = (Bits)integer;
    values[i] = scale * to_floats(integer);
  }
}

// A group's 16 levels span its weights. Scales and minimums lean upwards, since one that is too small cuts off the
// largest weights, which matter most.
bool write_int4(const Matrix& matrix, const GroupColumns* columns, long groups, char*& to) {
  constexpr float LEAN = 0.25f;
  GroupCodes codes[MOST_GROUPS];
  GroupScales block = {};
  Ints broken = {};
  for (long half = 0; half < 2; half++) {
    Floats minimums[MOST_GROUPS], scales[MOST_GROUPS];
    for (long group = 0; group < groups; group++) {
      Range range = range_of(columns[group][half], broken);
      minimums[group] = 0 - range.low, scales[group] = range.high;
    }
    round_to_multiples(minimums, groups, LEAN, to + (2 + half) * sizeof(Halves), block.minimums, half);
    for (long group = 0; group < groups; group++) scales[group] = (scales[group] + minimums[group]) / 15;
    round_to_multiples(scales, groups, LEAN, to + half * sizeof(Halves), block.scales, half);
    for (long group = 0; group < groups; group++) {
      broken |= ~(scales[group] < INFINITE);
      round_columns(columns[group][half], scales[group], minimums[group], 0, 0, 15, codes[group].words[half]);
    }
  }
  to = write_group_scales(block, to + header_bytes(matrix.format));
  for (long group = 0; group < groups; group++) to = write_codes(matrix, codes[group], 0, GROUP, to);
  return !any(broken);
}

}  // namespace
}  // namespace forerun
