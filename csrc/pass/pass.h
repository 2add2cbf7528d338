// Runs steps over the rows of one batch. It has the workspace to itself for as long as it lives.
#pragma once
#include "../program.h"
#include "../workspace.h"

namespace forerun {

// A product's size as a job. A row's arithmetic takes about a quarter as long as reading the weights.
inline Work work_of(const Matrix& matrix, long rows) {
  return {matrix.panels, matrix.panels * matrix.panel_bytes * std::max(4L, rows) / 4};
}

// Unpacking one output reads its whole panel.
inline long unpacking_work(const Weights& table) { return table.pieces[0].panel_bytes; }

class Pass {
 public:
  // Checks that the batch's sequences divide its rows.
  Pass(const Kernels&, Workspace&, float* buffers, const Batch&, const State&);

  // The matrix that threads fetch while they wait, or null.
  void fetch_meanwhile(const Matrix* next) { next_ = next; }

  // rows.cpp
  void run(const step::Skip&) {}
  void run(const step::Embed&);
  void run(const step::Normalize&);
  void run(const step::Dot&);
  void run(const step::Join&);
  void run(const step::RoPE&);
  void run(const step::PositionGain&);
  void run(const step::Map&);
  void run(const step::Combine&);

  // matmul.cpp
  void add(const step::MatMul&);
  void run(const step::MatMul& step) { add(step), multiply(); }
  void run(const step::Route&);
  void run(const step::SigmoidRoute&);
  void run(const step::Experts&);
  // Products that are added before a call of `multiply` share their jobs. This one fills in the matrix and the tiles.
  void add_product(const Weights&, const MatMul&);
  void multiply();

  // attention.cpp
  void run(const step::Store&);
  void run(const step::Attend&);

  // selection.cpp
  void run(const step::Select&);

  // recurrent.cpp
  void run(const step::Convolve&);
  void run(const step::GatedDeltaRule&);
  void run(const step::SelectiveScan&);
  void advance(const Convolution&, const States&, const StateSlots&, long end, const std::vector<long>& path);
  void advance(const Recurrence&, const States&, const StateSlots&, long end, const std::vector<long>& path);

 private:
  struct Rotations {
    long number;
    std::vector<float> table;
  };
  // The rows, with the page table for one of the state's pools.
  struct Placed {
    const Pages* pages;
    bool sliding;
    std::vector<Row> rows;
  };
  // A tile of queries, and the spans of positions that some of them see.
  struct TileSpans {
    QueryTile tile;
    long first_span, end_span;
    long first_float;  // of its sums, among those of all tiles
  };
  // Tiles of a product that are multiplied while a panel is in the cache.
  struct Block {
    const MatMul* product;
    long first_tile, end_tile;
    long first_item;  // it has an item for each panel
  };

  Rows rows_of(const Columns& value) const {
    return {value.width ? buffers_ + value.offset * batch_.rows + value.start : nullptr, value.stride};
  }
  float* at(const Columns& value, long row) const { return rows_of(value).data + row * value.stride; }

  Upcoming upcoming(const Matrix* next) const {
    return next ? Upcoming{next->data, next->panel_bytes, work_of(*next, batch_.rows)} : Upcoming{};
  }
  template <class Body> void share(Work work, const Body& body) { workspace_.pool.run(work, body, upcoming(next_)); }
  // `width` is the floats that a row reads, or as many as take as long.
  template <class Body> void each_row(long width, const Body& body) {
    share({batch_.rows, batch_.rows * width * long(sizeof(float))}, [&](long row, int) { body(row); });
  }

  void multiply(std::vector<MatMul>&, const Matrix* next);
  Work divide_into_blocks(std::vector<MatMul>&);
  const Block& block_of(long item) const;
  void multiply_shared_inputs(std::vector<MatMul>&, Work, const Matrix* next);
  void multiply_own_inputs(const std::vector<MatMul>&, Work, const Matrix* next);
  void need_sequences() const { require(batch_.sequences > 0, "This program needs a batch."); }
  const float* rotations(const step::RoPE&);
  const Placed& place(long storage, long layer, bool sliding);
  void tile_queries(const Attention&, const Placed&);
  void attend_by_span(const AttentionPass&, long floats, long bytes);
  // False, with nothing done, if every row keeps all its groups.
  bool attend_to_selection(const step::Attend&, const AttentionPass&);
  template <class Kind> const States& checked_states(long storage, long layer, const Kind&) const;
  template <class Step, class Rule> void recur(const Step&, Rule);

  const Kernels& kernels_;
  Workspace& workspace_;
  std::lock_guard<std::mutex> turn_;
  float* buffers_;
  const Batch& batch_;
  const State& state_;
  const Matrix* next_ = nullptr;
  std::vector<Rotations> rotations_;
  std::vector<Placed> placed_;
  std::vector<TileSpans> tiles_;
  std::vector<std::pair<const TileSpans*, long>> tile_items_;
  std::vector<long> tile_starts_;
  std::vector<MatMul> products_, gates_;  // the second wait for the first
  std::vector<Block> blocks_;
  std::vector<std::pair<const MatMul*, long>> product_rows_;
};

}  // namespace forerun
