// What a drafter answers.
#pragma once
#include <cstdint>
#include <vector>

namespace forerun {

using Token = int32_t;
using Path = std::vector<Token>;  // the guesses from the root, which is not one of them, down to a node
constexpr Token NO_TOKEN = -1;

struct Candidate {
  Token token;
  double confidence;  // the drafter's own estimate that the target writes this token
  int kind;           // candidates of one kind are calibrated together
};
using Candidates = std::vector<Candidate>;  // after one node, best first

}  // namespace forerun
