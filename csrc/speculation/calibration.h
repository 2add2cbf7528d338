// Turns the drafters' confidences into probabilities, and learns from what the target then writes.
#pragma once
#include <map>
#include <utility>

#include "candidate.h"
#include "noise.h"

namespace forerun {

// One drafter's candidates after a node. Drafters are numbered from the least informed to the best.
struct Opinion {
  int drafter;
  Candidates candidates;
};

// All that is known of the token after a node, before the target's pass.
struct Evidence {
  // None is empty. The best informed comes first and is called the leader. The others are second opinions.
  std::vector<Opinion> opinions;
  Noise noise;
};

struct Forecast {
  Token token;
  double probability;  // that the target writes the token, if it reaches the node
};
using Forecasts = std::vector<Forecast>;

using Role = std::pair<int, bool>;            // a drafter, and whether it leads
using SequenceBias = std::map<Role, double>;  // how much easier one sequence's text is than most, in log odds

// A multinomial logistic regression over a node's candidates and "none of these", trained by online gradient descent.
// It starts from the drafters' own odds. Shared weights learn each drafter's habits, and what two say together.
class Calibration {
 public:
  Forecasts forecast(const Evidence& evidence, SequenceBias& sequence);
  void learn(const Evidence& evidence, SequenceBias& sequence, const Forecasts& forecasts, Token written);

  // The recent mean probabilities of a drafter's first candidate, its second and so on: what one more call should
  // bring. Texts sampled at a high temperature are `hot`, and are counted apart so that they spoil nothing for others.
  const std::vector<double>& usual(int drafter, bool hot) { return usual_[{drafter, hot}].by_rank; }
  void note_usual(const Opinion& opinion, const Noise& noise, SequenceBias& sequence, bool hot);

 private:
  struct Weights {
    // A second opinion counts half at first, since the leader has read the same text.
    explicit Weights(bool leads) : slope(leads ? 1 : 0.5) {}
    double slope, bias = 0;
    double noise = 0;        // how much more, or less, the target heeds the noise than the drafter has allowed for
    double overlooked = -2;  // for a token that the leader did not list, against all such tokens
    std::map<int, double> kinds;
    std::map<int, double> agreement;  // by leader: for a token that both put first
  };
  struct Usual {
    std::vector<double> by_rank{0.7, 0.1, 0.04};  // those of a good drafter, so that a new one gets tried
  };

  template <class Term> void each_term(const Evidence& evidence, SequenceBias& sequence, Term term);

  std::map<Role, Weights> weights_;
  std::map<std::pair<int, bool>, Usual> usual_;
};

}  // namespace forerun
