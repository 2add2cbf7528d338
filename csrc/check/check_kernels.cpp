// Checks each instruction set against scalar maths, without Python, so that it can run under an emulator.
// `make kernels-check` runs it.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <string>

#include "../dispatch.h"
#include "../program.h"

using namespace forerun;
using Floats = std::vector<float>;

namespace {

constexpr int THREADS = 3;
long checks = 0, failures = 0;

void expect(bool holds, const char* what) {
  checks++;
  if (!holds && failures++ < 20) std::printf("FAILED: %s\n", what);
}

Floats random_floats(long count, float spread = 1) {
  static std::mt19937 generator(1);
  std::normal_distribution<float> normal(0, spread);
  Floats values(count);
  for (float& value : values) value = normal(generator);
  return values;
}

bool same_bits(const float* a, const float* b, long count) { return std::memcmp(a, b, count * sizeof(float)) == 0; }

double rounded(double x, Storage storage) {
  if (storage == Storage::float32 || x == 0) return x;
  int last_bit = storage == Storage::float16 ? std::max(std::ilogb(x), -14) - 10 : std::ilogb(x) - 7;
  return std::ldexp(std::nearbyint(std::ldexp(x, -last_bit)), last_bit);
}

Weights pack(const Core& core, const Floats& matrix, long inputs, Storage storage, const float* bias = nullptr,
             Activation activation = Activation::none) {
  return core.pack({{(const char*)matrix.data(), Storage::float32, long(matrix.size()) / inputs}}, inputs, storage,
                   bias, activation);
}

Floats unpack(const Core& core, const Weights& weights) {
  std::vector<int64_t> rows(weights.outputs);
  std::iota(rows.begin(), rows.end(), 0);
  Floats matrix(weights.outputs * weights.inputs);
  core.embed(weights, rows.data(), weights.outputs, matrix.data());
  return matrix;
}

// Buffers that follow one another, for a program that is run on them.
class Buffers {
 public:
  explicit Buffers(long rows) : rows_(rows) {}

  Columns add(long width, const float* values = nullptr) {
    Columns columns{long(floats_.size()) / rows_, width, 0, width};
    floats_.resize(floats_.size() + rows_ * width);
    if (values) std::copy_n(values, rows_ * width, floats_.end() - rows_ * width);
    return columns;
  }

  Floats run(const Core& core, const std::vector<step::Any>& steps, const Columns& out, Batch batch = {},
             const State& state = {}) {
    Program program(core.kernels(), long(floats_.size()) / rows_);
    for (const step::Any& step : steps) program.add(step);
    batch.rows = rows_;
    core.run(program, 0, long(steps.size()), floats_.data(), batch, state);
    return Floats(floats_.begin() + out.offset * rows_, floats_.begin() + (out.offset + out.width) * rows_);
  }

 private:
  long rows_;
  Floats floats_;
};

Columns some(Columns whole, long start, long width) { return {whole.offset, whole.stride, start, width}; }

// One sequence's rows: text from slot `start` on, and then a guess for each mask.
struct SequenceRows {
  static constexpr long PAGES = 37;
  std::vector<int64_t> positions, slots, prefixes, masks;
  int64_t starts[2] = {}, table[PAGES], states[4] = {0, -1, -1, -1};

  SequenceRows(long start, long text, const std::vector<int64_t>& guesses) : masks(text) {
    for (long page = 0; page < PAGES; page++) table[page] = (3 + 11 * page) % PAGES;
    for (long slot = start; slot < start + text; slot++)
      positions.push_back(slot), slots.push_back(slot), prefixes.push_back(slot + 1);
    for (int64_t mask : guesses) {
      positions.push_back(start + text + __builtin_popcountll(mask) - 1);
      slots.push_back(start + text + 63 - __builtin_clzll(mask));
      prefixes.push_back(start + text), masks.push_back(mask);
    }
    starts[1] = long(slots.size());
  }

  Batch batch() const {
    return {starts[1],       1,            PAGES,  slots.data(), positions.data(), slots.data(),
            prefixes.data(), masks.data(), starts, table,        table,            states};
  }
};

void check_16_bit_sources(const Core& core) {
  std::vector<uint16_t> bits(40 * 70);
  for (size_t i = 0; i < bits.size(); i++) bits[i] = uint16_t((0x3000 + i) | (i % 3 == 0) << 15);
  for (Storage source : {Storage::float16, Storage::bfloat16}) {
    Floats kept = unpack(
        core, core.pack({{(const char*)bits.data(), source, 40}}, 70, Storage::float32, nullptr, Activation::none));
    int fraction = source == Storage::float16 ? 10 : 7, bias = source == Storage::float16 ? 15 : 127;
    for (size_t i = 0; i < bits.size(); i++) {
      double size =
          std::ldexp(1 + std::ldexp(bits[i] % (1 << fraction), -fraction), ((bits[i] & 0x7fff) >> fraction) - bias);
      expect(kept[i] == (bits[i] >> 15 ? -size : size), "16-bit sources are read exactly");
    }
  }
}

// How far the rounding of the inputs may move a product.
double linear_tolerance(const Kernels& kernels, Storage storage) {
  const std::string name = kernels.name;
  bool bf16 = name == "avx512_bf16", dots = bf16 || name == "avx512_vnni" || name == "avx_vnni" ||
                                            name == "neon_dot" || name == "neon_i8mm";
  if (storage > Storage::int8 || (storage == Storage::int8 && dots)) return 0.1;
  return storage == Storage::int8 ? 1e-3 : storage == Storage::bfloat16 && bf16 ? 0.03 : 2e-5;
}

void check_linear(const Core& core, Storage storage, Activation activation, long inputs, long width, double tolerance) {
  constexpr long ROWS = 27;
  float spread = 1 / std::sqrt(float(inputs));
  Floats matrix = random_floats(width * inputs, spread), bias = random_floats(width);
  Floats kept = unpack(core, pack(core, matrix, inputs, storage));
  const double step = storage == Storage::int8 ? 0.02 : storage == Storage::int5 ? 0.35 : 0.7;
  for (size_t i = 0; i < matrix.size(); i++) {
    if (storage < Storage::int8) expect(kept[i] == rounded(matrix[i], storage), "floats round to nearest even");
    else expect(std::abs(kept[i] - matrix[i]) < spread * step, "quantized weights are near");
  }

  Weights weights = pack(core, matrix, inputs, storage, bias.data(), activation);
  long outputs = weights.outputs;
  Floats x = random_floats(ROWS * inputs), gains = random_floats(inputs), before = random_floats(ROWS * outputs);
  step::OwnedNorm norm{gains, {}, 1e-5f};
  auto product = [&](long first) {
    Buffers buffers(ROWS - first);
    Columns in = buffers.add(inputs, &x[first * inputs]), residual = buffers.add(outputs, &before[first * outputs]);
    Columns out = buffers.add(outputs);
    return buffers.run(core, {step::MatMul{out, in, residual, weights, norm}}, out);
  };
  Floats y = product(0);
  for (long row = 0; row < ROWS; row++) {
    const float* in = &x[row * inputs];
    double scale = 1 / std::sqrt(std::inner_product(in, in + inputs, in, 0.0) / inputs + norm.eps);
    auto sum = [&](long output) {
      double total = bias[output];
      for (long k = 0; k < inputs; k++) total += in[k] * scale * gains[k] * kept[output * inputs + k];
      return total;
    };
    for (long output = 0; output < outputs; output++) {
      double z = sum(output);
      if (activation == Activation::swiglu) z = z / (1 + std::exp(-z)) * sum(outputs + output);
      if (activation == Activation::gelu_tanh || activation == Activation::geglu)
        z *= (1 + std::tanh(std::sqrt(2 / M_PI) * (z + 0.044715 * z * z * z))) / 2;
      if (activation == Activation::geglu) z *= sum(outputs + output);
      long at = row * outputs + output;
      expect(std::abs(y[at] - before[at] - z) < tolerance * (1 + std::abs(z)), "linear matches scalar maths");
    }
  }
  for (long first = 1; first < ROWS; first++) {
    Floats fewer = product(first);
    expect(same_bits(fewer.data(), &y[first * outputs], long(fewer.size())), "linear does not depend on the row count");
  }
}

// Random codes and scales, or with `extreme` those whose sums come nearest to overflowing. The activations need no
// rounding, so only the rounding of floats may move a product.
void check_quantized(const Core& core, const Format& format, bool extreme) {
  constexpr long ROWS = 31, OUTPUTS = 37, INPUTS = 555;
  static std::mt19937 random(2);
  const RowBytes widths = row_bytes(format, INPUTS);
  const long blocks = ceil_div(INPUTS, format.block), top = (1 << format.bits) - 1;
  const bool minimums = format.offset == Offset::minimum;
  std::vector<uint8_t> fields[5];
  for (int i = 0; i < 5; i++) fields[i].resize(OUTPUTS * widths[i]);
  auto& [codes, scales, offsets, group_scales, group_minimums] = fields;
  for (size_t i = 0; i < codes.size(); i++) {
    codes[i] = uint8_t(extreme ? i / INPUTS % 2 * top : random() & top);
    if (format.fp8 && codes[i] % 128 == 127) codes[i]--;
  }
  const long values = !minimums ? 256 : format.bits == 2 ? 16 : 64;
  for (auto* integers : {&group_scales, &group_minimums})
    for (uint8_t& each : *integers) each = uint8_t(extreme ? (minimums ? values - 1 : 128) : random() % values);
  if (format.offset == Offset::zero_point)
    for (uint8_t& zero : offsets) zero = uint8_t(random() & top);
  auto fill = [&](std::vector<uint8_t>& bytes) {  // with multiples of 1 / 8 from 1 to 2, of either sign
    Floats values(OUTPUTS * blocks);
    for (size_t i = 0; i < values.size(); i++) {
      uint32_t eighths = random() % 8, sign = random() % 2, wide = sign << 31 | 0x3f800000 | eighths << 20;
      uint16_t narrow =
          uint16_t(format.scale_type == Storage::float16 ? sign << 15 | 0x3c00 | eighths << 7 : wide >> 16);
      std::memcpy(&values[i], &wide, 4);
      if (format.scale_type == Storage::float32) std::memcpy(&bytes[4 * i], &wide, 4);
      else std::memcpy(&bytes[2 * i], &narrow, 2);
    }
    return values;
  };
  const Floats scale = fill(scales), minimum = minimums ? fill(offsets) : Floats(OUTPUTS * blocks);

  Floats matrix(OUTPUTS * INPUTS);
  for (long i = 0; i < OUTPUTS * INPUTS; i++) {
    long block = i / INPUTS * blocks + i % INPUTS / format.block, code = codes[i], exponent = code >> 3 & 15;
    long group = format.group ? i / INPUTS * widths[3] + i % INPUTS / format.group : 0;
    double level = format.has_table ? format.table[code] : code - format.zero;
    if (format.fp8)
      level = std::ldexp(code % 8 + (exponent ? 8 : 0), int(std::max(exponent, 1L)) - 10) * (code & 128 ? -1 : 1);
    if (format.offset == Offset::zero_point) level -= offsets[block];
    matrix[i] = float(scale[block] * (format.group ? int8_t(group_scales[group]) : 1) * level -
                      minimum[block] * (format.group && minimums ? group_minimums[group] : 1));
  }
  auto field = [&](int i) { return (const char*)fields[i].data(); };
  const QuantizedPart part{{field(0), field(1), field(2), field(3), field(4)}, OUTPUTS};
  const Weights weights = core.pack({part}, INPUTS, format, nullptr, nullptr, Activation::none);
  expect(unpack(core, weights) == matrix, "quantized weights keep their values");
  Floats sliced(INPUTS);
  for (long slice = 0; slice < 4; slice++) weights.unpack(OUTPUTS - 1, sliced.data(), slice, 4);
  expect(same_bits(sliced.data(), &matrix[(OUTPUTS - 1) * INPUTS], INPUTS), "a row can be unpacked in slices");

  Floats x(ROWS * INPUTS), y(ROWS * OUTPUTS), fewer(ROWS * OUTPUTS);
  for (long i = 0; i < ROWS * INPUTS; i++)
    x[i] = extreme || i % INPUTS % GROUP == 0 ? (i / INPUTS % 2 ? 127 : -127) : float(long(random() % 255) - 127);
  core.linear(x.data(), ROWS, weights, y.data());
  for (long i = 0; i < ROWS * OUTPUTS; i++) {
    double sum = 0, size = 0;
    for (long k = 0; k < INPUTS; k++) {
      double term = double(x[i / OUTPUTS * INPUTS + k]) * matrix[i % OUTPUTS * INPUTS + k];
      sum += term, size += std::abs(term);
    }
    expect(std::abs(y[i] - sum) <= 2e-5 * size + 1, "a quantized product matches scalar maths");
  }
  for (long rows = 1; rows < ROWS; rows++) {
    core.linear(x.data(), rows, weights, fewer.data());
    expect(same_bits(fewer.data(), y.data(), rows * OUTPUTS), "a quantized product does not depend on the row count");
  }
}

std::vector<Format> quantized_formats() {
  constexpr Storage HALF = Storage::float16;
  std::vector<Format> formats = {INT8_FORMAT,
                                 {4, 256, 32, 0, Offset::minimum, HALF},
                                 {5, 256, 32, 0, Offset::minimum, HALF},
                                 {4, 96, 32, 0, Offset::minimum, HALF},
                                 {2, 256, 16, 0, Offset::minimum, HALF},
                                 {2, 96, 16, 0, Offset::minimum, HALF},
                                 {3, 256, 16, 4, Offset::none, HALF},
                                 {6, 256, 16, 32, Offset::none, HALF},
                                 {8, 128, 0, 0, Offset::none, Storage::float32, true},
                                 {8, 576, 0, 128, Offset::none, Storage::float32}};
  for (long bits : {4, 5, 8}) {
    formats.push_back({bits, 32, 0, 1 << (bits - 1), Offset::none, Storage::bfloat16});
    formats.push_back({bits, 32, 0, 0, Offset::minimum, HALF});
    formats.push_back({bits, 128, 0, 0, Offset::zero_point, HALF});
  }
  for (long group : {0, 16, 32}) {
    for (int largest : {16, 127}) {
      Format format{group == 16 ? 3 : 4, group ? 256 : 32, group, 0, Offset::none, HALF, false, true};
      const int top = (1 << format.bits) - 1;
      for (int code = 0; code <= top; code++) format.table[code] = int8_t((2 * code - top) * largest / top);
      formats.push_back(format);
    }
  }
  return formats;
}

struct RotaryAttention : Attention {
  Floats frequencies;
};

// One sequence, over scattered pages that start out full of NaN.
class Sequence {
 public:
  Sequence(const Core& core, const RotaryAttention& attention, Storage storage) : core_(core), attention_(attention) {
    long dim = attention.head_dim, slots = attention.kv_heads * PAGES * PAGE_SLOTS,
         size = storage == Storage::float32 ? 4 : storage == Storage::int8 ? 1 : 2;
    keys_.assign(slots * (dim * size + (size == 1 ? PAGE_SCALES_BYTES / PAGE_SLOTS : 0)), char(0xff));
    values_.assign(slots * core.value_dim(dim) * size, char(0xff));
    pages_ = {storage, 1, attention.kv_heads, PAGES, dim, core.value_dim(dim), keys_.data(), values_.data()};
  }

  Floats attend(const Floats& qkv, long start, long text, const std::vector<int64_t>& masks = {}) {
    const RotaryAttention& a = attention_;
    long queries = a.heads * a.head_dim, keys = a.kv_heads * a.head_dim;
    Buffers buffers(text + long(masks.size()));
    Columns in = buffers.add(queries + 2 * keys, qkv.data()), turned = buffers.add(queries + keys);
    Columns out = buffers.add(queries);
    std::vector<step::Any> steps = {
        step::RoPE{turned, some(in, 0, queries + keys), a.head_dim, a.frequencies, 1},
        step::Store{some(turned, queries, keys), some(in, queries + keys, keys), 0, 0, a.window > 0},
        step::Attend{out, some(turned, 0, queries), 0, 0, a.window, a.scale, {}}};
    return buffers.run(core_, steps, out, SequenceRows(start, text, masks).batch(), {{pages_}, {}});
  }

 private:
  static constexpr long PAGES = SequenceRows::PAGES;
  const Core& core_;
  RotaryAttention attention_;
  std::vector<char> keys_, values_;
  Pages pages_;
};

void round_as_cached(std::vector<double>& head, Storage storage) {
  double step = 0;
  for (double x : head) step = std::max(step, std::abs(x) / 127);
  for (double& x : head) x = storage == Storage::int8 ? std::nearbyint(x / step) * step : rounded(x, storage);
}

std::vector<double> attend_scalar(const Floats& qkv, const RotaryAttention& a, Storage storage, long row, long head) {
  long dim = a.head_dim, half = dim / 2, kv_head = head / (a.heads / a.kv_heads);
  auto vector = [&](long position, long index) { return &qkv[(position * (a.heads + 2 * a.kv_heads) + index) * dim]; };
  auto rotated = [&](long position, long index, long d) {
    const float* x = vector(position, index);
    double angle = float(position) * a.frequencies[d % half];
    return x[d] * std::cos(angle) + (d < half ? -x[d + half] : x[d - half]) * std::sin(angle);
  };
  std::vector<double> out(dim);
  double total = 0;
  for (long position = a.window ? std::max(0L, row + 1 - a.window) : 0; position <= row; position++) {
    const float* exact = vector(position, a.heads + a.kv_heads + kv_head);
    std::vector<double> key(dim), value(exact, exact + dim);
    for (long d = 0; d < dim; d++) key[d] = rotated(position, a.heads + kv_head, d);
    round_as_cached(key, storage), round_as_cached(value, storage);
    double score = 0;
    for (long d = 0; d < dim; d++) score += rotated(row, head, d) * key[d];
    double weight = std::exp(score * a.scale);
    total += weight;
    for (long d = 0; d < dim; d++) out[d] += weight * value[d];
  }
  for (double& value : out) value /= total;
  return out;
}

void check_attention(const Core& core, Storage storage, long heads, long kv_heads, long dim, long window,
                     long length = 53) {
  constexpr long GUESSED = 8;
  const long text = length - GUESSED;
  Floats frequencies = random_floats(dim / 2, 0.3f);
  RotaryAttention attention{{heads, kv_heads, dim, 1 / std::sqrt(float(dim)), window, nullptr}, frequencies};
  long width = (heads + 2 * kv_heads) * dim, out_width = heads * dim;
  Floats qkv = random_floats(length * width), whole = Sequence(core, attention, storage).attend(qkv, 0, length);
  double tolerance = storage == Storage::float32 ? 2e-5 : storage == Storage::float16 ? 1e-3 : 8e-3;
  for (long row = 0; row < length; row++) {
    for (long head = 0; head < heads; head++) {
      std::vector<double> expected = attend_scalar(qkv, attention, storage, row, head);
      for (long d = 0; d < dim; d++)
        expect(std::abs(whole[(row * heads + head) * dim + d] - expected[d]) < tolerance,
               "attention matches scalar maths");
    }
  }

  auto rows = [&](long first, long count) {
    return Floats(qkv.begin() + first * width, qkv.begin() + (first + count) * width);
  };
  for (long chunk = 1; chunk <= 13; chunk += length > SPAN ? 6 : 1) {
    Sequence sequence(core, attention, storage);
    for (long first = 0; first < length; first += chunk) {
      long count = std::min(chunk, length - first);
      expect(same_bits(sequence.attend(rows(first, count), first, count).data(), &whole[first * out_width],
                       count * out_width),
             "attention does not depend on the chunks");
    }
  }

  // The last rows as a path through a tree, each after a sibling.
  Floats tree = rows(0, text);
  std::vector<int64_t> masks;
  for (int64_t depth = 0, path = 0; depth < GUESSED; depth++) {
    for (const Floats& node : {random_floats(width), rows(text + depth, 1)})
      tree.insert(tree.end(), node.begin(), node.end());
    masks.push_back(path | 1 << 2 * depth);
    masks.push_back(path |= 2 << 2 * depth);
  }
  Floats nodes = Sequence(core, attention, storage).attend(tree, 0, text, masks);
  for (long depth = 0; depth < GUESSED; depth++)
    expect(same_bits(&nodes[(text + 2 * depth + 1) * out_width], &whole[(text + depth) * out_width], out_width),
           "a tree's node has the bits of plain decoding");
}

// One head, over a text and then a chain of guesses, which are committed before the last row.
void check_delta(const Core& core, long key_dim, long value_dim) {
  constexpr long ROWS = 7;
  const long width = 2 * key_dim + value_dim + 2, padded_dim = core.value_dim(value_dim);
  Floats x = random_floats(ROWS * width), committed(key_dim * padded_dim), records(3 * (key_dim + padded_dim + 1));
  State state{{}, {{1, 1, 1, 3, long(committed.size()), long(records.size()) / 3, committed.data(), records.data()}}};
  auto recur = [&](long start, long text, const std::vector<int64_t>& masks) {
    Buffers buffers(text + long(masks.size()));
    Columns in = buffers.add(width, &x[start * width]), out = buffers.add(value_dim);
    step::GatedDeltaRule step{out, some(in, 0, key_dim), some(in, key_dim, key_dim), some(in, 2 * key_dim, value_dim),
                     some(in, width - 2, 1), some(in, width - 1, 1), 0, 0, key_dim, {0}, {0}};
    return buffers.run(core, {step}, out, SequenceRows(start, text, masks).batch(), state);
  };
  Floats whole = recur(0, ROWS, {});
  std::vector<double> matrix(key_dim * value_dim);
  for (long row = 0; row < ROWS; row++) {
    const float *query = &x[row * width], *key = query + key_dim, *value = key + key_dim;
    auto length = [&](const float* v) { return std::sqrt(std::inner_product(v, v + key_dim, v, 1e-6)); };
    double beta = 1 / (1 + std::exp(-value[value_dim])), decay = 1 / (1 + std::exp(value[value_dim + 1]));
    for (long j = 0; j < value_dim; j++) {
      double *column = &matrix[j * key_dim], recalled = 0, result = 0;
      for (long i = 0; i < key_dim; i++) recalled += (column[i] *= decay) * key[i] / length(key);
      for (long i = 0; i < key_dim; i++)
        result += (column[i] += key[i] / length(key) * beta * (value[j] - recalled)) * query[i] / length(query);
      expect(std::abs(whole[row * value_dim + j] - result / std::sqrt(key_dim)) < 2e-5, "recur matches scalar maths");
    }
  }
  expect(same_bits(recur(0, 3, {1, 3, 7}).data(), whole.data(), 6 * value_dim), "guesses have the bits of text");
  core.advance(Recurrence{1, key_dim, value_dim}, state.recurrent[0], {0, -1, -1, -1}, 3, {0, 1, 2});
  expect(same_bits(recur(6, 1, {}).data(), &whole[6 * value_dim], value_dim), "a commit has the bits of text");
}

double gumbel(uint64_t key, uint32_t token) {
  auto mix = [](uint32_t x) {
    x = (x ^ x >> 16) * 0x85EBCA6B;
    x = (x ^ x >> 13) * 0xC2B2AE35;
    return x ^ x >> 16;
  };
  return -std::log(-std::log1p(-((mix(mix(token ^ uint32_t(key)) + uint32_t(key >> 32)) >> 1) + 0.5) / 0x1p31));
}

void check_sample(const Core& core, const RowSamplingParams& draw, long vocabulary, long count) {
  Floats logits = random_floats(vocabulary, 2);
  std::vector<int> kept(vocabulary);
  std::iota(kept.begin(), kept.end(), 0);
  std::sort(kept.begin(), kept.end(), [&](int a, int b) { return logits[a] > logits[b]; });
  if (draw.temperature > 0) {
    auto weight = [&](int token) { return std::exp((logits[token] - logits[kept[0]]) / draw.temperature); };
    while (weight(kept.back()) < draw.min_p || (draw.top_k && long(kept.size()) > draw.top_k)) kept.pop_back();
    double total = 0;
    for (int token : kept) total += weight(token);
    if (draw.top_p < 1)
      for (double left = total; (left -= weight(kept.back())) >= draw.top_p * total;) kept.pop_back();
  }
  auto score = [&](int token) { return logits[token] + draw.temperature * gumbel(draw.key, token); };
  std::sort(kept.begin(), kept.end(), [&](int a, int b) { return score(a) > score(b); });
  kept.resize(std::min(long(kept.size()), count));
  std::vector<Choice> best = core.sample(logits.data(), vocabulary, {draw}, count)[0];
  expect(best.size() == kept.size(), "the filters keep the right number of tokens");
  for (size_t i = 0; i < std::min(best.size(), kept.size()); i++)
    expect(best[i].token == kept[i] && std::abs(best[i].score - score(kept[i])) < 1e-4, "choices match scalar maths");
}

}  // namespace

int main() {
  for (const Kernels* kernels : supported_kernels()) {
    Core core(*kernels, Seats(THREADS));
    long failed_before = failures;
    checks = 0;
    check_16_bit_sources(core);
    for (Storage storage : {Storage::float32, Storage::float16, Storage::bfloat16, Storage::int8, Storage::int5,
                            Storage::int4}) {
      for (Activation activation : {Activation::none, Activation::gelu_tanh, Activation::swiglu, Activation::geglu}) {
        check_linear(core, storage, activation, 75, 86, linear_tolerance(*kernels, storage));
        check_linear(core, storage, activation, 128, 64, linear_tolerance(*kernels, storage));
      }
      if (storage > Storage::int8) continue;
      check_attention(core, storage, 2, 2, 64, 0);
      check_attention(core, storage, 6, 2, 18, 0);
      check_attention(core, storage, 2, 1, 80, 19);
      check_attention(core, storage, 1, 1, 6, 3);
      // The tree's path crosses the border of a span, and so does the window.
      check_attention(core, storage, 2, 1, 16, 0, SPAN + 3);
      check_attention(core, storage, 1, 1, 6, 5, SPAN + 6);
      check_attention(core, storage, 1, 1, 6, 300, 2 * SPAN + 1);
    }
    for (const Format& format : quantized_formats())
      for (bool extreme : {false, true}) check_quantized(core, format, extreme);
    check_delta(core, 16, 64);
    check_delta(core, 6, 11);
    constexpr uint64_t KEY = 0x9e3779b97f4a7c15;
    for (const RowSamplingParams& draw : {RowSamplingParams{0, 0, 1, 0, KEY},
                             {1, 0, 1, 0, KEY},
                             {0.7, 0, 0.9, 0, KEY},
                             {1.5, 40, 0.8, 0.01, KEY},
                             {1, 0, 1, 0.1, KEY},
                             {1e-9, 5, 0.5, 0, KEY}})
      for (long vocabulary : {5, 3001, 9001})
        for (long count : {1, 16, 200}) check_sample(core, draw, vocabulary, count);
    std::printf("%s: %ld checks, %ld failed\n", kernels->name, checks, failures - failed_before);
  }
  return failures != 0;
}
