// Integer codes of 2 to 6 bits or of 8, as the layouts `groups` and `blocks` keep them.
//
// A unit is eight vectors of codes, with a code in each byte, squeezed into as many vectors as a code has bits. A group
// of a panel takes two units.
#pragma once
#include "byte_dots.h"
#include "source.h"

namespace forerun {
namespace {

constexpr long UNIT_VECTORS = 8;

// The first BITS vectors of a unit, its holders, lie in the low bits of their own bytes. Each other vector is made of
// pieces from the spare bits above those: the holders are shifted, joined by exclusive or, and masked once. The
// holders' own codes then fall among the pieces, which `write_unit` foresees.
struct CodePiece {
  long holder, shift;
  uint32_t spare_bits;  // those of the holder's bytes that belong to this vector; 0 if there is no such piece
};

// The pieces of vector `index` come in the order of falling shifts.
constexpr CodePiece piece_of(long bits, long index, long piece) {
  constexpr CodePiece OF_FIVE_BITS[3][3] = {{{0, 5, 0xe0}, {3, 2, 0x60}, {}},
                                            {{1, 5, 0xe0}, {4, 2, 0x60}, {}},
                                            {{2, 5, 0xe0}, {3, 4, 0x80}, {4, 3, 0x80}}};
  constexpr CodePiece OF_THREE_BITS[2][3] = {{{0, 6, 0xc0}, {2, 4, 0x40}, {}}, {{1, 6, 0xc0}, {2, 5, 0x80}, {}}};
  const long extra = index - bits, shift = index / bits * bits;
  const bool in_one_holder = shift + bits <= 8;
  if (piece >= (in_one_holder ? 1 : 3)) return {};
  if (in_one_holder) return {index % bits, shift, ((1u << bits) - 1) << shift};
  if (bits == 3) return OF_THREE_BITS[index % bits][piece];
  return bits == 5 ? OF_FIVE_BITS[extra][piece] : CodePiece{3 * extra + piece, 6 - 2 * piece, 0xc0};
}

// One register is enough: each piece is shifted as far as the next, joined with it, and so on.
template <long BITS, long INDEX, long PIECE = 0> INLINE Bits join_pieces(const char* unit, Bits earlier = Bits{}) {
  constexpr CodePiece OWN = piece_of(BITS, INDEX, PIECE), NEXT = piece_of(BITS, INDEX, PIECE + 1);
  const Bits joined = (earlier ^ load<Bits>(unit + OWN.holder * VECTOR_BYTES)) >> (OWN.shift - NEXT.shift);
  if constexpr (NEXT.spare_bits) return join_pieces<BITS, INDEX, PIECE + 1>(unit, joined);
  else return joined;
}

template <long BITS, long INDEX> INLINE Bits unit_vector(const char* unit) {
  constexpr uint32_t MASK = EACH_BYTE * ((1 << BITS) - 1);
  if constexpr (BITS == 8) return load<Bits>(unit + INDEX * VECTOR_BYTES);
  else if constexpr (INDEX < BITS) return masked<MASK>(load<Bits>(unit + INDEX * VECTOR_BYTES));
  else return masked<MASK>(join_pieces<BITS, INDEX>(unit));
}

template <long BITS> INLINE void write_unit(const Bits* vectors, char* unit) {
  repeat<UNIT_VECTORS>([&](auto index) INLINED {
    if constexpr (index.value < BITS) {
      store(unit + index.value * VECTOR_BYTES, vectors[index.value] & EACH_BYTE * ((1u << BITS) - 1));
    } else {
      const Bits wrong = vectors[index.value] ^ unit_vector<BITS, index.value>(unit);
      UNROLLED for (long i = 0; i < 3; i++) {
        const CodePiece piece = piece_of(BITS, index.value, i);
        char* holder = unit + piece.holder * VECTOR_BYTES;
        store(holder, load<Bits>(holder) | (wrong << piece.shift & EACH_BYTE * piece.spare_bits));
      }
    }
  });
}

// The vectors of a unit, in an order in which those that share their bytes follow one another.
constexpr long in_reading_order(long bits, long place) {
  constexpr long OF_SIX_BITS[] = {0, 1, 2, 6, 3, 4, 5, 7};
  return bits == 4 ? place / 2 + place % 2 * 4 : bits == 6 ? OF_SIX_BITS[place] : place;
}

// With 32 registers, a tall tile takes one strip at a time, so each strip has a unit to itself. With 16, a tile always
// takes both, and a unit has half a group of each.
constexpr bool STRIPS_APART = REGISTERS == 32;
constexpr long unit_of(long strip, long step) { return STRIPS_APART ? strip : step / 4; }
constexpr long vector_of(long bits, long strip, long step) {
  return STRIPS_APART ? in_reading_order(bits, step) : strip * 4 + step % 4;
}

template <long BITS, long STRIP, long STEP> INLINE Bits load_codes(const char* group) {
  return unit_vector<BITS, vector_of(BITS, STRIP, STEP)>(group + unit_of(STRIP, STEP) * BITS * VECTOR_BYTES);
}

INLINE long codes_bytes(const Format& format) { return 2 * format.bits * VECTOR_BYTES; }

// Calls body(value) with the value, which is one of these, as a type.
template <long FIRST, long... OTHERS, class Body> INLINE void with_one_of(long value, Body body) {
  if constexpr (sizeof...(OTHERS) > 0)
    if (value != FIRST) return with_one_of<OTHERS...>(value, body);
  body(Constant<FIRST>{});
}

template <class Body> INLINE void with_bits(long bits, Body body) { with_one_of<4, 5, 6, 8, 3, 2>(bits, body); }

// Signed instructions take the widest codes with their top bit flipped.
INLINE uint32_t flipped_bits(const Format& format) {
  return DOTS_BYTES && format.bits == 8 ? EACH_BYTE * (128 - BYTE_CENTRE) : 0;
}

// Returns where the group ends.
char* write_codes(const Format& format, const GroupCodes& codes, char* to) {
  with_bits(format.bits, [&](auto bits) {
    Bits units[2][UNIT_VECTORS];
    UNROLLED for (long i = 0; i < 2 * STEPS; i++) {
      const long strip = i / STEPS, step = i % STEPS;
      units[unit_of(strip, step)][vector_of(bits.value, strip, step)] = codes.steps[strip][step] ^ flipped_bits(format);
    }
    for (long unit = 0; unit < 2; unit++) write_unit<bits.value>(units[unit], to + unit * bits.value * VECTOR_BYTES);
  });
  return to + codes_bytes(format);
}

// The GROUP levels of one output.
void read_levels(const Format& format, const char* group, long strip, long lane, float* levels) {
  GroupCodes codes;
  with_bits(format.bits, [&](auto bits) {
    repeat<2 * STEPS>([&](auto i) INLINED {
      constexpr long STRIP = i.value / STEPS, STEP = i.value % STEPS;
      codes.steps[STRIP][STEP] = load_codes<decltype(bits)::value, STRIP, STEP>(group);
    });
  });
  for (long k = 0; k < GROUP; k++) {
    const int code = (codes.steps[strip][k / 4][lane] ^ flipped_bits(format)) >> k % 4 * 8 & 255;
    levels[k] = float(format.has_table ? format.table[code] : code - format.zero);
  }
}

// Without a dot product of bytes, the sums have 16 bits, which leaves a level 5 bits, or 6 over half a group. Wider
// levels are then multiplied in two planes, the second worth 16 times the first.
constexpr long PLANE = 16;

// What the bytes that are multiplied exceed a centred level by, in each plane.
INLINE int centre_of(const Format& format) {
  if (DOTS_BYTES && (format.has_table || format.bits == 8)) return BYTE_CENTRE;
  return format.has_table ? 16 : format.bits == 8 ? 8 : 1 << (format.bits - 1);
}

// Whether a table of levels, if the format has one, is all that stands between a code and its scale.
bool has_plain_table(const Format& format) {
  if (!format.has_table) return true;
  for (int8_t level : format.table)
    if (level == -128) return false;
  return (format.bits == 3 || format.bits == 4) && !format.zero && format.offset == Offset::none;
}

// Sets the matrix's planes, and for each the bytes that stand for the codes of a table.
void choose_planes(Matrix& matrix) {
  const Format& format = matrix.format;
  bool wide = format.bits == 8;
  for (int8_t level : format.table) wide |= level < -16 || level > 16;
  matrix.planes = wide && !DOTS_BYTES ? 2 : 1;
  for (long code = 0; format.has_table && code < 16; code++) {
    const int high = matrix.planes == 2 ? (format.table[code] + 8) >> 4 : 0;
    matrix.tables[0][code] = uint8_t(format.table[code] - PLANE * high + centre_of(format));
    matrix.tables[1][code] = uint8_t(high + centre_of(format));
  }
}

// Where a tile has few rows, unpacking the codes is a tenth to a fifth of its work. So a panel that many tiles read is
// first expanded: it is copied with a byte for each code.
constexpr bool EXPANDS = !STRIPS_APART;
constexpr long EXPANDED_GROUP_BYTES = 2 * STEPS * VECTOR_BYTES;

// Expands a panel that has so many other bytes before each block's codes, and before each group's.
void expand_codes(const Matrix& matrix, const char* from, long before_block, long before_group, char* to) {
  const long groups = matrix.groups, block = matrix.format.block / GROUP;
  with_bits(matrix.format.bits, [&](auto bits) INLINED {
    for (long group = 0, next_block = 0; group < groups; group++) {
      const char* codes = from + before_group;
      if (group == next_block) codes += before_block, next_block += block;
      for (; from != codes; from += sizeof(Halves), to += sizeof(Halves)) store(opaque(to), load<Halves>(from));
      repeat<2 * STEPS>([&](auto i) INLINED {
        store(to + i.value * VECTOR_BYTES, load_codes<decltype(bits)::value, i.value % 2, i.value / 2>(from));
      });
      from += 2 * bits.value * VECTOR_BYTES, to += EXPANDED_GROUP_BYTES;
    }
  });
}

// How a group's codes become the bytes that are multiplied.
template <long CODE_BITS, bool HAS_TABLE, bool IS_EXPANDED> struct Codes {
  static constexpr bool TABLE = HAS_TABLE, EXPANDED = IS_EXPANDED, PLANES = !DOTS_BYTES && (TABLE || CODE_BITS == 8);
  static constexpr long BITS = CODE_BITS, UNIT_BYTES = (EXPANDED ? 8 : BITS) * VECTOR_BYTES;

  // One step of WIDTH strips. For one strip, `group` is that strip's unit.
  template <long STEP, long WIDTH>
  static INLINE void read(const Matrix& matrix, const char* group, long plane, Bits (&bytes)[WIDTH]) {
    if constexpr (EXPANDED) {
      UNROLLED for (long strip = 0; strip < WIDTH; strip++)
          bytes[strip] = load<Bits>(group + (2 * STEP + strip) * VECTOR_BYTES), settle(bytes[strip]);
    } else if constexpr (BITS == 4 && !STRIPS_APART) {
      Bits both = load<Bits>(group + STEP * VECTOR_BYTES);
      settle(both);
      bytes[0] = masked<15 * EACH_BYTE>(both), bytes[1] = masked<15 * EACH_BYTE>(both >> 4);
    } else {
      repeat<WIDTH>([&](auto strip) INLINED { bytes[strip.value] = load_codes<BITS, strip.value, STEP>(group); });
    }
    if constexpr (TABLE) {
      const Bits table = in_each_quarter(matrix.tables[plane]);
      UNROLLED for (Bits& each : bytes) each = shuffle_bytes(table, each);
    } else if constexpr (PLANES) {
      UNROLLED for (Bits& each : bytes) each = masked<15 * EACH_BYTE>(each >> 4 * plane);
    }
  }
};

}  // namespace
}  // namespace forerun
