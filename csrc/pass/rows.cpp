// The steps that treat each row by itself.
#include <algorithm>
#include <cmath>
#include <functional>

#include "pass.h"

namespace forerun {

Pass::Pass(const Kernels& kernels, Workspace& workspace, float* buffers, const Batch& batch, const State& state)
    : kernels_(kernels),
      workspace_(workspace),
      turn_(workspace.mutex),
      buffers_(buffers),
      batch_(batch),
      state_(state) {
  require(!batch.sequences || (batch.starts[0] == 0 && batch.starts[batch.sequences] == batch.rows &&
                               std::is_sorted(batch.starts, batch.starts + batch.sequences + 1)),
          "The batch's starts must rise from 0 to its number of rows.");
}

void Pass::run(const step::Embed& step) {
  need_sequences();
  const int64_t* indices = step.by_position ? batch_.positions : batch_.tokens;
  for (long row = 0; row < batch_.rows; row++)
    require(indices[row] >= 0 && indices[row] < step.whole, "A token id or a position is outside its table.");
  const long slices = ceil_div(workspace_.pool.threads(), batch_.rows);
  share({batch_.rows * slices, batch_.rows * unpacking_work(step.table)}, [&](long item, int) {
    const long row = item / slices, own = indices[row] - step.first;
    if (own >= 0 && own < step.table.outputs) step.table.unpack(own, at(step.out, row), item % slices, slices);
    else if (item % slices == 0) std::fill_n(at(step.out, row), step.out.width, 0.f);
  });
}

void Pass::run(const step::Normalize& step) {
  const Norm norm = step.norm.view();
  const long size = long(step.norm.weight.size());
  each_row(step.x.width, [&](long row) {
    const float* mean_square = step.mean_square.width ? at(step.mean_square, row) : nullptr;
    for (long start = 0; start < step.x.width; start += size)
      kernels_.normalize(norm, at(step.x, row) + start, at(step.out, row) + start, size, mean_square);
  });
}

void Pass::run(const step::Dot& step) {
  each_row(step.first.width, [&](long row) {
    *at(step.out, row) = kernels_.dot(at(step.first, row), at(step.second, row), step.first.width) * step.scale;
  });
}

void Pass::run(const step::Join& step) {
  each_row(step.out.width, [&](long row) {
    float* out = at(step.out, row);
    for (const Columns& part : step.parts) out = std::copy_n(at(part, row), part.width, out);
  });
}

// For each row, the cosines and then the sines. Steps with equal frequencies share one table.
const float* Pass::rotations(const step::RoPE& step) {
  for (const Rotations& known : rotations_)
    if (known.number == step.table) return known.table.data();
  need_sequences();
  long pairs = long(step.frequencies.size());
  std::vector<float> table(batch_.rows * 2 * pairs);
  each_row(32 * pairs, [&](long row) {
    const int64_t position = batch_.positions[row];
    const bool is_long = position >= step::LONG_TEXT && !step.long_frequencies.empty();
    const step::Floats& frequencies = is_long ? step.long_frequencies : step.frequencies;
    for (long i = 0; i < pairs; i++) {
      float angle = float(position % step::LONG_TEXT + step.shift) * frequencies[i];
      table[2 * row * pairs + i] = std::cos(angle) * step.gain;
      table[(2 * row + 1) * pairs + i] = std::sin(angle) * step.gain;
    }
  });
  rotations_.push_back({step.table, std::move(table)});
  return rotations_.back().table.data();
}

void Pass::run(const step::RoPE& step) {
  const float* angles = rotations(step);
  const long pairs = long(step.frequencies.size()), heads = step.x.width / step.head_dim;
  each_row(step.x.width, [&](long row) {
    kernels_.rotate(angles + 2 * row * pairs, pairs, heads, step.head_dim, at(step.x, row), at(step.out, row));
  });
}

void Pass::run(const step::PositionGain& step) {
  need_sequences();
  for (long row = 0; row < batch_.rows; row++)
    *at(step.out, row) = 1 + step.beta * std::log1p(float(batch_.positions[row] % step::LONG_TEXT / step.period));
}

void Pass::run(const step::Map& step) {
  const float* weight = step::optional(step.weight);
  each_row(step.x.width, [&](long row) {
    kernels_.map(step.function, step.scale, weight, at(step.x, row), at(step.out, row), step.x.width);
  });
}

void Pass::run(const step::Combine& step) {
  const long run = step.first.width / step.second.width;
  auto combine = [&](auto operation) {
    each_row(step.out.width, [&](long row) {
      const float *first = at(step.first, row), *end = first + step.out.width, *second = at(step.second, row);
      float* out = at(step.out, row);
      if (run == 1) return void(std::transform(first, end, second, out, operation));
      for (; first < end; first += run, second++)
        out = std::transform(first, first + run, out, [=, y = *second](float x) { return operation(x, y); });
    });
  };
  if (step.multiply) combine(std::multiplies<float>());
  else combine(std::plus<float>());
}

}  // namespace forerun
