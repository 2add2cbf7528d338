// Writes quantized weights into their panels as they are, and reads them back. layout.h has the bytes.
#pragma once
#include "layout.h"

namespace forerun {
namespace {

// One group of a panel: for each vector of outputs, four inputs to a lane.
struct GroupCodes {
  Bits words[2][GROUP / 4];
};

// A block's integer scales and minimums, for each group and each vector of outputs.
struct GroupScales {
  Bits scales[MOST_GROUPS][2], minimums[MOST_GROUPS][2];
};

// Signed instructions take the widest codes with their top bit flipped.
INLINE uint32_t flipped_bits(const Format& format) {
  return DOTS_BYTES && format.bits == 8 ? EACH_BYTE * (128 - BYTE_CENTRE) : 0;
}

// Some inputs of a group: whole units, or all of them in a layout without units. Returns where they end.
char* write_codes(const Matrix& matrix, const GroupCodes& codes, long first, long count, char* to) {
  if (matrix.layout == Layout::fp8) {
    for (long k = 0; k < GROUP; k++)
      for (long half = 0; half < 2; half++, to += LANES)
        store(to, __builtin_convertvector(codes.words[half][k / 4] >> k % 4 * 8, LaneBytes));
  } else if (matrix.layout == Layout::shorts) {
    for (long k = 0; k < GROUP; k += 2)
      for (long half = 0; half < 2; half++, to += sizeof(Halves))
        store(to, __builtin_convertvector((codes.words[half][k / 4] ^ 128 * EACH_BYTE) >> k % 4 * 8, Halves));
  } else {
    for (long k = first; k < first + count; k += UNIT, to += matrix.format.bits * VECTOR_BYTES) {
      Bits unit[UNIT_VECTORS];
      for (long i = 0; i < UNIT_VECTORS; i++) unit[i] = codes.words[i / 4][k / 4 + i % 4] ^ flipped_bits(matrix.format);
      with_bits(matrix.format.bits, [&](auto bits) { write_unit<bits.value>(unit, to); });
    }
  }
  return to;
}

char* write_group_scales(const GroupScales& block, char* to) {
  Bits unit[UNIT_VECTORS];
  for (long group = 0; group < MOST_GROUPS; group++) {
    long even = group & ~1L, half = group % 2;
    unit[group] = block.scales[group][0] | block.minimums[even][half] << 8 | block.scales[group][1] << 16 |
                  block.minimums[even + 1][half] << 24;
  }
  write_unit<GROUP_SCALE_BITS>(unit, to);
  return to + GROUP_SCALE_BITS * VECTOR_BYTES;
}

// The index-th float of each row. False if one is not finite.
bool write_scales(const QuantizedRow* rows, const char* QuantizedRow::*field, Storage type, long index, char* to) {
  for (long row = 0; row < 2 * LANES; row++) {
    const char* from = rows[row].*field;
    if (type == Storage::float32) store(to + 4 * row, from ? load<uint32_t>(from + 4 * index) : 0);
    else store(to + 2 * row, from ? load<uint16_t>(from + 2 * index) : uint16_t(0));
  }
  Pair scales = load_scales(type, to);
  return !any(~((magnitude(scales.first) < INFINITE) & (magnitude(scales.second) < INFINITE)));
}

// The index-th byte of each row, with a lane's two outputs side by side.
char* write_bytes(const QuantizedRow* rows, const char* QuantizedRow::*field, long index, char* to) {
  for (long row = 0; row < 2 * LANES; row++)
    to[row % LANES * 2 + row / LANES] = rows[row].*field && index >= 0 ? (rows[row].*field)[index] : 0;
  return to + 2 * LANES;
}

// False if one needs more bits than there are.
bool read_group_scales(const QuantizedRow* rows, long first, long count, GroupScales& block) {
  uint32_t scales[MOST_GROUPS][2 * LANES] = {}, minimums[MOST_GROUPS][2 * LANES] = {}, seen = 0;
  for (long row = 0; row < 2 * LANES; row++) {
    for (long group = 0; rows[row].codes && group < count; group++) {
      seen |= scales[group][row] = uint8_t(rows[row].group_scales[first + group]);
      seen |= minimums[group][row] = uint8_t(rows[row].group_minimums[first + group]);
    }
  }
  memcpy(block.scales, scales, sizeof scales);
  memcpy(block.minimums, minimums, sizeof minimums);
  return seen >> GROUP_SCALE_BITS == 0;
}

void read_codes(const QuantizedRow* rows, long start, long inputs, GroupCodes& codes) {
  for (long row = 0; row < 2 * LANES; row++) {
    char padded[GROUP];
    const char* from = padded;
    if (rows[row].codes && start + GROUP <= inputs) {
      from = rows[row].codes + start;
      __builtin_prefetch(from + 2 * CACHE_LINE);
    } else {
      memset(padded, 0, sizeof padded);
      if (rows[row].codes) memcpy(padded, rows[row].codes + start, inputs - start);
    }
    char* to = (char*)codes.words[row / LANES] + row % LANES * 4;
    UNROLLED for (long k = 0; k < GROUP / 4; k++) store(to + k * VECTOR_BYTES, load<uint32_t>(from + 4 * k));
  }
}

// E4M3 has one pattern that is not a number, with either sign.
INLINE bool holds_nan(const GroupCodes& codes) {
  Bits found = {};
  for (const auto& half : codes.words)
    for (Bits word : half) found |= (word & 127 * EACH_BYTE) + EACH_BYTE;
  return any((found & 128 * EACH_BYTE) != 0);
}

bool pack_quantized(const Matrix& matrix, long panel, const QuantizedRow* rows) {
  const Format& format = matrix.format;
  const bool minimums = format.offset == Offset::minimum;
  const long run = format.group && !minimums ? format.group : GROUP;
  char* to = matrix.data + panel * matrix.panel_bytes;
  bool fits = true;
  for (long start = 0; start < matrix.inputs; start += GROUP) {
    if (start % format.block == 0) {
      long block = start / format.block;
      char* offsets = to + scales_bytes(format.scale_type);
      fits &= write_scales(rows, &QuantizedRow::scales, format.scale_type, block, to);
      if (minimums) fits &= write_scales(rows, &QuantizedRow::offsets, format.scale_type, block, offsets);
      if (format.offset == Offset::zero_point) write_bytes(rows, &QuantizedRow::offsets, block, offsets);
      to += header_bytes(format);
      if (format.group && minimums) {
        GroupScales scales;
        long first = start / GROUP;
        fits &= read_group_scales(rows, first, min(format.block / GROUP, matrix.groups - first), scales);
        to = write_group_scales(scales, to);
      }
    }
    GroupCodes codes;
    read_codes(rows, start, matrix.inputs, codes);
    if (format.fp8) fits &= !holds_nan(codes);
    for (long k = 0; k < GROUP; k += run) {
      if (format.group && !minimums)
        to = write_bytes(rows, &QuantizedRow::group_scales, start + k < matrix.inputs ? (start + k) / run : -1, to);
      to = write_codes(matrix, codes, k, run, to);
    }
  }
  return fits;
}

// E4M3 as float16 has its exponent's bias 8 too high.
constexpr float FP8_SCALE = 256;

// Both vectors for one input, over FP8_SCALE.
INLINE Pair load_fp8(const char* from) {
  Bits bits = masked<0xbf80bf80>((Bits)((UnsignedShorts)widen(load<BytePairs>(from)) << 7));
  return {from_half(half_of<0>(bits)), from_half(half_of<1>(bits))};
}

// The levels of one output for `UNIT` inputs. Returns where they end.
const char* read_levels(const Matrix& matrix, const char* from, long half, long lane, float* levels) {
  const Format& format = matrix.format;
  if (matrix.layout == Layout::fp8) {
    for (long k = 0; k < UNIT; k++) {
      Pair both = load_fp8(from + k * 2 * LANES);
      levels[k] = (half ? both.second : both.first)[lane] * FP8_SCALE;
    }
  } else if (matrix.layout == Layout::shorts) {
    for (long k = 0; k < UNIT; k++) levels[k] = int8_t(from[k / 2 * VECTOR_BYTES + (half * LANES + lane) * 2 + k % 2]);
  } else {
    Bits unit[UNIT_VECTORS];
    with_bits(format.bits, [&](auto bits) { read_unit<bits.value>(from, unit); });
    for (long k = 0; k < UNIT; k++) {
      int code = (unit[half * 4 + k / 4][lane] ^ flipped_bits(format)) >> k % 4 * 8 & 255;
      levels[k] = float(format.has_table ? format.table[code] : code - format.zero);
    }
  }
  return from + format.bits * VECTOR_BYTES;
}

// In the order of operations of ops.blocks, so that the values are the same.
void unpack_quantized(const Matrix& matrix, const char* from, long half, long lane, float* row) {
  const Format& format = matrix.format;
  const bool minimums = format.offset == Offset::minimum;
  auto own_scale = [&](const char* scales) {
    Pair both = load_scales(format.scale_type, scales);
    return (half ? both.second : both.first)[lane];
  };
  for (long first = 0; first < matrix.inputs; first += format.block) {
    const char* offsets = from + scales_bytes(format.scale_type);
    const float block_scale = own_scale(from), block_minimum = minimums ? own_scale(offsets) : 0;
    const float zero_point = format.offset == Offset::zero_point ? uint8_t(offsets[2 * lane + half]) : 0;
    float scale = block_scale, minimum = block_minimum;
    from += header_bytes(format);
    Bits group_scales[UNIT_VECTORS] = {};
    if (format.group && minimums) {
      read_unit<GROUP_SCALE_BITS>(from, group_scales);
      from += GROUP_SCALE_BITS * VECTOR_BYTES;
    }
    for (long start = first; start < min(first + format.block, matrix.inputs); start += UNIT) {
      if (long group = (start - first) / GROUP; format.group && minimums) {
        scale = block_scale * float(group_scales[group][lane] >> 16 * half & 255);
        minimum = block_minimum * float(group_scales[(group & ~1L) + half][lane] >> (8 + group % 2 * 16) & 255);
      } else if (format.group && start % format.group == 0) {
        scale = block_scale * int8_t(from[2 * lane + half]), from += 2 * LANES;
      }
      float levels[UNIT];
      from = read_levels(matrix, from, half, lane, levels);
      for (long k = 0; k < min(UNIT, matrix.inputs - start); k++)
        row[matrix.order ? matrix.order[start + k] : start + k] = scale * (levels[k] - zero_point) - minimum;
    }
  }
}

}  // namespace
}  // namespace forerun
