#include "ngrams.h"

#include <algorithm>
#include <climits>
#include <cmath>

namespace forerun {
namespace {

constexpr int LONGEST_MATCH = 48;  // a longer one is no surer
constexpr int PLACES = 4;      // how many of an n-gram's latest places are compared, and how many after the bookmark
constexpr int CATCH_UP = 256;  // most tokens indexed in one step, after a preemption or a long time without guessing

// The odds that a match goes on. They are only a start: calibration learns what each kind of match is worth.
double odds_of(int length, bool is_predicted) { return 0.2 * std::pow(length, 1.3) * (is_predicted ? 3 : 1); }

// Lengths within a factor of two are of one kind, and those in the prediction are counted apart.
int kind_of(int length, bool is_predicted) { return (std::ilogb(length) + 1) * (is_predicted ? -1 : 1); }

// The same for earlier answers. These were fitted to the answers of SmolLM2, by the squared error of the confidences.
// A match that resumes beyond one differing token, such as a name, is nearly as good as an unbroken one.
double odds_of(const AnswerIndex::Match& match) {
  return 0.08 * std::pow(match.length, 1.8) * std::exp(0.45 * match.resumed);
}
constexpr double USED = 3;        // times the odds, for a token that the request's own text has too
constexpr double NOVELTY = 2.3;   // odds of a new token, for each of a token that only one of several answers had there
constexpr double DOUBT = 0.05;    // odds against the longest match. They fall with the number of answers that agree.
constexpr int EARLIER_KINDS = 8;  // the first, above those of the own text

// The target writes the token with the highest log probability + noise. Lookup knows the first term only roughly, so
// it gives the second less than its full weight, and little at a low temperature, where most tokens are certain.
double noise_factor(const Noise& noise, Token token) {
  const double weight = std::min(0.45 * noise.temperature, 1.0), usual = 0.7;
  return std::exp(weight * (noise.gumbel(token) - usual));
}

template <class List> auto find_token(List& list, Token token) {
  return std::find_if(list.begin(), list.end(), [&](const auto& each) { return each.token == token; });
}

}  // namespace

NgramTable::NgramTable(std::vector<Token> own_text, int shortest, int longest)
    : text(std::move(own_text)), shortest(shortest), longest(longest), entries_(longest - shortest + 1) {
  for (int n = shortest; n <= longest; n++) {
    auto& entries = entries_[n - shortest];
    for (int place = n; place < int(text.size()); place++) entries.emplace_back(hash_before(text, place, n), place);
    std::sort(entries.begin(), entries.end());
  }
}

void NgramTable::add(const std::vector<Token>& longer, int place) {
  for (int n = shortest; n <= std::min(longest, place); n++) {
    auto& entries = entries_[n - shortest];
    const std::pair entry(hash_before(longer, place, n), place);
    entries.insert(std::lower_bound(entries.begin(), entries.end(), entry), entry);
  }
}

void NgramTable::find(const std::vector<Token>& ending, int n, int from, std::vector<int>& latest,
                      std::vector<int>& ahead) const {
  const auto& entries = entries_[n - shortest];
  const uint32_t hash = hash_before(ending, int(ending.size()), n);
  auto at = [&](int place) { return std::lower_bound(entries.begin(), entries.end(), std::pair(hash, place)); };
  const auto first = at(0);
  if (first == entries.end() || first->first != hash) return;
  const auto next = at(from), end = at(INT_MAX);
  for (auto each = end - std::min<ptrdiff_t>(PLACES, end - first); each != end; each++) latest.push_back(each->second);
  for (auto each = next; each != end && ahead.size() < PLACES; each++) ahead.push_back(each->second);
}

NgramSearch::NgramSearch(std::shared_ptr<const NgramTable> known)
    : known_(known), written_({}, known->shortest, known->longest), text_(known->text), indexed_(int(text_.size())) {
  prompt_start_ = int(std::find(text_.begin(), text_.end(), NO_TOKEN) - text_.begin()) + 1;
  mark_used(text_);
}

void NgramSearch::read(const std::vector<Token>& tokens) {
  text_.insert(text_.end(), tokens.begin(), tokens.end());
  mark_used(tokens);
  for (const int end = std::min(int(text_.size()), indexed_ + CATCH_UP); indexed_ < end; indexed_++)
    written_.add(text_, indexed_);
  std::vector<Match> matches = search();
  if (!matches.empty() && matches[0].length > known_->longest) bookmark_ = matches[0].place;
  found_ = {{Path(), ranked(matches)}};
}

Candidates NgramSearch::continuations(const Path& path, const AnswerIndex* earlier, const Noise& noise) {
  text_.insert(text_.end(), path.begin(), path.end());
  Candidates candidates = own_odds(path);
  double total = 1;  // the odds of a token that is not listed
  if (earlier) total += add_votes(earlier->matches(text_, known_->shortest), candidates);
  text_.resize(text_.size() - path.size());

  if (noise.temperature > 0)
    for (Candidate& each : candidates) each.confidence *= noise_factor(noise, each.token);
  for (Candidate& each : candidates) total += each.confidence;
  for (Candidate& each : candidates) each.confidence /= total;
  std::stable_sort(candidates.begin(), candidates.end(), [](auto& a, auto& b) { return a.confidence > b.confidence; });
  return candidates;
}

// The tokens that follow the matches in the request's own text, which ends with `path`. A confidence is still odds.
Candidates NgramSearch::own_odds(const Path& path) {
  std::vector<Match>& matches = found_[path];
  if (matches.empty() && !path.empty())  // those of its parent that its token bears out; no search finds longer ones
    for (const Match& match : found_[Path(path.begin(), path.end() - 1)])
      if (text_[match.place] == path.back())
        matches.push_back({std::min(match.length + 1, LONGEST_MATCH), match.place + 1});
  if (matches.empty()) matches = search();

  Candidates candidates;
  for (const auto [length, place] : matches) {
    const Token token = text_[place];
    if (token == NO_TOKEN) continue;
    const bool is_predicted = place < prompt_start_;
    auto same = find_token(candidates, token);
    // Matches that agree are not independent, so all but the first count half.
    const double odds = odds_of(length, is_predicted) / (same == candidates.end() ? 1 : 2);
    if (same == candidates.end()) candidates.push_back({token, odds, kind_of(length, is_predicted)});
    else same->confidence += odds;
  }
  return candidates;
}

// Adds the odds of what earlier answers went on with. Returns the odds that they add for a token that none of them had:
// as in Good-Turing estimation, many tokens that were each seen once mean that the next is likely to be new too.
double NgramSearch::add_votes(const std::vector<AnswerIndex::Match>& matches, Candidates& candidates) const {
  struct Votes {
    Token token;
    int count = 0, longest = 0;
    double odds = 0;
  };
  std::vector<Votes> votes;
  double total = 0, unlisted = 0;
  for (const AnswerIndex::Match& match : matches) {
    auto same = find_token(votes, match.next);
    if (same == votes.end()) same = votes.insert(same, {match.next});
    const double odds = odds_of(match);
    *same = {match.next, same->count + 1, std::max(same->longest, match.length), same->odds + odds};
    total += odds;
  }
  for (auto [token, count, longest, odds] : votes) {
    if (count == 1) unlisted += NOVELTY * odds * (1 - odds / total);
    if (size_t(token) < is_used_.size() && is_used_[token]) odds *= USED;
    unlisted += DOUBT * odds / count;
    auto same = find_token(candidates, token);
    if (same == candidates.end()) same = candidates.insert(same, {token, 0, 0});
    if (odds > same->confidence) same->kind = EARLIER_KINDS + std::ilogb(longest);
    same->confidence += odds;
  }
  return unlisted;
}

void NgramSearch::mark_used(const std::vector<Token>& tokens) {
  for (Token token : tokens) {
    if (token == NO_TOKEN) continue;
    if (size_t(token) >= is_used_.size()) is_used_.resize(token + 1);
    is_used_[token] = true;
  }
}

// Takes the longest known n-gram that ends the text, and measures the match at a few of its places.
std::vector<NgramSearch::Match> NgramSearch::search() const {
  const int end = int(text_.size());
  for (int n = std::min(known_->longest, end); n >= known_->shortest; n--) {
    std::vector<int> latest, places;
    known_->find(text_, n, bookmark_, latest, places);
    written_.find(text_, n, bookmark_, latest, places);
    if (latest.empty()) continue;
    places.insert(places.end(), latest.end() - std::min<ptrdiff_t>(PLACES, latest.size()), latest.end());
    std::sort(places.begin(), places.end());
    places.erase(std::unique(places.begin(), places.end()), places.end());
    std::vector<Match> matches;
    for (int place : places) {
      int length = std::min(n, LONGEST_MATCH);
      while (length < std::min(place, LONGEST_MATCH) && text_[place - length - 1] == text_[end - length - 1]) length++;
      matches.push_back({length, place});
    }
    return ranked(matches);
  }
  return {};
}

// The longest first, then the nearest after the bookmark. Beside one of twice its length, a match says nothing.
std::vector<NgramSearch::Match> NgramSearch::ranked(std::vector<Match> matches) const {
  const int end = int(text_.size());
  auto order = [&](const Match& match) { return std::pair(-match.length, (match.place - bookmark_ + end) % end); };
  std::sort(matches.begin(), matches.end(), [&](const Match& a, const Match& b) { return order(a) < order(b); });
  while (!matches.empty() && 2 * matches.back().length <= matches.front().length) matches.pop_back();
  return matches;
}

}  // namespace forerun
