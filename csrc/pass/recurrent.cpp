// The steps that keep recurrent state. Text changes a sequence's committed state. A guess reads that state and its
// ancestors' records, and writes a record of its own.
#include <algorithm>
#include <cmath>

#include "pass.h"

namespace forerun {
namespace {

constexpr long CHANNELS_AT_ONCE = 256;

// One head's share of a recurrence's state and records.
struct HeadLayout : DeltaHead {
  HeadLayout(const Kernels& kernels, const Recurrence& kind)
      : DeltaHead{kind.key_dim, kind.value_dim, padded(kernels, kind.value_dim)} {}
  long state_floats() const { return key_dim * padded_dim; }
  long record_floats() const { return key_dim + padded_dim + 1; }
};

void check_sizes(const Kernels&, const Convolution& kind, const States& states) {
  require(kind.channels > 0 && states.state_floats == (kind.width - 1) * kind.channels &&
              states.record_floats == kind.channels,
          "The state was made for another convolution.");
}

void check_sizes(const Kernels& kernels, const Recurrence& kind, const States& states) {
  HeadLayout head(kernels, kind);
  require(kind.heads > 0 && kind.key_dim > 0 && kind.value_dim > 0 &&
              states.state_floats == kind.heads * head.state_floats() &&
              states.record_floats == kind.heads * head.record_floats(),
          "The state was made for another recurrence or another instruction set.");
}

void check_slots(const States& states, const StateSlots& slots) {
  require(slots.own >= 0 && slots.own < states.running && slots.restore < states.slots &&
              (slots.save_at < 0 || (slots.save >= 0 && slots.save < states.slots)),
          "A sequence's slot lies outside the recurrent state.");
}

void check_path(const States& states, const std::vector<long>& path) {
  for (long guess : path) require(guess >= 0 && guess < states.guesses, "A guess has no record.");
}

// What one token brings to one head of a recurrence, and where the results go.
struct Token {
  long row, head;
  const float *query, *key, *value;
  float step, decay;
  const float* from;
  float *to, *record, *out, *scratch;
};

long own_bit(uint64_t mask) { return 63 - __builtin_clzll(mask); }

// A sequence's rows: text from `first`, then guesses from `guesses` to `end`.
struct Sequence {
  StateSlots slots;
  long first, guesses, end;

  Sequence(const Batch& batch, long index) : first(batch.starts[index]), guesses(first), end(batch.starts[index + 1]) {
    const int64_t* given = batch.states + 4 * index;
    slots = {long(given[0]), long(given[1]), long(given[2]), long(given[3])};
    while (guesses < end && batch.masks[guesses] == 0) guesses++;
  }

  // Brings these floats of its own slot to the state before its first row. False if it has nothing to do there.
  bool begin(const Batch& batch, const States& states, long layer, long offset, long count) const {
    if (slots.own < 0 || first == end) return false;
    float* own = states.state(layer, slots.own) + offset;
    if (first < guesses && batch.positions[first] == 0) std::fill_n(own, count, 0.f);
    else if (slots.restore >= 0) std::copy_n(states.state(layer, slots.restore) + offset, count, own);
    return true;
  }
};

// Some channels of a convolution's state, and of the inputs that follow it.
template <class Input> struct History {
  const Convolution& kind;
  float* state;
  long first, count;
  Input input;

  // The last input that the state holds has the number -1.
  const float* operator[](long number) const {
    return (number < 0 ? state + (kind.width - 1 + number) * kind.channels : input(number)) + first;
  }
  // Writes the state after `inputs` inputs, which may go to the state itself.
  void keep(long inputs, float* to) const {
    for (long place = 0; place < kind.width - 1; place++) {
      const float* from = (*this)[inputs - (kind.width - 1) + place];
      if (float* kept = to + place * kind.channels + first; kept != from) std::copy_n(from, count, kept);
    }
  }
  // Commits `inputs` inputs, the first of which is at `position`.
  void commit(long inputs, long position, const States& states, long layer, const StateSlots& slots) const {
    long before = slots.save_at - position;
    if (slots.save_at >= 0 && before >= 0 && before < inputs) keep(before, states.state(layer, slots.save));
    keep(inputs, state);
  }
};
template <class Input> History(const Convolution&, float*, long, long, Input) -> History<Input>;

}  // namespace

template <class Kind> const States& Pass::checked_states(long storage, long layer, const Kind& kind) const {
  need_sequences();
  require(storage >= 0 && storage < long(state_.recurrent.size()), "The state lacks a part that the program uses.");
  const States& states = state_.recurrent[storage];
  require(layer >= 0 && layer < states.layers, "The state has no such layer.");
  check_sizes(kernels_, kind, states);
  for (long index = 0; index < batch_.sequences; index++) {
    Sequence sequence(batch_, index);
    if (sequence.slots.own < 0) continue;
    check_slots(states, sequence.slots);
    for (long row = sequence.guesses; row < sequence.end; row++)
      require(batch_.masks[row] && own_bit(batch_.masks[row]) < states.guesses,
              "A sequence's guesses must follow its text, and each must have a record.");
  }
  return states;
}

void Pass::run(const step::Convolve& step) {
  const Convolution kind{step.x.width, long(step.weight.size()) / step.x.width};
  const States& states = checked_states(step.storage, step.layer, kind);
  const long blocks = ceil_div(kind.channels, CHANNELS_AT_ONCE);
  const long bytes = 2 * batch_.rows * long(step.weight.size() * sizeof(float));  // the weights and the inputs
  share({batch_.sequences * blocks, bytes}, [&](long item, int) {
    const Sequence sequence(batch_, item / blocks);
    const long first = item % blocks * CHANNELS_AT_ONCE, count = std::min(CHANNELS_AT_ONCE, kind.channels - first);
    for (long row = sequence.first; row < sequence.end; row++) std::fill_n(at(step.out, row) + first, count, 0.f);
    if (sequence.slots.own < 0) return;
    for (long place = 0; place < kind.width - 1; place++)
      sequence.begin(batch_, states, step.layer, place * kind.channels + first, count);

    const long own = sequence.slots.own, text = sequence.guesses - sequence.first;
    const History history{kind, states.state(step.layer, own), first, count,
                          [&](long number) -> const float* { return at(step.x, sequence.first + number); }};
    for (long row = sequence.first; row < sequence.end; row++) {
      uint64_t guesses = batch_.masks[row];
      if (guesses)
        std::copy_n(at(step.x, row) + first, count, states.record(step.layer, own, own_bit(guesses)) + first);
      long number = std::min(row - sequence.first, text - 1);
      float* out = at(step.out, row) + first;
      for (long place = kind.width - 1; place >= 0; place--) {  // from its own input back
        const float *weight = &step.weight[place * kind.channels + first], *x;
        if (guesses) {
          x = states.record(step.layer, own, own_bit(guesses)) + first;
          guesses ^= 1ULL << own_bit(guesses);
        } else {
          x = history[number--];
        }
        for (long i = 0; i < count; i++) out[i] += weight[i] * x[i];
      }
      if (!step.bias.empty())
        for (long i = 0; i < count; i++) out[i] += step.bias[first + i];
    }
    if (text) history.commit(text, batch_.positions[sequence.first], states, step.layer, sequence.slots);
  });
}

void Pass::advance(const Convolution& kind, const States& states, const StateSlots& slots, long end,
                   const std::vector<long>& path) {
  check_sizes(kernels_, kind, states), check_slots(states, slots), check_path(states, path);
  share({states.layers, states.layers * states.state_floats * long(sizeof(float))}, [&](long layer, int) {
    const History history{kind, states.state(layer, slots.own), 0, kind.channels,
                          [&](long number) -> const float* { return states.record(layer, slots.own, path[number]); }};
    history.commit(long(path.size()), end, states, layer, slots);
  });
}

// `rule` takes a head's layout and a Token.
template <class Step, class Rule> void Pass::recur(const Step& step, Rule rule) {
  const Recurrence kind{step.step.width, step.key_dim, step.values.width / step.step.width};
  const States& states = checked_states(step.storage, step.layer, kind);
  const HeadLayout layout(kernels_, kind);
  const long size = layout.state_floats(), sharing = kind.heads * kind.key_dim / step.keys.width;
  auto scratch = workspace_.thread_scratch(size + layout.record_floats() + kind.key_dim);
  const long bytes = batch_.rows * states.state_floats * long(sizeof(float));
  share({batch_.sequences * kind.heads, bytes}, [&](long item, int thread) {
    const Sequence sequence(batch_, item / kind.heads);
    const StateSlots& slots = sequence.slots;
    const long head = item % kind.heads, key = head / sharing * kind.key_dim, value = head * kind.value_dim;
    if (!sequence.begin(batch_, states, step.layer, head * size, size)) {
      for (long row = sequence.first; row < sequence.end; row++)
        std::fill_n(at(step.out, row) + value, kind.value_dim, 0.f);
      return;
    }
    float *committed = states.state(step.layer, slots.own) + head * size, *guessed = scratch(thread);
    float *text_record = guessed + size, *query = text_record + layout.record_floats();
    auto record = [&](long guess) {
      return states.record(step.layer, slots.own, guess) + head * layout.record_floats();
    };
    auto take = [&](long row, const float* from, float* to, float* new_record) {
      float sum = at(step.step, row)[head] + step.step_bias[head],
            softplus = sum > 20 ? sum : std::log1p(std::exp(sum));
      // A decay too small to matter would fill the state with subnormal numbers, which are slow.
      float rate = std::exp(step.log_rate[head]) * softplus, decay = rate > 60 ? 0 : std::exp(-rate);
      rule(layout, Token{row, head, at(step.queries, row) + key, at(step.keys, row) + key, at(step.values, row) + value,
                         softplus, decay, from, to, new_record, at(step.out, row) + value, query});
    };

    for (long row = sequence.first; row < sequence.guesses; row++) {
      if (slots.save_at >= 0 && batch_.positions[row] == slots.save_at)
        std::copy_n(committed, size, states.state(step.layer, slots.save) + head * size);
      take(row, committed, committed, text_record);
    }
    uint64_t applied = 0;  // the guesses whose records `guessed` holds
    for (long row = sequence.guesses; row < sequence.end; row++) {
      const uint64_t mask = batch_.masks[row], ancestors = mask ^ 1ULL << own_bit(mask);
      if (applied != ancestors) applied = 0;
      const float* state = applied ? guessed : committed;
      for (uint64_t left = ancestors ^ applied; left; left &= left - 1, state = guessed)
        kernels_.apply(layout, record(__builtin_ctzll(left)), state, guessed);
      take(row, state, guessed, record(own_bit(mask)));
      applied = mask;
    }
  });
}

void Pass::run(const step::GatedDeltaRule& step) {
  recur(step, [&](const DeltaHead& head, const Token& t) {
    const float beta = 1 / (1 + std::exp(-at(step.beta, t.row)[t.head]));
    kernels_.recur(head, {t.query, t.key, t.value, beta, t.decay}, t.from, t.to, t.record, t.out, t.scratch);
  });
}

void Pass::run(const step::SelectiveScan& step) {
  recur(step, [&](const DeltaHead& head, const Token& t) {
    kernels_.scan(head, {t.query, t.key, t.value, t.step, t.decay, step.skip[t.head]}, t.from, t.to, t.record, t.out);
  });
}

void Pass::advance(const Recurrence& kind, const States& states, const StateSlots& slots, long end,
                   const std::vector<long>& path) {
  check_sizes(kernels_, kind, states), check_slots(states, slots), check_path(states, path);
  const HeadLayout layout(kernels_, kind);
  const long size = layout.state_floats();
  const long bytes = long(path.size()) * states.layers * states.state_floats * long(sizeof(float));
  share({states.layers * kind.heads, bytes}, [&](long item, int) {
    long layer = item / kind.heads, head = item % kind.heads, position = end;
    float* state = states.state(layer, slots.own) + head * size;
    for (long guess : path) {
      if (slots.save_at >= 0 && position++ == slots.save_at)
        std::copy_n(state, size, states.state(layer, slots.save) + head * size);
      kernels_.apply(layout, states.record(layer, slots.own, guess) + head * layout.record_floats(), state, state);
    }
  });
}

}  // namespace forerun
