// What a layout of weights provides. A matrix is a series of panels, which a pass reads once and in order. A panel has
// two strips, and a strip is one vector of outputs by all inputs, with an output in each lane.
//
// Each output sums its inputs in ascending order whatever the tile's height, so a token's logits do not depend on its
// batch.
#pragma once
#include "../prefetch.h"
#include "source.h"

namespace forerun {
namespace {

// One row's sums for the two strips of a panel.
using RowSums = Floats[2];

struct Panel {
  const char* packed;
  const char* expanded;  // null, or what Layout::expand made of it
};

struct Layout {
  // Whether it can keep this format's values.
  bool (*holds)(const Format&);
  // Sets the sizes of the matrix's panels, tiles and prepared rows.
  void (*lay_out)(Matrix&);
  // Writes one panel.
  void (*pack)(const Matrix&, PanelSource&, char* panel);
  // Reads back the weights of one output, in the order of the matrix's columns.
  void (*unpack)(const Matrix&, const char* panel, long strip, long lane, float* weights);
  // Writes `x` as row `row` of a tile of `rows`. The rows of a tile alternate, so that it is read in one stream.
  // Returns the factor by which the row's sums must be multiplied.
  float (*prepare)(const Matrix&, const float* x, char* tile, long row, long rows);
  // A panel times a prepared tile.
  void (*multiply)(const Matrix&, const Panel&, const char* tile, long rows, Prefetcher, RowSums* out);
  // Null, or copies a panel into a form that has a byte for each code and is quicker to multiply.
  void (*expand)(const Matrix&, const char* panel, char* to) = nullptr;
};

}  // namespace
}  // namespace forerun
