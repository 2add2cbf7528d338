// One user's earlier answers, and the places in them where a text's last tokens occur (arXiv 2411.04975).
#pragma once
#include <array>
#include <cstddef>
#include <utility>

#include "candidate.h"

namespace forerun {

// The answers lie end to end, and each place in them is linked to the previous one that follows the same n-gram, as in
// LZ77's hash chains. A search walks a fixed number of links, so its cost depends on neither the size nor the text.
class AnswerIndex {
 public:
  struct Match {
    int length;
    int resumed;  // how many of the eight tokens before the one that ends the match are the same again
    Token next;   // what the answer went on with
  };

  // It holds at most `capacity` tokens, 256 or more. When they are used up, the older half is dropped.
  explicit AnswerIndex(int capacity) : capacity_(capacity) {}
  // The answer is `text` from `start` on. The end of its prompt is kept so that it can match, but is never guessed.
  void add(const std::vector<Token>& text, int start);
  // Occurrences of the last `shortest` or more tokens of `text`: the longest and, among those, the latest.
  std::vector<Match> matches(const std::vector<Token>& text, int shortest) const;
  size_t bytes() const;

 private:
  static constexpr std::array<int, 4> SIZES{8, 4, 2, 1};  // of the n-grams
  using Links = std::array<int, SIZES.size()>;            // a place for each size, or 0 for none

  void make_room(int tokens);
  void link(int begin, int end);
  size_t bucket(const std::vector<Token>& text, int place, int n) const;

  int capacity_;
  std::vector<Token> text_;                   // for each answer: NO_TOKEN, the end of its prompt, and the answer
  std::vector<std::pair<int, int>> answers_;  // where each begins and ends
  std::vector<Links> latest_;                 // by an n-gram's hash
  std::vector<Links> previous_;               // by place
};

}  // namespace forerun
