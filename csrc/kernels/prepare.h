// Turns a row of activations into what a matrix multiplies. A tile's rows alternate, so that it is read in one stream:
//   floats   RUN_FLOATS of each row at a time
//   int8     a group of int16 of each row at a time, with one scale for the whole row
//   int4     a ByteGroup of each row at a time
// Where one instruction takes a dot product, bfloat16 has as many pairs in place of the floats, and int8 is as int4.
#pragma once
#include "elementwise.h"
#include "pack.h"

namespace forerun {
namespace {

constexpr long RUN_FLOATS = 8;

struct ByteGroup {
  int8_t steps[GROUP];
  // Undoes the weights' offset: minus that, times the sum of the steps. Where products are summed in 16-bit lanes, the
  // low half has it for the even pairs of steps and the high half for the odd.
  uint32_t correction;
  float scale;
};
static_assert(sizeof(ByteGroup) == INPUT_GROUP_BYTES[int(Storage::int4)]);

INLINE bool takes_bytes(Storage storage) {
  return storage == Storage::int4 || (DOTS_BYTES && storage == Storage::int8);
}

INLINE char* tile_input(const Product& product, long first_row) {
  const Matrix& matrix = *product.matrix;
  return product.prepared + first_row * matrix.groups * INPUT_GROUP_BYTES[int(matrix.storage)];
}

// Compares bits, so that a NaN wins and reaches the result through the scale.
INLINE float largest_magnitude(const float* x, long count) {
  Ints largest = {};
  for (long i = 0; i < count; i += LANES) largest = max(largest, (Ints)magnitude(load<Floats>(x + i)));
  int32_t bits = max_of(largest);
  return load<float>(&bits);
}

float prepare_shorts(const float* x, long groups, char* to, long stride) {
  float largest = largest_magnitude(x, groups * GROUP), factor = largest > 1e-30f ? 32767 / largest : 0;
  for (long group = 0; group < groups; group++, x += GROUP, to += stride) {
    UNROLLED for (long k = 0; k < GROUP; k += LANES)
        store(to + 2 * k, __builtin_convertvector(nearest_ints(load<Floats>(x + k) * factor), Halves));
  }
  return largest / 32767;
}

void prepare_bytes(const float* x, long groups, uint32_t offset, ByteGroup* to, long stride) {
  for (long group = 0; group < groups; group++, x += GROUP, to += stride) {
    float largest = largest_magnitude(x, GROUP), factor = largest > 1e-30f ? 127 / largest : 0;
    int32_t steps[GROUP];
    Bits sums = {};
    UNROLLED for (long k = 0; k < GROUP; k += LANES) {
      Ints rounded = nearest_ints(load<Floats>(x + k) * factor);
      store(steps + k, rounded);
      sums += (Bits)rounded;
    }
    for (long k = 0; k < GROUP; k++) to->steps[k] = int8_t(steps[k]);
    if constexpr (DOTS_BYTES) {
      to->correction = -offset * sum_of(sums);
    } else {
      uint32_t pairs[2] = {};
      UNROLLED for (long lane = 0; lane < LANES; lane++) pairs[lane / 2 % 2] += sums[lane];
      to->correction = (-offset * pairs[0] & 0xffff) | -offset * pairs[1] << 16;
    }
    to->scale = largest / 127;
  }
}

void prepare(const Product& product, long row, float* scratch) {
  const Matrix& matrix = *product.matrix;
  long width = matrix.groups * GROUP;
  const float* x = product.x.data + (product.sources ? product.sources[row] : row) * product.x.stride;
  if (product.norm.weight || width != matrix.inputs) {
    if (product.norm.weight) normalize(product.norm, x, scratch, matrix.inputs, nullptr);
    else memcpy(scratch, x, matrix.inputs * sizeof(float));
    for (long k = matrix.inputs; k < width; k++) scratch[k] = 0;
    x = scratch;
  }
  long tile = ((row + 1) * product.tiles - 1) / product.rows;
  long first = product.starts[tile], rows = product.starts[tile + 1] - first;
  char* to = tile_input(product, first);
  if (takes_bytes(matrix.storage)) {
    prepare_bytes(x, matrix.groups, matrix.storage == Storage::int4 ? 8 : 128, (ByteGroup*)to + (row - first), rows);
  } else if (matrix.storage == Storage::int8) {
    product.row_scales[row] = prepare_shorts(x, matrix.groups, to + (row - first) * 2 * GROUP, rows * 2 * GROUP);
  } else if (DOTS_BFLOAT16 && matrix.storage == Storage::bfloat16) {
    static_assert(!DOTS_BFLOAT16 || LANES == 2 * RUN_FLOATS);
    for (long k = 0; k < width; k += LANES)
      store_as<Storage::bfloat16>(to + 2 * (k * rows + (row - first) * LANES), load<Floats>(x + k));
  } else {
    for (long k = 0; k < width; k += RUN_FLOATS)
      memcpy((float*)to + k * rows + (row - first) * RUN_FLOATS, x + k, RUN_FLOATS * sizeof(float));
  }
}

}  // namespace
}  // namespace forerun
