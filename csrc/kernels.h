// What the core asks of an instruction set. Plain data only: an inline function here would be compiled once for each
// instruction set, and the linker would keep whichever copy it met first.
#pragma once
#include <cstdint>

namespace forerun {

constexpr long GROUP = 32;       // ops.types.QUANTIZATION_GROUP; every matrix pads its inputs to whole groups
constexpr long PAGE_SLOTS = 16;  // step.PAGE_SLOTS
constexpr long CACHE_LINE = 64;

enum class Storage { float32, float16, bfloat16, int8, int4 };
enum class Activation { none, gelu_tanh, swiglu, geglu, clamped_swiglu };  // those from swiglu on have a gate
enum class Function { identity, silu, sigmoid, gelu_tanh, tanh };

// Indexed by Storage: the bytes that a group takes for one output of a matrix, and at most for one row of input.
constexpr long WEIGHT_GROUP_BYTES[] = {128, 64, 64, 32 + 2, 16 + 2};
constexpr long INPUT_GROUP_BYTES[] = {128, 128, 128, 64, 32 + 8};

// Panels, one after another. A panel holds two vectors of outputs for every input; with a gate, the gate and then the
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

// Activations. Row i begins at `data + i * stride`.
struct Rows {
  float* data;
  long stride;
};

// y = residual + activation(norm(x) @ matrix.T + bias).
struct Product {
  const Matrix* matrix;
  Norm norm;
  Rows x;
  const long* sources;  // for each row, which of x's it is; null if they are the same
  Rows residual;        // or no data
  float* y;
  long rows;
  long tiles = 0;
  const long* starts = nullptr;  // of each tile: tile * rows / tiles, for tile from 0 to `tiles`
  char* prepared = nullptr;      // x, tile by tile, in the form that the matrix's storage multiplies
  float* row_scales = nullptr;   // of `prepared`, for int8
};

struct Attention {
  long heads, kv_heads, head_dim;
  float scale;
  long window;         // 0 for none
  const float* sinks;  // one for each head, or null
};

// Each is [layers][kv_heads][pages]. A key page is [head_dim][PAGE_SLOTS]; a value page is [PAGE_SLOTS][value_dim].
struct Pages {
  Storage storage;
  long layers, kv_heads, pages, head_dim, value_dim;
  char *keys, *values;
};

// One row of ops.types.Batch, with the page table of one kind of layer.
struct Row {
  const int64_t* table;
  long slot, prefix;
  uint64_t mask;
};

// One layer's attention in one pass.
struct AttentionPass {
  const Attention* attention;
  const Pages* pages;
  long layer;
  const Row* rows;
  Rows queries;
  float* out;
  long score_stride;  // floats: room for the scores of any row, in whole panels
};

// Consecutive queries of one sequence that share a key head. Query i is member i % share of row i / share.
struct QueryTile {
  long kv_head, first, count;
};

// One head of a gated delta net. Its state is [padded_dim / (2 * lanes)][key_dim][2 * lanes]. A token's record is its
// key, its update (padded_dim floats) and its decay.
struct DeltaHead {
  long key_dim, value_dim, padded_dim;
};

// What one token brings to one such head; see ops.operations.Recur.
struct DeltaInput {
  const float *query, *key, *value;
  float beta, decay;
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
  // These three take `count` floats. `mean_square` is null, or stands in for that of the floats.
  void (*normalize)(const Norm&, const float* from, float* to, long count, const float* mean_square);
  float (*sum_squares)(const float* x, long count);
  void (*map)(Function, float scale, const float* weights, const float* from, float* to, long count);
  // `angles` has the cosines of `pairs` angles, and then their sines.
  void (*rotate)(const float* angles, long pairs, long heads, long head_dim, const float* from, float* to);
  void (*store)(const Pages&, long layer, const Row&, const float* keys, const float* values);
  // Scratch: tile_rows * (score_stride + 2 * value_dim) floats.
  void (*attend)(const AttentionPass&, const QueryTile&, float* scratch);
  // One token: writes its record and its result, and the state after it. `to` may be `from`. Scratch: key_dim floats.
  void (*recur)(const DeltaHead&, const DeltaInput&, const float* from, float* to, float* record, float* out,
                float* scratch);
  // The same state, from the record alone.
  void (*apply)(const DeltaHead&, const float* record, const float* from, float* to);
  // Returns how many it found. Scratch: 2 * (vocabulary + 2 * lanes) floats.
  long (*choose)(const float* logits, long vocabulary, const Draw&, long count, Choice* best, float* scratch);
};

extern const Kernels avx512_bf16_kernels, avx512_vnni_kernels, avx512_kernels, avx2_kernels,
    neon_kernels, generic_kernels;

}  // namespace forerun
