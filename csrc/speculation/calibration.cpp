#include "calibration.h"

#include <algorithm>
#include <cmath>
#include <functional>

namespace forerun {
namespace {

constexpr double SHARED_RATE = 0.02;            // the shared weights average over about 50 tokens
constexpr double SEQUENCE_RATE = 0.2;           // a sequence's bias has to settle within a short answer
constexpr double SLOPE_RATE = SHARED_RATE / 9;  // log odds are about 3 in size, and a step grows with their square
constexpr double USUAL_RATE = 0.08;             // the usual probabilities average over about 12 calls
constexpr double LEAST_CONFIDENCE = 1e-4;       // keeps log odds finite
constexpr double MOST_LOG_ODDS = 12;            // keeps every probability below 1

// The confidence that is left for "none of these".
double remainder(const Candidates& candidates) {
  double rest = 1;
  for (const Candidate& candidate : candidates) rest -= candidate.confidence;
  return std::max(rest, LEAST_CONFIDENCE);
}

// The regression's input. A second opinion only ever speaks for a token: the leader has weighed the alternatives.
double evidence(const Candidate& candidate, double rest, bool leads) {
  if (leads) return std::log(std::max(candidate.confidence, LEAST_CONFIDENCE) / rest);
  return std::log1p(2 * candidate.confidence / rest);
}

template <class List> auto find_token(List& list, Token token) {
  return std::find_if(list.begin(), list.end(), [&](const auto& each) { return each.token == token; });
}

}  // namespace

Forecasts Calibration::forecast(const Opinions& opinions, SequenceBias& sequence) {
  Forecasts forecasts;  // they hold log odds until the softmax
  for (const Opinion& opinion : opinions) {
    const bool leads = &opinion == &opinions.front();
    Weights& weights = weights_[{opinion.drafter, leads}];
    const double bias = weights.bias + sequence[{opinion.drafter, leads}], rest = remainder(opinion.candidates);
    for (const Candidate& candidate : opinion.candidates) {
      auto known = find_token(forecasts, candidate.token);
      if (known == forecasts.end()) known = forecasts.insert(known, {candidate.token, leads ? 0 : overlooked_});
      known->probability += weights.slope * evidence(candidate, rest, leads) + bias + weights.kinds[candidate.kind];
    }
  }
  double total = 1;  // the odds of "none of these"
  for (Forecast& each : forecasts) total += each.probability = std::exp(std::min(each.probability, MOST_LOG_ODDS));
  for (Forecast& each : forecasts) each.probability /= total;
  return forecasts;
}

void Calibration::learn(const Opinions& opinions, SequenceBias& sequence, const Forecasts& forecasts, Token written) {
  auto error_of = [&](Token token) { return (token == written) - find_token(forecasts, token)->probability; };
  for (const Opinion& opinion : opinions) {
    const bool leads = &opinion == &opinions.front();
    Weights& weights = weights_[{opinion.drafter, leads}];
    const double rest = remainder(opinion.candidates);
    for (const Candidate& candidate : opinion.candidates) {
      const double error = error_of(candidate.token);
      weights.slope += SLOPE_RATE * error * evidence(candidate, rest, leads);
      weights.bias += SHARED_RATE * error;
      weights.kinds[candidate.kind] += SHARED_RATE * error;
      sequence[{opinion.drafter, leads}] += SEQUENCE_RATE * error;
    }
  }
  const Candidates& listed = opinions.front().candidates;
  for (const Forecast& each : forecasts)
    if (find_token(listed, each.token) == listed.end()) overlooked_ += SHARED_RATE * error_of(each.token);
}

// The opinion is judged alone, so that a drafter gets no credit for what another foresaw.
void Calibration::note_usual(const Opinion& opinion, SequenceBias& sequence, bool hot) {
  std::vector<double> latest;
  for (const Forecast& each : forecast({opinion}, sequence)) latest.push_back(each.probability);
  std::sort(latest.begin(), latest.end(), std::greater<>());
  std::vector<double>& means = usual_[{opinion.drafter, hot}].by_rank;
  means.resize(std::max(means.size(), latest.size()));
  latest.resize(means.size());
  for (size_t rank = 0; rank < means.size(); rank++) means[rank] += USUAL_RATE * (latest[rank] - means[rank]);
}

}  // namespace forerun
