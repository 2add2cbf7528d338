// The bytes of a panel. A lane is one output, and a panel is two vectors of outputs by all inputs.
//
// Layout::floats has, for each input:
//   float32, float16   the first vector and then the second
//   bfloat16           one vector: the first in the low half of each lane, the second in the high. Where one
//                      instruction takes a dot product: both vectors for each pair of inputs, with two to a lane.
//
// The other layouts go block by block. A block begins with its scales for both vectors, and then its minimums or zero
// points, if it has any. What follows is:
//   shorts   for each pair of inputs, both vectors with two signed bytes to a lane
//   fp8      for each input, a byte for each output
//   groups   a unit for every 16 inputs. That is eight vectors of codes with four inputs to a lane, four for each
//            vector of outputs, squeezed into as many vectors as a code has bits.
//   blocks   units too. With minimums, a unit of 6 bits comes first, with a vector for each group: a lane's even bytes
//            are that group's scales for the two outputs, and its odd bytes are the minimums of a pair of groups, for
//            the first output in an even vector and for the second in an odd one. Without, each group begins with two
//            signed bytes for each lane, its scales.
#pragma once
#include "maths.h"

namespace forerun {
namespace {

constexpr long UNIT = 16, UNIT_VECTORS = 8, MOST_GROUPS = 8, GROUP_SCALE_BITS = 6;
constexpr uint32_t EACH_BYTE = 0x01010101;
constexpr long RUN_FLOATS = 8;

// 32 activations of one row, rounded to steps of `scale`.
struct ByteGroup {
  int8_t steps[GROUP];
  // In Layout::groups the scale is a whole multiple of the row's. Where products are summed in 16-bit lanes, the
  // multiplication that widens them can then apply it.
  union {
    float scale;
    int16_t multiples[2];
  };
  union {
    // What a sum of products starts from, so that the codes count from their centre: minus that, times the sum of the
    // steps. Where products are summed in 16-bit lanes, the low half has it for the even pairs of steps and the high
    // half for the odd. If groups are of 16, the second is for the second of them. In Layout::groups, a block's first
    // group has the float sum of the block's steps times their scales there.
    uint32_t corrections[2];
    int16_t step_sums[2];  // of this group and the next, for the integer minimums
  };
};

template <Storage S> constexpr bool PAIRED = DOTS_BFLOAT16 && S == Storage::bfloat16;

// Both vectors for one input, or for two if they are paired.
template <Storage S> INLINE Pair load_weights(const char* from) {
  if constexpr (PAIRED<S>) {
    return {load<Floats>(from), load<Floats>(from + VECTOR_BYTES)};
  } else if constexpr (S == Storage::bfloat16) {
    return split_bfloat16(from);
  } else {
    return {load_as<S>(from), load_as<S>(from + LANES * ELEMENT_BYTES<S>)};
  }
}

INLINE long scales_bytes(Storage type) { return 2 * LANES * (type == Storage::float32 ? 4 : 2); }

INLINE Pair load_scales(Storage type, const char* from) {
  if (__builtin_expect(type == Storage::float16, 1)) return load_weights<Storage::float16>(from);
  if (type == Storage::float32) return load_weights<Storage::float32>(from);
  return {load_as<Storage::bfloat16>(from), load_as<Storage::bfloat16>(from + sizeof(Halves))};
}

// The scales, and the minimums or zero points.
INLINE long header_bytes(const Format& format) {
  long scales = scales_bytes(format.scale_type);
  return scales + (format.offset == Offset::minimum ? scales : format.offset == Offset::zero_point ? 2 * LANES : 0);
}

// The two shorts of each lane, for the first vector of outputs and the second.
INLINE Pair to_pair(Shorts both) { return {to_floats((Ints)((Bits)both << 16) >> 16), to_floats((Ints)both >> 16)}; }

// The first BITS vectors of a unit lie in the low bits of their own bytes. The bits above those form one stream, from
// which the other vectors are cut.
template <long BITS, long INDEX, long DONE = 0> INLINE Bits unit_vector(const char* unit) {
  if constexpr (BITS == 8) {
    return load<Bits>(unit + INDEX * VECTOR_BYTES);
  } else if constexpr (INDEX < BITS) {
    return masked<EACH_BYTE*((1 << BITS) - 1)>(load<Bits>(unit + INDEX * VECTOR_BYTES));
  } else {
    constexpr long PLACE = (INDEX - BITS) * BITS + DONE, HOLDER = PLACE / (8 - BITS), BIT = BITS + PLACE % (8 - BITS);
    constexpr long COUNT = 8 - BIT < BITS - DONE ? 8 - BIT : BITS - DONE;
    constexpr uint32_t MASK = EACH_BYTE * (((1 << COUNT) - 1) << DONE);
    Bits piece = masked<MASK>(load<Bits>(unit + HOLDER * VECTOR_BYTES) >> (BIT - DONE));
    if constexpr (DONE + COUNT == BITS) return piece;
    else return piece | unit_vector<BITS, INDEX, DONE + COUNT>(unit);
  }
}

template <long BITS> INLINE void read_unit(const char* unit, Bits* vectors) {
  repeat<UNIT_VECTORS>([&](auto i) INLINED { vectors[i.value] = unit_vector<BITS, i.value>(unit); });
}

template <long BITS> INLINE void write_unit(const Bits* vectors, char* unit) {
  UNROLLED for (long holder = 0; holder < BITS; holder++) {
    Bits bytes = vectors[holder] & EACH_BYTE * ((1u << BITS) - 1);
    UNROLLED for (long bit = BITS; bit < 8; bit++) {
      long place = holder * (8 - BITS) + bit - BITS;
      bytes |= (vectors[BITS + place / BITS] >> place % BITS & EACH_BYTE) << bit;
    }
    store(unit + holder * VECTOR_BYTES, bytes);
  }
}

template <class Body> INLINE void with_bits(long bits, Body body) {
  if (bits == 4) body(Constant<4L>{});
  else if (bits == 5) body(Constant<5L>{});
  else if (bits == 6) body(Constant<6L>{});
  else body(Constant<8L>{});
}

// Without an instruction for it, a product takes factors of 5 bits, or 6 over half a group. Wider levels are then
// multiplied in two planes, the second worth 16 times the first.
constexpr long PLANE = 16;

// What the bytes that are multiplied exceed a centred level by, in each plane.
INLINE int centre_of(const Format& format) {
  if (DOTS_BYTES && (format.has_table || format.bits == 8)) return BYTE_CENTRE;
  return format.has_table ? 16 : format.bits == 8 ? 8 : 1 << (format.bits - 1);
}

// The code whose centred level is 0.
INLINE int middle_code(const Format& format) {
  return format.has_table ? 0 : format.bits < 8 ? centre_of(format) : DOTS_BYTES ? 128 : 8 * PLANE + 8;
}

INLINE bool has_offsets(const Format& format) {
  return format.offset != Offset::none || format.zero != middle_code(format);
}

void split_table(Matrix& matrix) {
  const int8_t* levels = matrix.format.table;
  if (!DOTS_BYTES)
    for (long code = 0; code < 16; code++)
      if (levels[code] < -16 || levels[code] > 16) matrix.planes = 2;
  for (long code = 0; code < 16; code++) {
    int high = matrix.planes == 2 ? (levels[code] + 8) >> 4 : 0;
    matrix.tables[0][code] = uint8_t(levels[code] - PLANE * high + centre_of(matrix.format));
    matrix.tables[1][code] = uint8_t(high + centre_of(matrix.format));
  }
}

void lay_out(Matrix& matrix) {
  const Format& format = matrix.format;
  long block_bytes = 0, group_bytes = 2 * LANES * GROUP * format.bits / 8;
  matrix.planes = 1, matrix.tile_rows = BYTE_TILE, matrix.row_bytes = matrix.groups * sizeof(ByteGroup);
  if (format.bits > 8) {
    matrix.layout = Layout::floats, matrix.tile_rows = TILE, matrix.row_bytes = matrix.groups * GROUP * 4;
  } else {
    block_bytes = header_bytes(format);
    bool plain_bytes = format.bits == 8 && format.block == GROUP && format.zero == 128 &&
                       format.offset == Offset::none && format.scale_type == Storage::float16;
    if (format.fp8) {
      matrix.layout = Layout::fp8, matrix.row_bytes = matrix.groups * GROUP * 4;
    } else if (plain_bytes && !DOTS_BYTES) {
      matrix.layout = Layout::shorts, matrix.tile_rows = TILE, matrix.row_bytes = matrix.groups * GROUP * 2;
    } else if (format.group) {
      matrix.layout = Layout::blocks;
      matrix.row_bytes += MOST_GROUPS * sizeof(ByteGroup);  // see BlockSums::finish
      if (format.offset == Offset::minimum) block_bytes += GROUP_SCALE_BITS * VECTOR_BYTES;
      else group_bytes += 2 * LANES * GROUP / format.group;
    } else {
      matrix.layout = Layout::groups;
      if (format.bits == 8 && !DOTS_BYTES) matrix.planes = 2;
    }
    if (format.has_table) split_table(matrix);
  }
  long blocks = (matrix.groups * GROUP + format.block - 1) / format.block;
  matrix.panel_bytes = blocks * block_bytes + matrix.groups * group_bytes;
}

}  // namespace
}  // namespace forerun
