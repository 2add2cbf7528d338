// The header of a block, in every quantized layout. A block is a run of inputs that share a float scale. Its header has
// the scales of both strips, and then their minimums or their zero points, if the format has any.
#pragma once
#include "../maths.h"

namespace forerun {
namespace {

INLINE long scales_bytes(Storage type) { return 2 * LANES * (type == Storage::float32 ? 4 : 2); }

INLINE long header_bytes(const Format& format) {
  long scales = scales_bytes(format.scale_type);
  return scales + (format.offset == Offset::minimum ? scales : format.offset == Offset::zero_point ? 2 * LANES : 0);
}

INLINE bool has_whole_groups(const Format& format) {
  return format.block >= GROUP && format.block % GROUP == 0 && format.scale_type < Storage::int8;
}

// The bytes of a panel that has `block_bytes` for each block and `group_bytes` for each group.
INLINE long panel_bytes(const Matrix& matrix, long block_bytes, long group_bytes) {
  return (matrix.groups * GROUP + matrix.format.block - 1) / matrix.format.block * block_bytes +
         matrix.groups * group_bytes;
}

INLINE Floats load_scales(Storage type, const char* header, long strip) {
  if (__builtin_expect(type == Storage::float16, 1)) return load_as<Storage::float16>(header + strip * sizeof(Halves));
  if (type == Storage::bfloat16) return load_as<Storage::bfloat16>(header + strip * sizeof(Halves));
  return load<Floats>(header + strip * VECTOR_BYTES);
}

// These two are zero for a format that has none.
INLINE Floats load_minimums(const Format& format, const char* header, long strip) {
  if (format.offset != Offset::minimum) return Floats{};
  return load_scales(format.scale_type, header + scales_bytes(format.scale_type), strip);
}
INLINE Floats load_zero_points(const Format& format, const char* header, long strip) {
  if (format.offset != Offset::zero_point) return Floats{};
  return to_floats(widen_bytes(header + scales_bytes(format.scale_type) + strip * LANES) & 255);
}

}  // namespace
}  // namespace forerun
