// Turns a row of activations into what a matrix multiplies. A tile's rows alternate, so that it is read in one stream:
//   floats, fp8      RUN_FLOATS of each row at a time, or as many pairs where bfloat16 has a dot product
//   shorts           a group of int16 of each row at a time, with one scale for the whole row
//   groups, blocks   a ByteGroup of each row at a time
#pragma once
#include "elementwise.h"
#include "layout.h"

namespace forerun {
namespace {

INLINE char* tile_input(const Product& product, long first_row) {
  return product.prepared + first_row * product.matrix->row_bytes;
}

float prepare_shorts(const float* x, long groups, char* to, long stride) {
  float largest = largest_magnitude(x, groups * GROUP), factor = largest > 1e-30f ? LARGEST_SHORT / largest : 0;
  for (long group = 0; group < groups; group++, x += GROUP, to += stride) {
    UNROLLED for (long k = 0; k < GROUP; k += LANES)
        store(to + 2 * k, __builtin_convertvector(nearest_ints(load<Floats>(x + k) * factor), Halves));
  }
  return largest / LARGEST_SHORT;
}

// Sums of steps: of those in even pairs, and of those in odd pairs.
struct StepSums {
  int32_t even, odd;

  int32_t all() const { return even + odd; }
  StepSums operator+(StepSums other) const { return {even + other.even, odd + other.odd}; }
  uint32_t correction(int centre) const {
    return DOTS_BYTES ? uint32_t(-centre * all()) : (uint32_t(-centre * even) & 0xffff) | uint32_t(-centre * odd) << 16;
  }
};

INLINE StepSums round_unit(const float* x, float factor, int8_t* to) {
  using Quad = int32_t __attribute__((vector_size(16)));
  int32_t steps[UNIT];
  UNROLLED for (long k = 0; k < UNIT; k += LANES) store(steps + k, nearest_ints(load<Floats>(x + k) * factor));
  for (long k = 0; k < UNIT; k++) to[k] = int8_t(steps[k]);
  Quad sums = load<Quad>(steps) + load<Quad>(steps + 4) + load<Quad>(steps + 8) + load<Quad>(steps + 12);
  return {sums[0] + sums[1], sums[2] + sums[3]};
}

// Returns the row's scale, which only Layout::groups has.
float prepare_bytes(const Matrix& matrix, const float* x, ByteGroup* to, long stride) {
  const Format& format = matrix.format;
  const float row_largest = format.group ? 0 : largest_magnitude(x, matrix.groups * GROUP);
  const float per_multiple = row_largest > 1e-28f ? LARGEST_SHORT / row_largest : 0;
  const long block = format.block / GROUP;
  const int centre = centre_of(format);
  for (long left = matrix.groups; left > 0; left -= block) {
    const long groups = min(left, block);
    ByteGroup* first = to;
    float largest = format.group ? largest_magnitude(x, groups * GROUP) : 0, block_sum = 0;
    for (long group = 0; group < groups; group++, x += GROUP, to += stride) {
      float factor = largest > 1e-30f ? 127 / largest : 0, multiple = 0;
      if (format.group) {
        to->scale = largest / 127;
      } else {
        multiple = float(int(min(LARGEST_SHORT - 1, largest_magnitude(x, GROUP) * per_multiple)) + 1);
        factor = 127 * per_multiple / multiple;
        if (DOTS_BYTES) to->scale = multiple;
        else to->multiples[0] = to->multiples[1] = int16_t(multiple);
      }
      const StepSums low = round_unit(x, factor, to->steps), high = round_unit(x + UNIT, factor, to->steps + UNIT);
      const int32_t sum = (low + high).all();
      block_sum += multiple * float(sum);
      if (format.group && format.offset == Offset::minimum) {
        to->step_sums[0] = int16_t(sum), to->step_sums[1] = 0;
        if (group % 2) to[-stride].step_sums[1] = int16_t(sum);
      } else if (format.group == UNIT) {
        to->corrections[0] = low.correction(centre), to->corrections[1] = high.correction(centre);
      } else {
        to->corrections[0] = (low + high).correction(centre);
      }
    }
    if (!format.group) store(first->corrections + 1, block_sum);
  }
  return row_largest / LARGEST_SHORT / 127;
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
  if (matrix.order) {
    for (long k = 0; k < width; k++) scratch[width + k] = k < matrix.inputs ? x[matrix.order[k]] : 0;
    x = scratch + width;
  }
  long tile = ((row + 1) * product.tiles - 1) / product.rows;
  long first = product.starts[tile], rows = product.starts[tile + 1] - first;
  char* to = tile_input(product, first);
  if (matrix.layout >= Layout::groups) {
    product.row_scales[row] = prepare_bytes(matrix, x, (ByteGroup*)to + (row - first), rows);
  } else if (matrix.layout == Layout::shorts) {
    product.row_scales[row] = prepare_shorts(x, matrix.groups, to + (row - first) * 2 * GROUP, rows * 2 * GROUP);
  } else if (DOTS_BFLOAT16 && matrix.layout == Layout::floats && matrix.format.scale_type == Storage::bfloat16) {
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
