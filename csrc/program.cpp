#include "program.h"

namespace forerun {
namespace {

constexpr const char* MISFIT = "The widths of an operation's operands and weights do not fit each other.";

struct Checker {
  const Program& program;

  void operand(const Columns& value, long width) const {
    require(value.offset >= 0 && value.start >= 0 && value.width > 0 && value.start + value.width <= value.stride &&
                value.offset + value.stride <= program.row_floats(),
            "An operand lies outside the buffers.");
    require(value.width == width, MISFIT);
  }
  void optional(const Columns& value, long width) const {
    if (value.width) operand(value, width);
  }
  void result(const Columns& out, long width) const {
    operand(out, width);
    require(out.stride == width, "A result must be a whole buffer.");
  }
  void same_width(const Columns& out, const Columns& x) const {
    operand(x, x.width);
    result(out, x.width);
  }
  void matrix(const Weights& weights, long inputs, long outputs) const {
    require(weights.kernels == &program.kernels(), "The matrix was packed for another instruction set.");
    require(weights.inputs == inputs && weights.outputs == outputs, MISFIT);
  }
  static void optional(const step::Floats& floats, long count) {
    require(floats.empty() || long(floats.size()) == count, MISFIT);
  }
  static void divides(long part, long whole) { require(part > 0 && whole > 0 && whole % part == 0, MISFIT); }

  void operator()(const step::Skip&) const {}
  void operator()(const step::Embed& s) const {
    result(s.out, s.out.width);
    matrix(s.table, s.out.width, s.table.outputs);
    require(s.table.activation < Activation::swiglu, "A gated matrix cannot serve as embeddings.");
  }
  void operator()(const step::Normalize& s) const {
    same_width(s.out, s.x);
    optional(s.mean_square, 1);
    divides(long(s.norm.weight.size()), s.x.width);
    optional(s.norm.bias, long(s.norm.weight.size()));
  }
  void operator()(const step::Dot& s) const {
    operand(s.first, s.first.width);
    operand(s.second, s.first.width);
    result(s.out, 1);
  }
  void operator()(const step::Join& s) const {
    long width = 0;
    for (const Columns& part : s.parts) operand(part, part.width), width += part.width;
    result(s.out, width);
  }
  void operator()(const step::MatMul& s) const {
    operand(s.x, s.x.width);
    result(s.out, s.out.width);
    optional(s.residual, s.out.width);
    matrix(s.weights, s.x.width, s.out.width);
    optional(s.norm.weight, s.x.width);
    optional(s.norm.bias, s.x.width);
  }
  void operator()(const step::RoPE& s) const {
    same_width(s.out, s.x);
    divides(s.head_dim, s.x.width);
    require(2 * long(s.frequencies.size()) <= s.head_dim, "A head has more frequencies than pairs of elements.");
    optional(s.long_frequencies, long(s.frequencies.size()));
  }
  void operator()(const step::PositionGain& s) const {
    result(s.out, 1);
    require(s.period > 0, "A period must be positive.");
  }
  void operator()(const step::Store& s) const {
    operand(s.keys, s.keys.width);
    operand(s.values, s.keys.width);
  }
  void operator()(const step::Attend& s) const {
    same_width(s.out, s.queries);
    require(s.window >= 0 && s.last >= 0, "A window cannot be negative.");
    optional(s.selection, s.selection.width);
    require(!s.selection.width || (s.group > 0 && !s.window && !s.last && s.sinks.empty()),
            "Attention over a selection needs groups, and has no window and no sinks.");
  }
  void operator()(const step::Select& s) const {
    operand(s.queries, s.queries.width);
    result(s.out, s.out.width);
    require(s.group > 0, "A group cannot be empty.");
  }
  void routing(const Columns& out, const Columns& logits, const step::Floats& of_experts) const {
    operand(logits, logits.width);
    result(out, out.width / 2 * 2);
    require(out.width / 2 <= logits.width, "A row cannot choose more experts than there are.");
    optional(of_experts, logits.width);
  }
  void operator()(const step::Route& s) const { routing(s.out, s.logits, s.scales); }
  void operator()(const step::SigmoidRoute& s) const { routing(s.out, s.logits, s.bias); }
  void operator()(const step::Experts& s) const {
    operand(s.x, s.x.width);
    operand(s.routing, s.routing.width / 2 * 2);
    result(s.out, s.out.width);
    optional(s.residual, s.out.width);
    require(!s.up.empty() && s.up.size() == s.down.size(), "Each expert needs two matrices.");
    for (size_t expert = 0; expert < s.up.size(); expert++) {
      const Weights &up = s.up[expert], &down = s.down[expert];
      matrix(up, s.x.width, s.up[0].outputs);
      matrix(down, s.up[0].outputs, s.out.width);
    }
  }
  void operator()(const step::Convolve& s) const {
    same_width(s.out, s.x);
    divides(s.x.width, long(s.weight.size()));
    optional(s.bias, s.x.width);
  }
  template <class Step> void recurrence(const Step& s) const {
    long heads = long(s.log_rate.size());
    same_width(s.out, s.values);
    operand(s.keys, s.keys.width);
    operand(s.queries, s.keys.width);
    operand(s.step, heads);
    require(long(s.step_bias.size()) == heads, MISFIT);
    divides(heads, s.values.width);
    divides(s.key_dim, s.keys.width);
    divides(s.keys.width / s.key_dim, heads);
  }
  void operator()(const step::GatedDeltaRule& s) const { recurrence(s), operand(s.beta, s.step.width); }
  void operator()(const step::SelectiveScan& s) const {
    recurrence(s);
    require(s.skip.size() == s.log_rate.size(), MISFIT);
  }
  void operator()(const step::Map& s) const {
    same_width(s.out, s.x);
    optional(s.weight, s.x.width);
  }
  void operator()(const step::Combine& s) const {
    same_width(s.out, s.first);
    operand(s.second, s.second.width);
    divides(s.second.width, s.first.width);
  }
};

bool overwrites(const step::MatMul& writer, const step::MatMul& other) {
  const Columns& out = writer.out;
  for (const Columns& value : {other.x, other.residual, other.out})
    if (value.width && value.offset < out.offset + out.stride && out.offset < value.offset + value.stride) return true;
  return false;
}

}  // namespace

long Program::table_for(const step::RoPE& step) const {
  for (long place = 0; place < long(steps_.size()); place++) {
    const auto* known = std::get_if<step::RoPE>(&steps_[place]);
    if (known && known->gain == step.gain && known->shift == step.shift && known->frequencies == step.frequencies &&
        known->long_frequencies == step.long_frequencies)
      return place;
  }
  return long(steps_.size());
}

void Program::add(step::Any step) {
  std::visit(Checker{*this}, step);
  if (std::holds_alternative<step::MatMul>(step) || std::holds_alternative<step::Experts>(step))
    next_products_.resize(steps_.size(), long(steps_.size()));
  if (const auto* product = std::get_if<step::MatMul>(&step); product && !steps_.empty()) {
    bool independent = std::holds_alternative<step::MatMul>(steps_.back());
    for (long place = long(steps_.size()) - 1; independent; place--) {
      const auto& earlier = std::get<step::MatMul>(steps_[place]);
      independent = !overwrites(earlier, *product) && !overwrites(*product, earlier);
      if (place == 0 || !shares_job_[place - 1]) break;
    }
    shares_job_.back() = independent;
  }
  if (auto* rotate = std::get_if<step::RoPE>(&step)) rotate->table = table_for(*rotate);
  steps_.push_back(std::move(step)), shares_job_.push_back(false);
}

const step::MatMul* Program::product_after(long place) const {
  return place < long(next_products_.size()) ? std::get_if<step::MatMul>(&steps_[next_products_[place]]) : nullptr;
}

void Program::fetch_ahead(long place) const {
  auto fetch = [](const void* data, size_t bytes) {
    for (size_t at = 0; at < bytes; at += CACHE_LINE) __builtin_prefetch(static_cast<const char*>(data) + at);
  };
  constexpr long STEPS_AHEAD = 12;  // past the next two products
  if (place + STEPS_AHEAD < long(steps_.size())) fetch(&steps_[place + STEPS_AHEAD], sizeof(step::Any));
  if (!std::holds_alternative<step::MatMul>(steps_[place]) || !product_after(place)) return;
  const step::Floats& norm = product_after(place)->norm.weight;
  fetch(norm.data(), norm.size() * sizeof(float));
  if (const step::MatMul* second = product_after(next_products_[place]))
    fetch(second->weights.pieces.data(), second->weights.pieces.size() * sizeof(Piece));
}

}  // namespace forerun
