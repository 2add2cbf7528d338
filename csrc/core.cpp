#include "core.h"

#include <algorithm>

#include "pass/pass.h"

namespace forerun {

Core::Core(const Kernels& kernels, Seats seats) : kernels_(kernels), seats_(std::move(seats)) {
  require(!seats_.empty(), "There must be at least one thread.");
}

void Core::check(const Weights& weights) const {
  require(weights.kernels == &kernels_, "The matrix was packed for another instruction set.");
}

void Core::embed(const Weights& table, const int64_t* tokens, long count, float* out) const {
  check(table);
  require(table.activation < Activation::swiglu, "A gated matrix cannot serve as embeddings.");
  for (long i = 0; i < count; i++)
    require(tokens[i] >= 0 && tokens[i] < table.outputs, "A token id is outside the vocabulary.");
  Workspace& workspace = Workspace::shared(seats_);
  std::lock_guard turn(workspace.mutex);
  workspace.pool.run({count, count * unpacking_work(table)},
                     [&](long i, int) { table.unpack(tokens[i], out + i * table.inputs); });
}

void Core::linear(const float* x, long rows, const Weights& weights, float* y) const {
  check(weights);
  const Batch batch{rows, 0, 0, {}, {}, {}, {}, {}, {}, {}, {}, {}};
  const State none;
  Pass pass(kernels_, Workspace::shared(seats_), nullptr, batch, none);
  const Rows in{const_cast<float*>(x), weights.inputs}, out{y, weights.outputs};
  pass.add_product(weights, {nullptr, {}, in, nullptr, {}, out, rows});
  pass.multiply();
}

void Core::run(const Program& program, long first, long end, float* buffers, const Batch& batch,
               const State& state) const {
  require(&program.kernels() == &kernels_, "The program was bound for another instruction set.");
  require(0 <= first && first <= end && end <= long(program.steps().size()), "The program has no such steps.");
  Pass pass(kernels_, Workspace::shared(seats_), buffers, batch, state);
  for (long place = first; place < end && batch.rows; place++) {
    const step::Any& step = program.steps()[place];
    const step::MatMul* next = program.product_after(place);
    program.fetch_ahead(place);
    pass.fetch_meanwhile(next ? &next->weights.pieces[0] : nullptr);
    if (place + 1 < end && program.shares_job_with_next(place)) pass.add(std::get<step::MatMul>(step));
    else std::visit([&](const auto& each) { pass.run(each); }, step);
  }
}

template <class Kind> void Core::advance(const Kind& kind, const States& states, const StateSlots& slots, long end,
                                         const std::vector<long>& path) const {
  const Batch batch{};
  const State none;
  Pass(kernels_, Workspace::shared(seats_), nullptr, batch, none).advance(kind, states, slots, end, path);
}
template void Core::advance(const Convolution&, const States&, const StateSlots&, long, const std::vector<long>&) const;
template void Core::advance(const Recurrence&, const States&, const StateSlots&, long, const std::vector<long>&) const;

void Core::move(const Pages& pages, const std::vector<long>& sources, const std::vector<long>& destinations) const {
  require(sources.size() == destinations.size(), "Each source needs one destination.");
  for (const auto* slots : {&sources, &destinations})
    for (long slot : *slots) require(slot >= 0 && slot < pages.pages * PAGE_SLOTS, "A slot lies outside the cache.");
  if (sources.empty()) return;
  Workspace& workspace = Workspace::shared(seats_);
  std::lock_guard turn(workspace.mutex);
  const long heads = pages.layers * pages.kv_heads;
  // A key is spread over its whole page.
  workspace.pool.run({heads, heads * long(sources.size()) * pages.head_dim * CACHE_LINE}, [&](long head, int) {
    for (size_t i = 0; i < sources.size(); i++) kernels_.move(pages, head, sources[i], destinations[i]);
  });
}

void Core::place(const Program& program) const {
  const Pool& pool = Workspace::shared(seats_).pool;
  std::vector<JobPart> parts;
  Work job{};
  auto add = [&](const Weights& weights) {
    for (const Piece& piece : weights.pieces) {
      parts.push_back({piece.data, piece.panel_bytes, job.items, piece.panels});
      job.items += piece.panels, job.bytes += work_of(piece, 1).bytes;
    }
  };
  auto divide_among = [&](int threads) {
    for (const JobPart& part : parts) move_to_nodes(node_ranges(part, job.items, seats_, threads));
    parts.clear(), job = {};
  };
  for (long place = 0; place < long(program.steps().size()); place++) {
    if (const auto* product = std::get_if<step::MatMul>(&program.steps()[place])) {
      add(product->weights);
      if (!program.shares_job_with_next(place)) divide_among(pool.team_for(job));
    } else if (const auto* experts = std::get_if<step::Experts>(&program.steps()[place])) {
      // Any thread may read any expert, so each stack is only spread evenly over all threads' nodes.
      for (const auto* stack : {&experts->up, &experts->down})
        std::for_each(stack->begin(), stack->end(), add), divide_among(pool.threads());
    }
  }
}

std::pair<std::vector<JobRecord>, long> Core::record_jobs(const std::function<void()>& body) const {
  Workspace& workspace = Workspace::shared(seats_);
  auto record_in = [&](std::vector<JobRecord>* records) {
    std::lock_guard turn(workspace.mutex);
    workspace.pool.records = records;
    return workspace.pool.looks();
  };
  std::vector<JobRecord> records;
  const long before = record_in(&records);
  try {
    body();
  } catch (...) {
    record_in(nullptr);
    throw;
  }
  const long looks = record_in(nullptr) - before;
  return {records, looks};
}

}  // namespace forerun
