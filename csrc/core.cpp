#include "core.h"

#include <algorithm>
#include <cmath>

#include "pass/pass.h"

namespace forerun {

Core::Core(const Kernels& kernels, int threads) : kernels_(kernels), threads_(threads) {
  require(threads >= 1, "There must be at least one thread.");
}

void Core::check(const Weights& weights) const {
  require(weights.kernels == &kernels_, "The matrix was packed for another instruction set.");
}

void Core::embed(const Weights& table, const int64_t* tokens, long count, float* out) const {
  check(table);
  require(table.activation < Activation::swiglu, "A gated matrix cannot serve as embeddings.");
  for (long i = 0; i < count; i++)
    require(tokens[i] >= 0 && tokens[i] < table.outputs, "A token id is outside the vocabulary.");
  Workspace& workspace = Workspace::shared(threads_);
  std::lock_guard turn(workspace.mutex);
  workspace.pool.run(count, [&](long i, int) { table.unpack(tokens[i], out + i * table.inputs); });
}

void Core::linear(const float* x, long rows, const Weights& weights, float* y) const {
  check(weights);
  const Batch batch{rows, 0, 0, {}, {}, {}, {}, {}, {}, {}, {}, {}};
  const State none;
  Pass pass(kernels_, Workspace::shared(threads_), nullptr, batch, none);
  const Rows in{const_cast<float*>(x), weights.inputs}, out{y, weights.outputs};
  pass.add_product(weights, {nullptr, {}, in, nullptr, {}, out, rows});
  pass.multiply();
}

void Core::run(const Program& program, long first, long end, float* buffers, const Batch& batch,
               const State& state) const {
  require(&program.kernels() == &kernels_, "The program was bound for another instruction set.");
  require(0 <= first && first <= end && end <= long(program.steps().size()), "The program has no such steps.");
  Pass pass(kernels_, Workspace::shared(threads_), buffers, batch, state);
  for (long place = first; place < end && batch.rows; place++) {
    pass.fetch_meanwhile(program.matrix_after(place));
    std::visit([&](const auto& step) { pass.run(step); }, program.steps()[place]);
  }
}

template <class Kind> void Core::advance(const Kind& kind, const States& states, const StateSlots& slots, long end,
                                         const std::vector<long>& path) const {
  const Batch batch{};
  const State none;
  Pass(kernels_, Workspace::shared(threads_), nullptr, batch, none).advance(kind, states, slots, end, path);
}
template void Core::advance(const Convolution&, const States&, const StateSlots&, long, const std::vector<long>&) const;
template void Core::advance(const Recurrence&, const States&, const StateSlots&, long, const std::vector<long>&) const;

void Core::move(const Pages& pages, const std::vector<long>& sources, const std::vector<long>& destinations) const {
  require(sources.size() == destinations.size(), "Each source needs one destination.");
  for (const auto* slots : {&sources, &destinations})
    for (long slot : *slots) require(slot >= 0 && slot < pages.pages * PAGE_SLOTS, "A slot lies outside the cache.");
  if (sources.empty()) return;
  Workspace& workspace = Workspace::shared(threads_);
  std::lock_guard turn(workspace.mutex);
  workspace.pool.run(pages.layers * pages.kv_heads, [&](long head, int) {
    for (size_t i = 0; i < sources.size(); i++) kernels_.move(pages, head, sources[i], destinations[i]);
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
