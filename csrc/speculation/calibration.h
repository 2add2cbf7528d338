// Turns the drafters' confidences into probabilities, and learns from what the target then writes.
#pragma once
#include <map>
#include <utility>

#include "candidate.h"

namespace forerun {

// One drafter's candidates after a node. Drafters are numbered from the least informed to the best.
struct Opinion {
  int drafter;
  Candidates candidates;
};
// The best informed comes first and is called the leader. The others are second opinions.
using Opinions = std::vector<Opinion>;

struct Forecast {
  Token token;
  double probability;  // that the target writes the token, if it reaches the node
};
using Forecasts = std::vector<Forecast>;

using Role = std::pair<int, bool>;            // a drafter, and whether it leads
using SequenceBias = std::map<Role, double>;  // how much easier one sequence's text is than most, in log odds

// A multinomial logistic regression over a node's candidates and "none of these", trained by online gradient descent.
// It starts from the drafters' own odds. Shared weights learn each drafter's habits.
class Calibration {
 public:
  Forecasts forecast(const Opinions& opinions, SequenceBias& sequence);
  void learn(const Opinions& opinions, SequenceBias& sequence, const Forecasts& forecasts, Token written);

  // The recent mean probabilities of a drafter's first candidate, its second and so on: what one more call should
  // bring. Texts sampled at a high temperature are `hot`, and are counted apart so that they spoil nothing for others.
  const std::vector<double>& usual(int drafter, bool hot) { return usual_[{drafter, hot}].by_rank; }
  void note_usual(const Opinion& opinion, SequenceBias& sequence, bool hot);

 private:
  struct Weights {
    double slope = 1, bias = 0;
    std::map<int, double> kinds;
  };
  struct Usual {
    std::vector<double> by_rank{0.7, 0.1, 0.04};  // those of a good drafter, so that a new one gets tried
  };

  std::map<Role, Weights> weights_;
  double overlooked_ = -2;  // log odds of a token that the leader did not list, against all such tokens
  std::map<std::pair<int, bool>, Usual> usual_;
};

}  // namespace forerun
