#include "answers.h"

#include <algorithm>

#include "ngrams.h"

namespace forerun {
namespace {

constexpr int LONGEST_MATCH = 32;  // a longer one is no surer
constexpr int RESUMED = 8;         // tokens that are compared beyond a match
constexpr size_t ENOUGH = 32;      // matches, which tell frequencies well enough. No walk follows more links either.
constexpr int FIRST_PLACES = 256;  // so that a user with one short answer takes little memory
constexpr int LONGEST_SHARE = 8;   // one answer fills at most an eighth of the index, with its end

}  // namespace

void AnswerIndex::add(const std::vector<Token>& text, int start) {
  const int length = std::min(int(text.size()) - start, capacity_ / LONGEST_SHARE);
  const int kept = std::min(int(text.size()), LONGEST_MATCH + length);
  make_room(1 + kept);
  text_.push_back(NO_TOKEN);
  text_.insert(text_.end(), text.end() - kept, text.end());
  const int end = int(text_.size());
  answers_.emplace_back(end - length, end);
  link(end - length, end);
}

std::vector<AnswerIndex::Match> AnswerIndex::matches(const std::vector<Token>& text, int shortest) const {
  std::vector<Match> found;
  const int end = int(text.size()), longest = std::min(end, LONGEST_MATCH);
  for (size_t size = 0; size < SIZES.size() && found.size() < ENOUGH && !answers_.empty(); size++) {
    if (SIZES[size] > end) continue;
    const int least = std::max(SIZES[size], shortest), most = size ? SIZES[size - 1] - 1 : LONGEST_MATCH;
    int place = latest_[bucket(text, end, SIZES[size])][size];
    for (size_t links = 0; place && links < ENOUGH; links++, place = previous_[place][size]) {
      int length = 0;
      while (length < std::min(longest, place) && text_[place - length - 1] == text[end - length - 1]) length++;
      if (length < least || length > most) continue;
      int resumed = 0;
      for (int back = length + 2; back <= std::min({length + 1 + RESUMED, place, end}); back++)
        resumed += text_[place - back] == text[end - back];
      found.push_back({length, resumed, text_[place]});
    }
  }
  return found;
}

size_t AnswerIndex::bytes() const {
  return text_.capacity() * sizeof(Token) + answers_.capacity() * sizeof(answers_[0]) +
         (latest_.capacity() + previous_.capacity()) * sizeof(Links);
}

// Doubles the tables or drops old answers. Either way all links are made anew, which many additions pay for.
void AnswerIndex::make_room(int tokens) {
  if (text_.size() + tokens <= previous_.size()) return;
  if (int(text_.size()) + tokens > capacity_) {
    auto ends_early = [&](const auto& answer) { return answer.second < capacity_ / 2; };
    const auto last = std::partition_point(answers_.begin(), answers_.end(), ends_early);
    const int dropped = last->second;
    answers_.erase(answers_.begin(), last + 1);
    text_.erase(text_.begin(), text_.begin() + dropped);
    for (auto& [begin, end] : answers_) begin -= dropped, end -= dropped;
  }
  size_t places = std::max<size_t>(FIRST_PLACES, previous_.size());
  while (places < text_.size() + tokens) places *= 2;
  places = std::min<size_t>(places, capacity_);
  text_.reserve(places);
  latest_.assign(places, {});
  previous_.assign(places, {});
  for (const auto& [begin, end] : answers_) link(begin, end);
}

void AnswerIndex::link(int begin, int end) {
  for (int place = begin; place < end; place++)
    for (size_t size = 0; size < SIZES.size(); size++)
      if (SIZES[size] <= place)
        previous_[place][size] = std::exchange(latest_[bucket(text_, place, SIZES[size])][size], place);
}

size_t AnswerIndex::bucket(const std::vector<Token>& text, int place, int n) const {
  return uint64_t(hash_before(text, place, n) * 0x9E3779B1u) * latest_.size() >> 32;
}

}  // namespace forerun
