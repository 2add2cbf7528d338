#include "core.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "pass.h"

namespace forerun {
namespace {

long element_bytes(Storage storage) { return storage == Storage::float32 ? 4 : 2; }

template <class Element> void move_slot(const Pages& pages, long head, long from, long to) {
  auto page = [&](long slot) { return head * pages.pages + slot / PAGE_SLOTS; };
  auto key = [&](long slot) {
    return (Element*)pages.keys + page(slot) * pages.head_dim * PAGE_SLOTS + slot % PAGE_SLOTS;
  };
  auto value = [&](long slot) {
    return (Element*)pages.values + (page(slot) * PAGE_SLOTS + slot % PAGE_SLOTS) * pages.value_dim;
  };
  Element *old_key = key(from), *new_key = key(to);
  for (long d = 0; d < pages.head_dim; d++) new_key[d * PAGE_SLOTS] = old_key[d * PAGE_SLOTS];
  std::memmove(value(to), value(from), pages.value_dim * sizeof(Element));
}

}  // namespace

Core::Core(const Kernels& kernels, int threads) : kernels_(kernels), threads_(threads) {
  require(threads >= 1, "There must be at least one thread.");
}

void Core::check(const Weights& weights) const {
  require(weights.kernels == &kernels_, "The matrix was packed for another instruction set.");
}

void Core::check(const Attention& attention, const Pages& pages, long layer) const {
  require(attention.kv_heads > 0 && attention.heads > 0 && attention.heads % attention.kv_heads == 0,
          "The number of heads must be a multiple of the number of key heads.");
  require(attention.head_dim > 0 && attention.head_dim % 2 == 0, "The width of a head must be even.");
  require(pages.kv_heads == attention.kv_heads && pages.head_dim == attention.head_dim &&
              pages.value_dim == value_dim(attention.head_dim),
          "The cache was made for other heads or another instruction set.");
  require(layer >= 0 && layer < pages.layers, "The cache has no such layer.");
}

Weights Core::pack(const std::vector<Part>& parts, long inputs, Storage storage, const float* bias,
                   Activation activation) const {
  std::vector<SourceRow> sources;
  for (const Part& part : parts)
    for (long row = 0; row < part.rows; row++)
      sources.push_back({part.data + row * inputs * element_bytes(part.storage), part.storage});
  bool gated = activation == Activation::swiglu;
  require(inputs > 0 && !sources.empty(), "A matrix cannot be empty.");
  require(!gated || sources.size() % 2 == 0, "SwiGLU needs as many rows for the gate as for the up projection.");

  long lanes = kernels_.lanes, outputs = long(sources.size()) / (gated ? 2 : 1);
  long groups = ceil_div(inputs, GROUP), panels = ceil_div(outputs, gated ? lanes : 2 * lanes);
  long panel_bytes = groups * 2 * lanes * WEIGHT_GROUP_BYTES[int(storage)], places = panels * 2 * lanes;
  long bytes = panels * panel_bytes + (bias ? places * long(sizeof(float)) : 0);

  Workspace& workspace = Workspace::shared(threads_);
  std::lock_guard turn(workspace.mutex);
  std::shared_ptr<char> memory = workspace.weights.allocate(bytes);
  float* packed_bias = bias ? reinterpret_cast<float*>(memory.get() + panels * panel_bytes) : nullptr;
  Matrix matrix{storage, activation, inputs, outputs, groups, panels, panel_bytes, memory.get(), packed_bias};

  std::vector<SourceRow> placed(places, {nullptr, Storage::float32});
  for (long row = 0; row < long(sources.size()); row++) {
    long output = row % outputs, place = gated ? (output / lanes * 2 + row / outputs) * lanes + output % lanes : row;
    placed[place] = sources[row];
    if (bias) packed_bias[place] = bias[row];
  }
  std::atomic<bool> fits{true};
  workspace.pool.run(panels, [&](long panel, int) {
    if (!kernels_.pack(matrix, panel, &placed[panel * 2 * lanes])) fits = false;
  });
  if (!fits) throw std::overflow_error("The storage cannot hold some weight.");
  return {matrix, &kernels_, bytes, memory};
}

void Core::embed(const Weights& table, const int64_t* tokens, long count, float* out) const {
  check(table);
  require(table.activation != Activation::swiglu, "A SwiGLU matrix cannot serve as embeddings.");
  for (long i = 0; i < count; i++)
    require(tokens[i] >= 0 && tokens[i] < table.outputs, "A token id is outside the vocabulary.");
  Workspace& workspace = Workspace::shared(threads_);
  std::lock_guard turn(workspace.mutex);
  workspace.pool.run(count, [&](long i, int) { kernels_.unpack(table, tokens[i], out + i * table.inputs); });
}

void Core::linear(const float* x, long rows, const Weights& weights, const Norm& norm, float* y, bool add) const {
  check(weights);
  Pass(kernels_, Workspace::shared(threads_)).linear(x, rows, weights, norm, y, add, nullptr);
}

void Core::attend(float* qkv, const Attention& attention, const Pages& pages, long layer, const Batch& batch,
                  float* out) const {
  check(attention, pages, layer);
  Pass pass(kernels_, Workspace::shared(threads_));
  pass.place(batch, pages);
  pass.attend(qkv, attention, pages, layer, out, nullptr);
}

void Core::run(const std::vector<Block>& blocks, const std::vector<long>& layers, float* x, long width,
               const Pages& pages, const Batch& batch) const {
  for (long layer : layers) {
    require(layer >= 0 && layer < long(blocks.size()), "The model has no such layer.");
    const auto& [attention_norm, qkv, attention, out, mlp_norm, up, down] = blocks[layer];
    check(attention, pages, layer);
    for (const Weights* weights : {&qkv, &out, &up, &down}) check(*weights);
    require(qkv.inputs == width && out.outputs == width && up.inputs == width && down.outputs == width,
            "The rows are not as wide as the model.");
    require(qkv.outputs == (attention.heads + 2 * attention.kv_heads) * attention.head_dim &&
                out.inputs == attention.heads * attention.head_dim && down.inputs == up.outputs,
            "The matrices of a layer do not fit each other or its heads.");
  }
  Pass pass(kernels_, Workspace::shared(threads_));
  pass.place(batch, pages);
  for (size_t i = 0; i < layers.size(); i++)
    pass.block(blocks[layers[i]], layers[i], x, pages, i + 1 < layers.size() ? &blocks[layers[i + 1]].qkv : nullptr);
}

void Core::move(const Pages& pages, const std::vector<long>& sources, const std::vector<long>& destinations) const {
  require(sources.size() == destinations.size(), "Each source needs one destination.");
  for (const auto* slots : {&sources, &destinations})
    for (long slot : *slots) require(slot >= 0 && slot < pages.pages * PAGE_SLOTS, "A slot lies outside the cache.");
  if (sources.empty()) return;
  auto move_one = pages.storage == Storage::float32 ? move_slot<uint32_t> : move_slot<uint16_t>;
  Workspace& workspace = Workspace::shared(threads_);
  std::lock_guard turn(workspace.mutex);
  workspace.pool.run(pages.layers * pages.kv_heads, [&](long head, int) {
    for (size_t i = 0; i < sources.size(); i++) move_one(pages, head, sources[i], destinations[i]);
  });
}

std::vector<std::vector<Choice>> Core::choose(const float* logits, long vocabulary, const std::vector<Draw>& draws,
                                              long count) const {
  require(count >= 1 && vocabulary >= 1, "The count and the vocabulary must be at least 1.");
  for (const Draw& draw : draws)
    require(draw.temperature >= 0 && std::isfinite(draw.temperature) && draw.top_p >= 0 && draw.top_p <= 1 &&
                draw.min_p >= 0 && draw.min_p <= 1,
            "A draw needs a finite temperature of at least 0, and top_p and min_p from 0 to 1.");
  count = std::min(count, vocabulary);
  std::vector<std::vector<Choice>> best(draws.size(), std::vector<Choice>(count));
  Workspace& workspace = Workspace::shared(threads_);
  std::lock_guard turn(workspace.mutex);
  auto scratch = workspace.thread_scratch(2 * (vocabulary + 2 * kernels_.lanes));
  workspace.pool.run(long(draws.size()), [&](long row, int thread) {
    best[row].resize(
        kernels_.choose(logits + row * vocabulary, vocabulary, draws[row], count, best[row].data(), scratch(thread)));
  });
  return best;
}

}  // namespace forerun
