#include "calibration.h"

#include <algorithm>
#include <cmath>
#include <functional>

namespace forerun {
namespace {

constexpr double SHARED_RATE = 0.02;            // the shared weights average over about 50 tokens
constexpr double SEQUENCE_RATE = 0.08;          // a sequence's bias has to settle within a short answer
constexpr double SLOPE_RATE = SHARED_RATE / 9;  // log odds are about 3 in size, and a step grows with their square
constexpr double USUAL_RATE = 0.08;             // the usual probabilities average over about 12 calls
constexpr double LEAST_CONFIDENCE = 1e-4;       // keeps log odds finite
constexpr double MOST_LOG_ODDS = 12;            // keeps every probability below 1
constexpr double USUAL_NOISE = 1;               // of a token that a drafter lists; all tokens have 0.58 on average
constexpr double HOTTEST = 1.5;                 // past this temperature the noise's weight would outgrow its rate

// The confidence that is left for "none of these".
double remainder(const Candidates& candidates) {
  double rest = 1;
  for (const Candidate& candidate : candidates) rest -= candidate.confidence;
  return std::max(rest, LEAST_CONFIDENCE);
}

template <class List> auto find_token(List& list, Token token) {
  return std::find_if(list.begin(), list.end(), [&](const auto& each) { return each.token == token; });
}

}  // namespace

// Calls term(token, weight, input, rate) for each term of each candidate's log odds against "none of these".
template <class Term> void Calibration::each_term(const Evidence& evidence, SequenceBias& sequence, Term term) {
  const Opinion& leader = evidence.opinions.front();
  const Noise& noise = evidence.noise;
  for (const Opinion& opinion : evidence.opinions) {
    const bool leads = &opinion == &leader;
    Weights& weights = weights_.try_emplace({opinion.drafter, leads}, leads).first->second;
    double& own_bias = sequence[{opinion.drafter, leads}];
    const double rest = remainder(opinion.candidates);
    for (const auto& [token, confidence, kind] : opinion.candidates) {
      // A second opinion only ever speaks for a token: the leader has weighed the alternatives.
      const double odds = std::max(confidence, LEAST_CONFIDENCE) / rest;
      term(token, weights.slope, leads ? std::log(odds) : std::log1p(2 * odds), SLOPE_RATE);
      term(token, weights.bias, 1, SHARED_RATE);
      term(token, weights.kinds[kind], 1, SHARED_RATE);
      term(token, own_bias, 1, SEQUENCE_RATE);
      if (leads && noise.temperature > 0)
        term(token, weights.noise, std::min(noise.temperature, HOTTEST) * (noise.gumbel(token) - USUAL_NOISE),
             SHARED_RATE);
      if (!leads && find_token(leader.candidates, token) == leader.candidates.end())
        term(token, weights.overlooked, 1, SHARED_RATE);
    }
    if (const Token first = opinion.candidates.front().token; !leads && first == leader.candidates.front().token)
      term(first, weights.agreement[leader.drafter], 1, SHARED_RATE);
  }
}

Forecasts Calibration::forecast(const Evidence& evidence, SequenceBias& sequence) {
  Forecasts forecasts;  // they hold log odds until the softmax
  each_term(evidence, sequence, [&](Token token, double weight, double input, double) {
    auto known = find_token(forecasts, token);
    if (known == forecasts.end()) known = forecasts.insert(known, {token, 0});
    known->probability += weight * input;
  });
  double total = 1;  // the odds of "none of these"
  for (Forecast& each : forecasts) total += each.probability = std::exp(std::min(each.probability, MOST_LOG_ODDS));
  for (Forecast& each : forecasts) each.probability /= total;
  return forecasts;
}

void Calibration::learn(const Evidence& evidence, SequenceBias& sequence, const Forecasts& forecasts, Token written) {
  each_term(evidence, sequence, [&](Token token, double& weight, double input, double rate) {
    weight += rate * input * ((token == written) - find_token(forecasts, token)->probability);
  });
}

// The opinion is judged alone, so that a drafter gets no credit for what another foresaw.
void Calibration::note_usual(const Opinion& opinion, const Noise& noise, SequenceBias& sequence, bool hot) {
  std::vector<double> latest;
  if (!opinion.candidates.empty())
    for (const Forecast& each : forecast({{opinion}, noise}, sequence)) latest.push_back(each.probability);
  std::sort(latest.begin(), latest.end(), std::greater<>());
  std::vector<double>& means = usual_[{opinion.drafter, hot}].by_rank;
  means.resize(std::max(means.size(), latest.size()));
  latest.resize(means.size());
  for (size_t rank = 0; rank < means.size(); rank++) means[rank] += USUAL_RATE * (latest[rank] - means[rank]);
}

}  // namespace forerun
