// An indexer's choice of groups of positions, and attention over those alone.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "pass.h"

namespace forerun {
namespace {

constexpr long ROWS_AT_ONCE = 32;  // bounds the memory for scores, and for the sums of spans

long seen_by(const Row& row) { return row.prefix + __builtin_popcountll(row.mask); }

long slot_of(const Row& row, long position) {
  if (position < row.prefix) return position;
  uint64_t left = row.mask;
  for (long guess = row.prefix; guess < position; guess++) left &= left - 1;
  return row.prefix + __builtin_ctzll(left);
}

// The positions that a row attends to, in order: those of its chosen groups, and then those after its last whole one.
struct Selected {
  const float* numbers;
  long group, groups, chosen, count;

  Selected(const Row& row, const float* numbers, long most, long group)
      : numbers(numbers), group(group), groups(seen_by(row) / group), chosen(std::min(most, groups)) {
    count = seen_by(row) - (groups - chosen) * group;
  }
  long operator[](long index) const {
    if (index >= chosen * group) return index + (groups - chosen) * group;
    const float number = numbers[index / group];
    return (number >= 0 && number < groups ? long(number) : 0) * group + index % group;
  }
};

// Scores are not negative, so their bits have their order. `ranks` is scratch.
void choose_best(const float* scores, long groups, long count, float* out, uint64_t* ranks) {
  for (long number = 0; number < groups; number++) {
    uint32_t bits;
    std::memcpy(&bits, scores + number, sizeof(bits));
    ranks[number] = uint64_t(~bits) << 32 | uint64_t(number);
  }
  std::nth_element(ranks, ranks + count, ranks + groups);
  std::transform(ranks, ranks + count, out, [](uint64_t rank) { return float(uint32_t(rank)); });
  std::sort(out, out + count);
}

}  // namespace

void Pass::run(const step::Select& step) {
  const Placed& placed = place(step.storage, step.layer, false);
  const Pages& pages = *placed.pages;
  require(pages.kv_heads == 1 && step.queries.width % pages.head_dim == 0, "An indexer's heads share one key head.");
  const Attention attention{step.queries.width / pages.head_dim, 1, pages.head_dim, 1, 0, nullptr};
  const AttentionPass pass{&attention, &pages, step.layer, placed.rows.data(), rows_of(step.queries), nullptr};
  std::vector<long> choosing;  // the rows that see more groups than they may keep
  long longest = 0;
  for (long row = 0; row < batch_.rows; row++) {
    const long seen = seen_by(placed.rows[row]);
    if (seen / step.group > step.out.width) choosing.push_back(row), longest = std::max(longest, seen);
    else std::iota(at(step.out, row), at(step.out, row) + step.out.width, 0.f);
  }
  const long spans = ceil_div(longest, SPAN), groups = longest / step.group;
  for (long first = 0; first < long(choosing.size()); first += ROWS_AT_ONCE) {
    const long rows = std::min(ROWS_AT_ONCE, long(choosing.size()) - first);
    float* scores = workspace_.span_sums.get<float>(rows * groups);
    auto scratch =
        workspace_.thread_scratch(std::max(kernels_.tile_rows * (SCORE_STRIDE + pages.value_dim), 2 * groups));
    // Span by span, so that a thread's rows read the same keys one after another.
    share({spans * rows, rows * longest * pages.head_dim * 2}, [&](long item, int thread) {
      const long span = item / rows, row = choosing[first + item % rows];
      if (span * SPAN < seen_by(placed.rows[row]))
        kernels_.score_groups(pass, row, step.group, span, scores + item % rows * groups, scratch(thread));
    });
    share({rows, rows * groups * CACHE_LINE}, [&](long item, int thread) {
      const long row = choosing[first + item];
      choose_best(scores + item * groups, seen_by(placed.rows[row]) / step.group, step.out.width, at(step.out, row),
                  reinterpret_cast<uint64_t*>(scratch(thread)));
    });
  }
}

// Each span of a row's positions is copied into a small cache of the thread's own, where the usual kernel reads it. So
// a row that keeps all its groups has the same bits here as there, and that kernel may take a pass of only such rows.
bool Pass::attend_to_selection(const step::Attend& step, const AttentionPass& whole) {
  auto selected = [&](long row) {
    return Selected(whole.rows[row], at(step.selection, row), step.selection.width, step.group);
  };
  auto drops_some = [&](const Row& row) { return seen_by(row) / step.group > step.selection.width; };
  if (std::none_of(whole.rows, whole.rows + batch_.rows, drops_some)) return false;

  const Pages& pages = *whole.pages;
  const long sharing = whole.attention->heads / pages.kv_heads, width = sharing * pages.head_dim;
  const long spans = ceil_div((step.selection.width + 1) * step.group - 1, SPAN);
  const long query_floats = pages.value_dim + SPAN_EXTRA_FLOATS, head_floats = sharing * spans * query_floats;
  const long copy_floats = SPAN * (pages.value_dim + 2);  // enough for the keys or the values, in any storage
  const Attention attention{sharing, 1, pages.head_dim, step.scale, 0, nullptr};
  std::vector<int64_t> table(spans * SPAN / PAGE_SLOTS);
  for (size_t page = 0; page < table.size(); page++) table[page] = page % (SPAN / PAGE_SLOTS);

  // Calls `visit(pass, tile, sums of the tile's first span)` for each tile of one key head's queries.
  auto each_tile = [&](long row, long head, const Pages& copy, float* sums, auto visit) {
    const Row own{table.data(), 0, selected(row).count, 0};
    const Rows queries{at(step.queries, row) + head * width, 0};
    const AttentionPass pass{&attention, &copy, 0, &own, queries, at(step.out, row) + head * width};
    for (long first = 0; first < sharing; first += kernels_.tile_rows)
      visit(pass, QueryTile{0, first, std::min(kernels_.tile_rows, sharing - first)},
            sums + first * spans * query_floats);
  };
  for (long first = 0; first < batch_.rows; first += ROWS_AT_ONCE) {
    const long heads = std::min(ROWS_AT_ONCE, batch_.rows - first) * pages.kv_heads;
    float* sums = workspace_.span_sums.get<float>(heads * head_floats);
    auto scratch = workspace_.thread_scratch(2 * copy_floats + kernels_.tile_rows * (SCORE_STRIDE + pages.value_dim));
    share({heads * spans, heads * spans * SPAN * pages.head_dim * 4}, [&](long item, int thread) {
      const long each = item / spans, span = item % spans, row = first + each / pages.kv_heads;
      const long head = each % pages.kv_heads;
      const Selected positions = selected(row);
      const long count = std::min(SPAN, positions.count - span * SPAN);
      if (count <= 0) return;
      long slots[SPAN];
      for (long i = 0; i < count; i++) slots[i] = slot_of(whole.rows[row], positions[span * SPAN + i]);
      Pages copy = pages;
      copy.keys = reinterpret_cast<char*>(scratch(thread));
      copy.values = reinterpret_cast<char*>(scratch(thread) + copy_floats);
      kernels_.copy_slots(pages, step.layer * pages.kv_heads + head, whole.rows[row].table, slots, count, copy,
                          table.data());
      each_tile(row, head, copy, sums + each * head_floats, [&](const auto& pass, const QueryTile& tile, float* own) {
        kernels_.attend(pass, tile, span, span + 1, own + span * tile.count * query_floats,
                        scratch(thread) + 2 * copy_floats);
      });
    });
    share({heads, heads * head_floats * long(sizeof(float))}, [&](long each, int) {
      const long row = first + each / pages.kv_heads, used = ceil_div(selected(row).count, SPAN);
      auto merge = [&](const AttentionPass& pass, const QueryTile& tile, float* own) {
        for (long query = 0; query < tile.count; query++) kernels_.merge_spans(pass, tile, query, used, own);
      };
      each_tile(row, each % pages.kv_heads, pages, sums + each * head_floats, merge);
    });
  }
  return true;
}

}  // namespace forerun
