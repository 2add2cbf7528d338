// Lookup: guesses that a text goes on as it did after an earlier occurrence of its last tokens, in the request's own
// text or in earlier answers (answers.h).
//
// A request's own text is its prediction, then NO_TOKEN, then its prompt and its answer. A place in it is the index of
// the token that came after an n-gram.
#pragma once
#include <map>
#include <memory>
#include <utility>

#include "answers.h"
#include "candidate.h"
#include "noise.h"

namespace forerun {

// Of the n tokens before a place.
inline uint32_t hash_before(const std::vector<Token>& text, int place, int n) {
  uint32_t hash = 0;
  for (int at = place - n; at < place; at++) hash = hash * 0x9E3779B1u + uint32_t(text[at]);
  return hash;
}

// The places of n-grams, sorted by hash. Two n-grams with one hash share their places, which costs a wrong guess.
class NgramTable {
 public:
  // Indexes `text` for each n from `shortest` to `longest`.
  NgramTable(std::vector<Token> text, int shortest, int longest);
  void add(const std::vector<Token>& text, int place);
  // Of the n-gram that ends `ending`, appends the last few places to `latest` and the first few from `from` to `ahead`.
  void find(const std::vector<Token>& ending, int n, int from, std::vector<int>& latest, std::vector<int>& ahead) const;

  const std::vector<Token> text;
  const int shortest, longest;

 private:
  std::vector<std::vector<std::pair<uint32_t, int>>> entries_;  // by n - shortest: (hash, place), ascending
};

// One sequence's search. The samples of a request share the table of its prediction and its prompt.
class NgramSearch {
 public:
  explicit NgramSearch(std::shared_ptr<const NgramTable> known);
  size_t tokens_read() const { return text_.size() - prompt_start_; }
  void read(const std::vector<Token>& tokens);
  // `earlier` may be null.
  Candidates continuations(const Path& path, const AnswerIndex* earlier, const Noise& noise);

 private:
  struct Match {
    int length, place;
  };

  Candidates own_odds(const Path& path);
  double add_votes(const std::vector<AnswerIndex::Match>& matches, Candidates& candidates) const;
  void mark_used(const std::vector<Token>& tokens);
  std::vector<Match> search() const;
  std::vector<Match> ranked(std::vector<Match> matches) const;

  std::shared_ptr<const NgramTable> known_;
  NgramTable written_;
  std::vector<Token> text_;
  std::vector<bool> is_used_;  // by token: whether the text has it
  int prompt_start_, indexed_;
  int bookmark_ = 0;  // where the text was last seen copying from, so that it finds its place after an edit
  std::map<Path, std::vector<Match>> found_;  // for each path that was asked about since the text last grew
};

}  // namespace forerun
