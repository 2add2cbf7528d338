// The candidate trees of one step, for a whole batch. They hold every guess that could be worth a row of the target's
// pass, and most are pruned. growth.cpp adds guesses and selection.cpp chooses among them.
//
// Costs are in tokens: seconds times the engine's recent throughput. So a guess's gain is its probability less its
// cost.
#pragma once
#include <cstddef>

#include "calibration.h"

namespace forerun {

using Node = int;  // an index into the forest's arrays. A parent's is below its children's.
constexpr Node NO_NODE = -1;

// What a sequence's trees have in common from step to step.
struct SequenceRecord {
  std::vector<Token> stop_tokens;  // ascending
  bool hot;                        // see Calibration::usual
  SequenceBias bias;
};

// The nodes that one call of a drafter extends, tree by tree, parents first.
struct Level {
  int drafter;
  std::vector<Node> tips;
  double gain = 0;  // how much the best selection is expected to gain by the call, before the call's own cost
};

class Forest {
 public:
  // row_costs[n] is what n more rows add to the pass. It has two entries or more, and goes on in a straight line.
  Forest(Calibration& calibration, std::vector<double> row_costs, int batch);
  // Trees are numbered in the order in which they are added. A guess costs `guess_cost` beside its row.
  void add_tree(SequenceRecord& sequence, int max_nodes, int max_depth, double guess_cost);

  // growth.cpp
  void add(const Level& level, std::vector<Candidates> answers, bool is_paid);
  void set_noise(Node node, Noise noise) { branching_[node].evidence.noise = noise; }
  void pin(const Level& level);
  void learn(int tree, const std::vector<Token>& written);
  Path path(Node node) const;
  int source(Node node) const;
  const std::vector<Node>& nodes(int tree) const { return trees_[tree].nodes; }  // the root first
  bool was_asked(int tree, int drafter) const { return trees_[tree].asked >> drafter & 1; }

  // selection.cpp
  double row_cost(size_t rows) const;
  double marginal_row_cost(size_t rows) const;
  Level free_level(int drafter, const std::vector<int>& trees) const;
  Level paid_level(int drafter, const std::vector<int>& trees, int depth);
  Level widened(const Level& level, int depth);
  std::vector<std::vector<Node>> selected();

  // By node. A root stands for its sequence's last token.
  std::vector<Token> token;
  std::vector<Node> parent;
  std::vector<double> probability;  // that the target writes the node's whole path
  std::vector<int> tree_of, depth_of;

 private:
  struct Tree {
    SequenceRecord* sequence;
    size_t max_nodes;
    int max_depth;
    double guess_cost;
    std::vector<Node> nodes{};
    uint32_t asked = 0;  // a bit for each drafter that has extended any of its nodes
  };
  struct Branching {
    uint32_t asked = 0;  // a bit for each drafter that has extended this node
    bool pinned = false;
    Evidence evidence;
    Forecasts forecasts;
    std::vector<Node> children;
  };
  struct Guess {
    double gain;  // before the cost of its row
    int tree;
    Node node;   // the guess itself, or the tip after which it is hoped for
    bool hoped;  // no drafter has named its token yet
  };
  struct Selection {
    std::vector<Guess> ranked;  // all that fit their trees, best first
    size_t count = 0;           // how many of them are worth their rows
    double gain = 0;
  };

  Node add_node(int tree, Node parent, Token token, double probability);
  Node child(Node node, Token token) const;
  void spread(Node node);

  bool is_open(Node node, int drafter) const;
  double uncertainty(Node node) const;
  std::vector<std::vector<Node>> open_tips(int drafter, int depth);
  Level with_ancestors(int drafter, const std::vector<Node>& tips) const;
  Selection select(const std::vector<Guess>& ranked) const;
  const Selection& selection();

  Calibration& calibration_;
  std::vector<double> row_costs_;
  int batch_;              // sequences that decode in this step, with a tree or without
  double least_row_cost_;  // a guess that gains less could only fill a row that others have paid for
  std::vector<Tree> trees_;
  std::vector<Branching> branching_;  // by node
  Selection selection_;
  bool selection_is_stale_ = true;
};

}  // namespace forerun
