// Which guesses are worth their rows, and which nodes are worth extending.
#include <algorithm>
#include <cmath>
#include <iterator>

#include "forest.h"

namespace forerun {
namespace {

constexpr double MARGIN = 0.04;      // tokens a sequence. Costs are known no better, so a smaller gain may be a loss.
constexpr double PINNED = 1000;      // more tokens than any step's rows can cost
constexpr double LIKELY_TIP = 0.08;  // the children of a less probable node seldom repay even the asking
constexpr double FREE_TIP = 0.8;     // of a row's cost. Lower than 1, as a second opinion may raise the tip yet.
constexpr size_t TILE_ROWS = 4;      // kernels work in tiles of rows, so one row's cost alone is too uneven to go by

constexpr auto BEST_FIRST = [](const auto& a, const auto& b) { return a.gain > b.gain; };

}  // namespace

double Forest::row_cost(size_t rows) const {
  const size_t last = row_costs_.size() - 1;
  const double cost =
      rows <= last ? row_costs_[rows] : row_costs_[last] + (rows - last) * (row_costs_[last] - row_costs_[last - 1]);
  return std::max(cost, 0.0);
}

// The cost of one more row, after this many.
double Forest::marginal_row_cost(size_t rows) const {
  return (row_cost(rows + TILE_ROWS) - row_cost(rows)) / TILE_ROWS;
}

// No node is likelier than its parent, so the best n guesses always form trees, and only n is left to choose.
Forest::Selection Forest::select(const std::vector<Guess>& ranked) const {
  Selection best{{}, 0, MARGIN * batch_};
  std::vector<size_t> sizes(trees_.size());
  double total = 0;
  for (const Guess& guess : ranked) {
    if (sizes[guess.tree]++ >= trees_[guess.tree].max_nodes) continue;
    best.ranked.push_back(guess);
    total += guess.gain;
    const double gain = total - row_cost(best.ranked.size());
    if (gain > best.gain) best.count = best.ranked.size(), best.gain = gain;
  }
  return best;
}

// The best of the guesses so far.
const Forest::Selection& Forest::selection() {
  if (!selection_is_stale_) return selection_;
  std::vector<Guess> guesses;
  for (const Tree& tree : trees_)
    for (Node node : tree.nodes) {
      const double gain = probability[node] - tree.guess_cost + PINNED * branching_[node].pinned;
      if (gain > 0 && parent[node] != NO_NODE) guesses.push_back({gain, tree_of[node], node, false});
    }
  std::stable_sort(guesses.begin(), guesses.end(), BEST_FIRST);  // stable, so that a parent precedes an equal child
  selection_is_stale_ = false;
  return selection_ = select(guesses);
}

// For each tree, its root and the guesses that are worth their rows, parents first.
std::vector<std::vector<Node>> Forest::selected() {
  std::vector<std::vector<Node>> nodes;
  for (const Tree& tree : trees_) nodes.push_back({tree.nodes[0]});
  const Selection& best = selection();
  for (size_t place = 0; place < best.count; place++) nodes[best.ranked[place].tree].push_back(best.ranked[place].node);
  for (std::vector<Node>& own : nodes) std::sort(own.begin(), own.end());
  return nodes;
}

bool Forest::is_open(Node node, int drafter) const {
  return !(branching_[node].asked >> drafter & 1) && depth_of[node] < trees_[tree_of[node]].max_depth;
}

// For a drafter that costs nothing: every open node whose children could be worth a row.
Level Forest::free_level(int drafter, const std::vector<int>& trees) const {
  Level level{drafter, {}};
  for (int tree : trees)
    for (Node node : trees_[tree].nodes)
      if (probability[node] > LIKELY_TIP && is_open(node, drafter) &&
          probability[node] > FREE_TIP * marginal_row_cost(depth_of[node]))
        level.tips.push_back(node);
  return level;
}

// For a drafter that costs time: the nodes whose children would be selected, if they were as good as its usual ones.
// One call guesses `depth` levels.
Level Forest::paid_level(int drafter, const std::vector<int>& trees, int depth) {
  const std::vector<std::vector<Node>> tips = open_tips(drafter, depth);
  std::vector<Guess> hoped, merged;
  for (int tree : trees) {
    std::vector<double> usual = calibration_.usual(drafter, trees_[tree].sequence->hot);
    for (int below = 2; below <= depth; below++) usual.push_back(std::pow(usual[0], below));
    for (Node tip : tips[tree]) {
      const double open = probability[tip] * uncertainty(tip);
      for (double each : usual)
        if (const double gain = open * each - trees_[tree].guess_cost; gain > 0)
          hoped.push_back({gain, tree, tip, true});
    }
  }
  std::stable_sort(hoped.begin(), hoped.end(), BEST_FIRST);
  const Selection& now = selection();
  std::merge(now.ranked.begin(), now.ranked.end(), hoped.begin(), hoped.end(), std::back_inserter(merged), BEST_FIRST);
  const Selection then = select(merged);
  std::vector<Node> taken;
  for (size_t place = 0; place < then.count; place++)
    if (then.ranked[place].hoped) taken.push_back(then.ranked[place].node);
  Level level = with_ancestors(drafter, taken);
  level.gain = then.gain - now.gain;
  return level;
}

// Adds the other likely tips of the level's trees. Once a call is paid for, more rows of the same sequences cost
// little.
Level Forest::widened(const Level& level, int depth) {
  std::vector<std::vector<Node>> others = open_tips(level.drafter, depth);
  std::vector<Node> tips = level.tips;
  for (Node tip : level.tips)
    for (Node other : std::exchange(others[tree_of[tip]], {}))
      if (probability[other] > LIKELY_TIP) tips.push_back(other);
  return with_ancestors(level.drafter, tips);
}

// For each tree, the selected nodes that a drafter may extend. One that guesses several levels starts from the root.
std::vector<std::vector<Node>> Forest::open_tips(int drafter, int depth) {
  std::vector<std::vector<Node>> tips = selected();
  auto is_closed = [&](Node node) { return !is_open(node, drafter) || (depth > 1 && parent[node] != NO_NODE); };
  for (std::vector<Node>& own : tips) own.erase(std::remove_if(own.begin(), own.end(), is_closed), own.end());
  return tips;
}

// The share of its usual gain that a drafter would bring after a node, given the candidates that are there already.
// That is more than the chance that they all miss, since the drafter also tells which of them to build on.
double Forest::uncertainty(Node node) const {
  double foreseen = 0;
  for (const Forecast& each : branching_[node].forecasts) foreseen += each.probability;
  return 1 - foreseen * foreseen * foreseen;
}

// A drafter has to read the ancestors that it skipped, on its way to a tip.
Level Forest::with_ancestors(int drafter, const std::vector<Node>& tips) const {
  std::vector<bool> is_needed(token.size());
  for (Node node : tips)
    for (; node != NO_NODE && is_open(node, drafter); node = parent[node]) is_needed[node] = true;
  Level level{drafter, {}};
  for (const Tree& tree : trees_)
    for (Node node : tree.nodes)
      if (is_needed[node]) level.tips.push_back(node);
  return level;
}

}  // namespace forerun
