// Matrix multiplication, whatever the layout: the table of layouts, and what comes before and after their sums.
#pragma once
#include "elementwise.h"
#include "layouts/blocks.h"
#include "layouts/floats.h"
#include "layouts/fp8.h"
#include "layouts/groups.h"
#include "layouts/shorts.h"

namespace forerun {
namespace {

// A matrix gets the first that holds its format.
constexpr Layout LAYOUTS[] = {floats::LAYOUT, fp8::LAYOUT, shorts::LAYOUT, groups::LAYOUT, blocks::LAYOUT};

constexpr long TILES_WORTH_EXPANDING = 5;  // with fewer, the copy costs what it saves

bool lay_out(Matrix& matrix) {
  for (const Layout& layout : LAYOUTS) {
    if (!layout.holds(matrix.format)) continue;
    matrix.layout = &layout - LAYOUTS;
    layout.lay_out(matrix);
    matrix.group_bytes = (matrix.panel_bytes + matrix.groups - 1) / matrix.groups;
    return true;
  }
  return false;
}

bool pack(const Matrix& matrix, long panel, const SourceRow* floats, const QuantizedRow* quantized) {
  PanelSource source(matrix, floats, quantized);
  LAYOUTS[matrix.layout].pack(matrix, source, matrix.data + panel * matrix.panel_bytes);
  return source.fits;
}

// Whole blocks of a panel have the bytes of a narrower matrix's panel.
void unpack(const Matrix& matrix, long output, long first, long end, float* columns) {
  const Layout& layout = LAYOUTS[matrix.layout];
  Matrix skipped = matrix, wanted = matrix;
  skipped.groups = first / GROUP, wanted.inputs = end - first;
  layout.lay_out(skipped);
  const char* panel = matrix.data + output / (2 * LANES) * matrix.panel_bytes;
  layout.unpack(wanted, panel + skipped.panel_bytes, output / LANES % 2, output % LANES, columns + first);
}

INLINE char* tile_input(const MatMul& product, long first_row) {
  return product.prepared + first_row * product.matrix->row_bytes;
}

void prepare(const MatMul& product, long row, float* scratch) {
  const Matrix& matrix = *product.matrix;
  const long width = matrix.groups * GROUP;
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
  const long tile = ((row + 1) * product.tiles - 1) / product.rows;
  const long first = product.starts[tile], rows = product.starts[tile + 1] - first;
  product.row_scales[row] = LAYOUTS[matrix.layout].prepare(matrix, x, tile_input(product, first), row - first, rows);
}

INLINE Floats apply_gate(Activation activation, Floats gate, Floats up) {
  if (activation == Activation::swiglu) return silu(gate) * up;
  if (activation == Activation::geglu) return gelu_tanh(gate) * up;
  gate = min(gate, splat(7));
  return gate * sigmoid(1.702f * gate) * (clamp(up, -7, 7) + 1);
}

INLINE bool is_gated(const Matrix& matrix) { return matrix.activation >= Activation::swiglu && !matrix.gate_only; }
INLINE long first_output_of(const Matrix& matrix, long panel) { return panel * (is_gated(matrix) ? LANES : 2 * LANES); }

// Each row's results lie in a line of their own, which `finish` would wait for.
INLINE void fetch_results(const MatMul& product, long panel, long first_row, long rows) {
  const long output = first_output_of(*product.matrix, panel);
  for (long row = first_row; row < first_row + rows; row++) {
    for (long at = output; at < output + 2 * LANES; at += CACHE_LINE / sizeof(float)) {
      __builtin_prefetch(product.y.data + row * product.y.stride + at, 1);
      if (product.residual.data) __builtin_prefetch(product.residual.data + row * product.residual.stride + at);
    }
  }
}

// Applies the rows' scales, the bias and the activation to a tile's sums, and writes them out.
void finish(const MatMul& product, long panel, long first_row, long rows, const RowSums* sums) {
  const Matrix& matrix = *product.matrix;
  const bool gated = is_gated(matrix);
  const long first_output = first_output_of(matrix, panel), left = matrix.outputs - first_output;
  for (long row = first_row; row < first_row + rows; row++, sums++) {
    float* y = product.y.data + row * product.y.stride + first_output;
    auto sum = [&](long strip) INLINED {
      const Floats scaled = (*sums)[strip] * product.row_scales[row];
      return matrix.bias ? scaled + load<Floats>(matrix.bias + (2 * panel + strip) * LANES) : scaled;
    };
    auto write = [&](long at, Floats result) INLINED {
      if (const Rows& residual = product.residual; residual.data)
        result = load_some(residual.data + row * residual.stride + first_output + at, left - at) + result;
      store_some(y + at, result, left - at);
    };
    if (gated) {
      write(0, apply_gate(matrix.activation, sum(0), sum(1)));
      continue;
    }
    UNROLLED for (long strip = 0; strip < 2; strip++) {
      const long at = strip * LANES;
      if (matrix.activation == Activation::none) write(at, sum(strip));
      else if (matrix.gate_only) write(at, apply_gate(matrix.activation, sum(strip), load_some(y + at, left - at)));
      else if (matrix.activation == Activation::relu2) write(at, relu_squared(sum(strip)));
      else write(at, gelu_tanh(sum(strip)));
    }
  }
}

void multiply(const MatMul& product, long panel, long first_tile, long end_tile, char* scratch) {
  const Matrix& matrix = *product.matrix;
  const Layout& layout = LAYOUTS[matrix.layout];
  const long tiles = end_tile - first_tile;
  Panel weights{matrix.data + panel * matrix.panel_bytes, nullptr};
  if (layout.expand && tiles >= TILES_WORTH_EXPANDING)
    layout.expand(matrix, weights.packed, scratch), weights.expanded = scratch;
  Prefetcher ahead{weights.packed + PREFETCH_DISTANCE, Prefetcher::FULL_PACE};
  // Several tiles find this panel in the cache and share the fetching of the next, so that memory is never idle.
  if (tiles > 1) ahead = {weights.packed + matrix.panel_bytes, ahead.pace / tiles};
  for (long tile = first_tile; tile < end_tile; tile++, ahead.next += ahead.stride(matrix.panel_bytes)) {
    const long first = product.starts[tile], rows = product.starts[tile + 1] - first;
    fetch_results(product, panel, first, rows);
    RowSums sums[TILE];
    layout.multiply(matrix, weights, tile_input(product, first), rows, ahead, sums);
    finish(product, panel, first, rows, sums);
  }
}

}  // namespace
}  // namespace forerun
