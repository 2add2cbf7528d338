// Merges the candidates of several drafters into each sequence's tree, with calibrated probabilities.
#include <algorithm>
#include <limits>

#include "forest.h"

namespace forerun {

Forest::Forest(Calibration& calibration, std::vector<double> row_costs, int batch)
    : calibration_(calibration), row_costs_(std::move(row_costs)), batch_(batch) {
  // Half the cheapest mean cost of a row, since a second opinion may yet double a guess's probability.
  least_row_cost_ = std::numeric_limits<double>::infinity();
  for (int rows : {2, 4, 8, 16, 32, 62}) least_row_cost_ = std::min(least_row_cost_, row_cost(rows) / rows / 2);
}

void Forest::add_tree(SequenceRecord& sequence, int max_nodes, int max_depth, double guess_cost) {
  trees_.push_back({&sequence, size_t(max_nodes), max_depth, guess_cost});
  add_node(int(trees_.size()) - 1, NO_NODE, NO_TOKEN, 1);
}

Node Forest::add_node(int tree, Node own_parent, Token own_token, double own_probability) {
  const Node node = Node(token.size());
  token.push_back(own_token);
  parent.push_back(own_parent);
  probability.push_back(own_probability);
  tree_of.push_back(tree);
  depth_of.push_back(own_parent == NO_NODE ? 0 : depth_of[own_parent] + 1);
  branching_.emplace_back();
  trees_[tree].nodes.push_back(node);
  if (own_parent != NO_NODE) branching_[own_parent].children.push_back(node);
  return node;
}

// Takes in a drafter's answer for each tip, in place of any earlier one.
// A call that `is_paid` for also shows what such calls usually bring.
void Forest::add(const Level& level, std::vector<Candidates> answers, bool is_paid) {
  for (size_t row = 0; row < level.tips.size(); row++) {
    const Node node = level.tips[row];
    Tree& tree = trees_[tree_of[node]];
    Branching& own = branching_[node];
    tree.asked |= 1u << level.drafter;
    own.asked |= 1u << level.drafter;
    Opinion opinion{level.drafter, std::move(answers[row])};
    if (is_paid && (row == 0 || tree_of[level.tips[row - 1]] != tree_of[node]))  // once for each tree
      calibration_.note_usual(opinion, own.evidence.noise, tree.sequence->bias, tree.sequence->hot);
    if (opinion.candidates.empty()) continue;
    std::vector<Opinion>& opinions = own.evidence.opinions;
    auto knows_more = [&](const Opinion& other) { return other.drafter > level.drafter; };
    const auto place = std::partition_point(opinions.begin(), opinions.end(), knows_more);
    if (place != opinions.end() && place->drafter == level.drafter) *place = std::move(opinion);
    else opinions.insert(place, std::move(opinion));
    own.forecasts = calibration_.forecast(own.evidence, tree.sequence->bias);
    spread(node);
    selection_is_stale_ = true;
  }
}

// Hands a node's probability down to its candidates, and makes nodes of those that could be worth a row.
void Forest::spread(Node node) {
  const Tree& tree = trees_[tree_of[node]];
  const std::vector<Token>& stops = tree.sequence->stop_tokens;  // nothing follows one, so its row would be wasted
  for (size_t place = 0; place < branching_[node].children.size(); place++) {  // a drafter may have withdrawn one
    const Node each = branching_[node].children[place];
    const Forecasts& forecasts = branching_[node].forecasts;
    if (std::none_of(forecasts.begin(), forecasts.end(), [&](const Forecast& f) { return f.token == token[each]; }))
      probability[each] = 0, spread(each);
  }
  for (size_t place = 0; place < branching_[node].forecasts.size(); place++) {  // by index: add_node moves the array
    const Forecast forecast = branching_[node].forecasts[place];
    const double whole = probability[node] * forecast.probability;
    if (const Node known = child(node, forecast.token); known != NO_NODE) {
      probability[known] = whole;
      spread(known);
    } else if (whole > tree.guess_cost + least_row_cost_ &&
               !std::binary_search(stops.begin(), stops.end(), forecast.token)) {
      add_node(tree_of[node], node, forecast.token, whole);
    }
  }
}

// The level's tips and their ancestors will be selected, whatever they turn out to gain.
void Forest::pin(const Level& level) {
  for (Node node : level.tips)
    for (; node != NO_NODE; node = parent[node]) branching_[node].pinned = true;
  selection_is_stale_ = true;
}

// Scores the forecasts along the text that was written. Pruned candidates teach as much as verified ones.
void Forest::learn(int tree, const std::vector<Token>& written) {
  Node node = nodes(tree)[0];
  for (Token next : written) {
    if (node == NO_NODE || branching_[node].forecasts.empty()) return;
    calibration_.learn(branching_[node].evidence, trees_[tree].sequence->bias, branching_[node].forecasts, next);
    node = child(node, next);
  }
}

Node Forest::child(Node node, Token wanted) const {
  for (Node each : branching_[node].children)
    if (token[each] == wanted) return each;
  return NO_NODE;
}

Path Forest::path(Node node) const {
  Path tokens(depth_of[node]);
  for (; parent[node] != NO_NODE; node = parent[node]) tokens[depth_of[node] - 1] = token[node];
  return tokens;
}

// The drafter that was surest of a guess.
int Forest::source(Node node) const {
  int surest = 0;
  double most = -1;
  for (const Opinion& opinion : branching_[parent[node]].evidence.opinions)
    for (const Candidate& candidate : opinion.candidates)
      if (candidate.token == token[node] && candidate.confidence > most)
        surest = opinion.drafter, most = candidate.confidence;
  return surest;
}

}  // namespace forerun
