// Samples rows of logits. A row is cut into chunks whose borders depend on the token ids alone, so one row keeps many
// threads busy, and their number never changes the result.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>

#include "core.h"
#include "workspace.h"

namespace forerun {
namespace {

constexpr long CHUNK_RUNS = 16, CHUNK = CHUNK_RUNS * PEAK_RUN;
constexpr long NOISE_WORK = 4;  // hashing or weighing a logit takes about as long as reading this many

// The rank-th largest of a row's peaks, so at least `rank` logits reach it.
float ranked_peak(const float* peaks, long runs, long rank, float* scratch) {
  if (rank > runs) return -INFINITY;
  std::copy_n(peaks, runs, scratch);
  std::nth_element(scratch, scratch + rank - 1, scratch + runs, std::greater<float>());
  return scratch[rank - 1];
}

// The least float that is not below `exact`, and finite.
float rounded_up(double exact) {
  const float nearest = float(std::max(exact, double(-__FLT_MAX__)));
  return nearest < exact ? std::nextafter(nearest, INFINITY) : nearest;
}

// What a row's peaks tell, before any other logit is looked at.
Bounds bounds_of(const float* peaks, long runs, long vocabulary, const RowSamplingParams& draw, long count,
                 float* scratch) {
  Bounds bounds{-INFINITY, -__FLT_MAX__, NAN, NAN};
  for (long run = 0; run < runs; run++)
    if (peaks[run] > bounds.top || std::isnan(peaks[run])) bounds.top = peaks[run];
  if (!std::isfinite(bounds.top)) return bounds;
  const float least_score = ranked_peak(peaks, runs, count, scratch) + LEAST_NOISE * float(draw.temperature);
  bounds.score_to_beat = std::nextafter(least_score, -INFINITY);
  if (draw.temperature == 0) return bounds;
  auto weighing = [&](double weight) { return rounded_up(bounds.top + draw.temperature * std::log(weight)); };
  if (draw.min_p > 0) bounds.floor = weighing(draw.min_p);
  if (draw.top_k > 0 && draw.top_k < vocabulary)
    bounds.shortlisted = bounds.floor = std::max(bounds.floor, ranked_peak(peaks, runs, draw.top_k, scratch));
  else if (draw.top_p < 1)  // the logits below this weigh less together than what top_p cuts off
    bounds.shortlisted = std::max(bounds.floor, weighing((1 - draw.top_p) / double(vocabulary)));
  return bounds;
}

}  // namespace

std::vector<std::vector<Choice>> Core::sample(const float* logits, long vocabulary,
                                              const std::vector<RowSamplingParams>& draws, long count) const {
  require(count >= 1 && vocabulary >= 1, "The count and the vocabulary must be at least 1.");
  for (const RowSamplingParams& draw : draws)
    require(draw.temperature >= 0 && std::isfinite(draw.temperature) && draw.top_p >= 0 && draw.top_p <= 1 &&
                draw.min_p >= 0 && draw.min_p <= 1,
            "A draw needs a finite temperature of at least 0, and top_p and min_p from 0 to 1.");
  count = std::min(count, vocabulary);
  const long rows = long(draws.size()), runs = ceil_div(vocabulary, PEAK_RUN), chunks = ceil_div(vocabulary, CHUNK);
  const long row_bytes = vocabulary * sizeof(float), chunk_best = std::min(count, CHUNK);
  std::vector<float> peaks(rows * runs);
  std::vector<Bounds> bounds(rows);
  std::vector<Shortlist> shortlists(rows * chunks);
  std::vector<Choice> best(rows * chunks * chunk_best);
  std::vector<long> found(rows * chunks);

  Workspace& workspace = Workspace::shared(seats_);
  std::lock_guard turn(workspace.mutex);
  auto scratch = workspace.thread_scratch(2 * (vocabulary + 2 * kernels_.lanes));
  auto each_chunk = [&](long bytes, const auto& body) {
    workspace.pool.run({rows * chunks, bytes}, [&](long item, int) {
      const long row = item / chunks, first = item % chunks * CHUNK;
      float* own_peaks = &peaks[row * runs + first / PEAK_RUN];
      body(row, item, Logits{logits + row * vocabulary + first, own_peaks, first, std::min(CHUNK, vocabulary - first)});
    });
  };

  each_chunk(rows * row_bytes, [&](long, long, const Logits& chunk) { kernels_.find_peaks(chunk); });
  long filtered = 0;
  for (long row = 0; row < rows; row++) {
    bounds[row] = bounds_of(&peaks[row * runs], runs, vocabulary, draws[row], count, scratch(0));
    filtered += !std::isnan(bounds[row].shortlisted);
  }

  if (filtered) {
    float* kept = workspace.shortlists.get<float>(rows * vocabulary);
    each_chunk(filtered * row_bytes * NOISE_WORK, [&](long row, long item, const Logits& chunk) {
      if (!std::isnan(bounds[row].shortlisted))
        shortlists[item] = kernels_.shortlist(chunk, draws[row], bounds[row], kept + row * vocabulary + chunk.first);
    });
    workspace.pool.run({rows, filtered * row_bytes}, [&](long row, int thread) {
      if (std::isnan(bounds[row].shortlisted)) return;
      float* own = kept + row * vocabulary;
      Shortlist whole{};
      for (long chunk = 0; chunk < chunks; chunk++) {
        const Shortlist& part = shortlists[row * chunks + chunk];
        std::memmove(own + whole.count, own + chunk * CHUNK, part.count * sizeof(float));
        whole.count += part.count, whole.other_weight += part.other_weight;
      }
      bounds[row].floor = kernels_.filter_floor(own, whole, bounds[row].top, draws[row], scratch(thread));
    });
  }

  long scanned = 0;  // runs, with those that need noise counted as more
  for (long row = 0; row < rows; row++) {
    const float *own = &peaks[row * runs], floor = bounds[row].floor;
    if (draws[row].temperature == 0) scanned += std::min(count, runs);
    else scanned += NOISE_WORK * std::count_if(own, own + runs, [=](float peak) { return peak >= floor; });
  }
  each_chunk(scanned * PEAK_RUN * sizeof(float), [&](long row, long item, const Logits& chunk) {
    if (std::isfinite(bounds[row].top))
      found[item] = kernels_.sample(chunk, draws[row], bounds[row], chunk_best, &best[item * chunk_best]);
  });

  std::vector<std::vector<Choice>> chosen(rows);
  for (long item = 0; item < rows * chunks; item++)
    std::copy_n(&best[item * chunk_best], found[item], std::back_inserter(chosen[item / chunks]));
  for (std::vector<Choice>& row : chosen) {
    const auto end = row.begin() + std::min(count, long(row.size()));
    std::partial_sort(row.begin(), end, row.end(), [](const Choice& a, const Choice& b) {
      return a.score > b.score || (a.score == b.score && a.token < b.token);
    });
    row.erase(end, row.end());
  }
  return chosen;
}

}  // namespace forerun
