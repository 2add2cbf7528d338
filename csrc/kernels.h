// What the core asks of an instruction set. Plain data only: an inline function here would be compiled once for each
// instruction set, and the linker would keep whichever copy it met first.
#pragma once
#include <cstdint>

namespace forerun {

constexpr long GROUP = 32;       // ops.types.QUANTIZATION_GROUP; every matrix pads its inputs to whole groups
constexpr long PAGE_SLOTS = 16;  // step.PAGE_SLOTS
constexpr long CACHE_LINE = 64;
constexpr long PREFETCH_DISTANCE = 3072;  // bytes of weights that are fetched ahead of their use
constexpr long PAGE_SCALES_BYTES = 2 * PAGE_SLOTS * sizeof(float);  // at the end of a page of int8 keys

enum class Storage { float32, float16, bfloat16, int8, int5, int4 };
enum class Activation { none, gelu_tanh, relu2, swiglu, geglu, clamped_swiglu };  // gated from swiglu on
enum class Function { identity, silu, sigmoid, gelu_tanh, tanh, signed_sqrt };

enum class Offset { none, minimum, zero_point };

// ops.blocks.BlockFormat. Floats have 16 or 32 bits, and are of `scale_type`.
struct Format {
  long bits, block, group;
  int zero;
  Offset offset;
  Storage scale_type;
  bool fp8 = false, has_table = false;
  int8_t table[16] = {};
};

// What floats are rounded to.
constexpr Format INT8_FORMAT{8, GROUP, 0, 128, Offset::none, Storage::float16};
constexpr Format INT5_FORMAT{5, GROUP, 0, 16, Offset::none, Storage::float16};
constexpr Format INT4_FORMAT{4, GROUP, 0, 8, Offset::none, Storage::float16};

// Panels, one after another. A panel holds two vectors of outputs for every input; with a gate, the gate and then the
// up projection of the same outputs.
struct Matrix {
  Format format;
  Activation activation;
  bool gate_only;  // it has no up projection: that is in the result already
  long inputs, outputs, groups, panels;
  char* data = nullptr;
  float* bias = nullptr;     // in the panels' order, or null
  int32_t* order = nullptr;  // the input of each column, or null

  // Kernels::lay_out chooses the rest.
  long layout = 0;                    // a place in the table of kernels/matmul.h
  long panel_bytes = 0;
  long group_bytes = 0;               // of a panel, for each GROUP inputs: the mean, rounded up
  long tile_rows = 0, row_bytes = 0;  // of the prepared activations
  long planes = 0;
  uint8_t tables[2][16] = {};  // for each plane, the bytes that stand for the codes
};

// One row of a checkpoint's matrix. Padding has no data.
struct SourceRow {
  const void* data;
  Storage storage;
};

// The same for ops.blocks.QuantizedMatrix. `offsets` are its minimums or its zero points.
struct QuantizedRow {
  const char *codes, *scales, *offsets, *group_scales, *group_minimums;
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
struct MatMul {
  const Matrix* matrix;
  Norm norm;
  Rows x;
  const long* sources;  // for each row, which of x's it is; null if they are the same
  Rows residual;        // or no data
  Rows y;
  long rows;
  long tiles = 0;
  const long* starts = nullptr;  // of each tile: tile * rows / tiles, for tile from 0 to `tiles`
  char* prepared = nullptr;      // x, tile by tile, in the form that the matrix's layout multiplies
  float* row_scales = nullptr;   // the factor that `prepared` leaves out of each row
};

struct Attention {
  long heads, kv_heads, head_dim;
  float scale;
  long window;         // 0 for none
  const float* sinks;  // one for each head, or null
};

// Each is [layers][kv_heads][pages]. kernels/head_cache.h has the bytes of a page.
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
};

// Attention is summed over each SPAN positions by itself, and the spans' sums are merged in order. The borders depend
// on the position alone, so a result is the same whether one thread takes all of a query's spans or many share them.
constexpr long SPAN = 256;
// For each query, a span leaves its weighted values, and in a last cache line its largest score and its total weight.
constexpr long SPAN_EXTRA_FLOATS = 16;
// Room for one query's scores: a span, and guesses whose slots lie past it. An odd number of double lines keeps the
// queries' scores in different sets of the cache.
constexpr long SCORE_STRIDE = SPAN + 96;

// Consecutive queries of one sequence that share a key head. Query i is member i % share of row i / share.
struct QueryTile {
  long kv_head, first, count;
};

// One head of a recurrence. Its state is [padded_dim / (2 * lanes)][key_dim][2 * lanes]. A token's record is its
// key, its update (padded_dim floats) and its decay.
struct DeltaHead {
  long key_dim, value_dim, padded_dim;
};

// What one token brings to one such head; see ops.operations.GatedDeltaRule.
struct DeltaInput {
  const float *query, *key, *value;
  float beta, decay;
};

// The same for ops.operations.SelectiveScan.
struct ScanInput {
  const float *query, *key, *value;
  float step, decay, skip;
};

struct RowSamplingParams {
  double temperature;
  long top_k;
  double top_p, min_p;
  uint64_t key;
};

struct Choice {
  int32_t token;
  float score;
};

constexpr long PEAK_RUN = 256;
constexpr float LEAST_NOISE = -3, MOST_NOISE = 23;  // ops.noise cannot pass these

// A chunk of a row of logits, from the token `first`. A peak is the largest of PEAK_RUN logits, or NaN if one is.
struct Logits {
  const float* data;
  float* peaks;
  long first, count;
};

// What is known of a row of logits.
struct Bounds {
  float top;            // the largest; if it is not finite, the row has no choice
  float floor;          // the filters drop every logit below this
  float shortlisted;    // top_k and top_p will drop those below this too; NaN if neither is set
  float score_to_beat;  // enough tokens are known to score higher
};

struct Shortlist {
  long count;
  double other_weight;  // of the logits that reach the floor but not the list, where the top logit weighs 1
};

// All that an instruction for dot products changes.
struct MatMulKernels {
  // False if no layout holds the matrix's format.
  bool (*lay_out)(Matrix&);
  // Takes 2 * lanes rows, of one of the two kinds. False if the format cannot hold some value.
  bool (*pack)(const Matrix&, long panel, const SourceRow* floats, const QuantizedRow* quantized);
  // One output's weights in the columns from `first`, where a block begins, to `end`. It writes `columns + first` on.
  void (*unpack)(const Matrix&, long output, long first, long end, float* columns);
  // Scratch: 2 * groups * GROUP floats.
  void (*prepare)(const MatMul&, long row, float* scratch);
  // Scratch: 2 * panel_bytes.
  void (*multiply)(const MatMul&, long panel, long first_tile, long end_tile, char* scratch);
};

struct Kernels : MatMulKernels {
  const char* name;
  long lanes;
  long tile_rows;  // the most queries whose sums fit in registers

  // These three take `count` floats. `mean_square` is null, or stands in for that of the floats.
  void (*normalize)(const Norm&, const float* from, float* to, long count, const float* mean_square);
  float (*dot)(const float* first, const float* second, long count);
  void (*map)(Function, float scale, const float* weights, const float* from, float* to, long count);
  // `angles` has the cosines of `pairs` angles, and then their sines.
  void (*rotate)(const float* angles, long pairs, long heads, long head_dim, const float* from, float* to);
  // In these two, `head` counts through the layers. For `move`, a slot counts through the pages.
  void (*store)(const Pages&, long head, const Row* rows, long count, Rows keys, Rows values);
  void (*move)(const Pages&, long head, long source, long destination);
  // Writes `sums`: [spans][queries][value_dim + SPAN_EXTRA_FLOATS]. Scratch: tile_rows * (SCORE_STRIDE + value_dim).
  void (*attend)(const AttentionPass&, const QueryTile&, long first_span, long end_span, float* sums, float* scratch);
  // Writes the result of one query of the tile, from the sums of all the tile's spans. It overwrites those.
  void (*merge_spans)(const AttentionPass&, const QueryTile&, long query, long spans, float* sums);
  // Writes ops.operations.Select's score of each group that ends in this span of the row. Scratch: as for `attend`.
  void (*score_groups)(const AttentionPass&, long row, long group, long span, float* scores, float* scratch);
  // Copies one head's keys and values from these slots to the first `count` slots of head 0 of `copy`.
  void (*copy_slots)(const Pages&, long head, const int64_t* table, const long* slots, long count, const Pages& copy,
                     const int64_t* copy_table);
  // One token: writes its record and its result, and the state after it. `to` may be `from`. Scratch: key_dim floats.
  void (*recur)(const DeltaHead&, const DeltaInput&, const float* from, float* to, float* record, float* out,
                float* scratch);
  void (*scan)(const DeltaHead&, const ScanInput&, const float* from, float* to, float* record, float* out);
  // The same state, from the record alone.
  void (*apply)(const DeltaHead&, const float* record, const float* from, float* to);

  void (*find_peaks)(const Logits&);
  // Copies the logits that reach `shortlisted`.
  Shortlist (*shortlist)(const Logits&, const RowSamplingParams&, const Bounds&, float* kept);
  // The lowest logit that top_k and top_p keep, from a row's whole shortlist. Scratch: 2 * (count + 2 * lanes) floats.
  float (*filter_floor)(const float* kept, const Shortlist&, float top, const RowSamplingParams&, float* scratch);
  // The chunk's `count` best tokens after the noise, if they can be among the row's. Returns how many it found.
  long (*sample)(const Logits&, const RowSamplingParams&, const Bounds&, long count, Choice* best);
};

extern const Kernels avx512_kernels, avx2_kernels, neon_kernels, generic_kernels;
extern const MatMulKernels avx512_bf16_products, avx512_vnni_products, avx_vnni_products, neon_i8mm_products,
    neon_dot_products;

}  // namespace forerun
