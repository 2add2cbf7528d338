// What the core asks of an instruction set. Plain data only: an inline function here would be compiled once for each
// instruction set, and the linker would keep whichever copy it met first.
#pragma once
#include <cstdint>

namespace forerun {

constexpr long GROUP = 32;       // ops.types.QUANTIZATION_GROUP; every matrix pads its inputs to whole groups
constexpr long PAGE_SLOTS = 16;  // step.PAGE_SLOTS
constexpr long CACHE_LINE = 64;

enum class Storage { float32, float16, bfloat16, int8, int4 };
enum class Activation { none, swiglu, gelu_tanh };

// Indexed by Storage: the bytes that a group takes for one output of a matrix, and at most for one row of input.
constexpr long WEIGHT_GROUP_BYTES[] = {128, 64, 64, 32 + 2, 16 + 2};
constexpr long INPUT_GROUP_BYTES[] = {128, 128, 128, 64, 32 + 8};

// Panels, one after another. A panel holds two vectors of outputs for every input; for SwiGLU, the gate and then the
// up projection of the same outputs.
struct Matrix {
  Storage storage;
  Activation activation;
  long inputs, outputs, groups, panels, panel_bytes;
  char* data;
  float* bias;  // in the panels' order, or null
};

// One row of a checkpoint's matrix. Padding has no data.
struct SourceRow {
  const void* data;
  Storage storage;
};

// Nothing if there is no weight; layer norm if there is a bias; else RMS norm.
struct Norm {
  const float* weight;
  const float* bias;
  float eps;
};

// y = activation(norm(x) @ matrix.T + bias).
struct Product {
  const Matrix* matrix;
  Norm norm;
  const float* x;
  float* y;
  bool add;  // to what y holds
  long rows, tiles;
  const long* starts;  // of each tile: tile * rows / tiles, for tile from 0 to `tiles`
  char* prepared;      // x, tile by tile, in the form that the matrix's storage multiplies
  float* row_scales;   // of `prepared`, for int8
};

struct Attention {
  long heads, kv_heads, head_dim;
  float scale;
  long window;               // 0 for none
  const float* frequencies;  // null for no rotation
  float gain;
  Norm query_norm, key_norm;
};

// Each is [layers][kv_heads][pages]. A key page is [head_dim][PAGE_SLOTS]; a value page is [PAGE_SLOTS][value_dim].
struct Pages {
  Storage storage;
  long layers, kv_heads, pages, head_dim, value_dim;
  char *keys, *values;
};

// One row of ops.types.Batch.
struct Row {
  const int64_t* table;
  long position, slot, prefix;
  uint64_t mask;
};

// One layer's attention in one pass.
struct AttentionPass {
  const Attention* attention;
  const Pages* pages;
  long layer;
  const Row* rows;
  const float* rotations;  // for each row, the cosines and then the sines; or null
  float* qkv;
  float* out;
  long score_stride;  // floats: room for the scores of any row, in whole panels
};

// Consecutive queries of one sequence that share a key head. Query i is member i % share of row i / share.
struct QueryTile {
  long kv_head, first, count;
};

struct Draw {
  double temperature;
  long top_k;
  double top_p, min_p;
  uint64_t key;
};

struct Choice {
  int32_t token;
  float score;
};

struct Kernels {
  const char* name;
  long lanes;
  long tile_rows;          // the most rows, or queries, whose sums fit in registers
  long integer_tile_rows;  // the same for quantized weights

  // Takes 2 * lanes rows. False if the storage cannot hold some value.
  bool (*pack)(const Matrix&, long panel, const SourceRow* rows);
  void (*unpack)(const Matrix&, long output, float* row);
  // Scratch: groups * GROUP floats.
  void (*prepare)(const Product&, long row, float* scratch);
  void (*multiply)(const Product&, long panel, long first_tile, long end_tile);
  // Normalizes and rotates the row in place, and stores its keys and values.
  void (*store)(const AttentionPass&, long row);
  // Scratch: tile_rows * (score_stride + 2 * value_dim) floats.
  void (*attend)(const AttentionPass&, const QueryTile&, float* scratch);
  // Returns how many it found. Scratch: 2 * (vocabulary + 2 * lanes) floats.
  long (*choose)(const float* logits, long vocabulary, const Draw&, long count, Choice* best, float* scratch);
};

extern const Kernels avx512_bf16_kernels, avx512_vnni_kernels, avx512_kernels, avx2_kernels,
    neon_kernels, generic_kernels;

}  // namespace forerun
