// Runs steps over the rows of one batch. It has the workspace to itself for as long as it lives.
#pragma once
#include "../program.h"
#include "../workspace.h"

namespace forerun {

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
  void run(const step::SumSquares&);
  void run(const step::Rotate&);
  void run(const step::Map&);
  void run(const step::Combine&);

  // products.cpp
  void run(const step::Product&);
  void run(const step::Route&);
  void run(const step::Experts&);
  // Products that are added before a call of `multiply` share their jobs. This one fills in the matrix and the tiles.
  void add_product(const Weights&, const Product&);
  void multiply();

  // attention.cpp
  void run(const step::Store&);
  void run(const step::Attend&);

  // recurrent.cpp
  void run(const step::Convolve&);
  void run(const step::Recur&);
  void advance(const Convolution&, const States&, const StateSlots&, long end, const std::vector<long>& path);
  void advance(const Recurrence&, const States&, const StateSlots&, long end, const std::vector<long>& path);

 private:
  static constexpr long WORTH_SHARING = 8 << 10;  // floats; fewer take less time than sharing them out would

  struct Rotations {
    const step::Rotate* of;
    std::vector<float> table;
  };
  // The rows, with the page table for one of the state's pools.
  struct Placed {
    const Pages* pages;
    bool sliding;
    std::vector<Row> rows;
    long most_slots;
  };
  // Tiles of a product that are multiplied while a panel is in the cache.
  struct Block {
    const Product* product;
    long first_tile, end_tile;
    long first_item;  // it has an item for each panel
  };

  Rows rows_of(const Columns& value) const {
    return {value.width ? buffers_ + value.offset * batch_.rows + value.start : nullptr, value.stride};
  }
  float* at(const Columns& value, long row) const { return rows_of(value).data + row * value.stride; }

  static Upcoming upcoming(const Matrix* next) {
    return next ? Upcoming{next->data, next->panels * next->panel_bytes} : Upcoming{};
  }
  template <class Body> void share(long items, const Body& body) { workspace_.pool.run(items, body, upcoming(next_)); }
  template <class Body> void each_row(long width, const Body& body) {
    if (batch_.rows * width >= WORTH_SHARING) return share(batch_.rows, [&](long row, int) { body(row); });
    for (long row = 0; row < batch_.rows; row++) body(row);
  }

  void multiply(std::vector<Product>&, const Matrix* next);
  void need_sequences() const { require(batch_.sequences > 0, "This program needs a batch."); }
  const float* rotations(const step::Rotate&);
  const Placed& place(long storage, long layer, bool sliding);
  void tile_queries(const Attention&);
  template <class Kind> const States& checked_states(long storage, long layer, const Kind&) const;

  const Kernels& kernels_;
  Workspace& workspace_;
  std::lock_guard<std::mutex> turn_;
  float* buffers_;
  const Batch& batch_;
  const State& state_;
  const Matrix* next_ = nullptr;
  std::vector<Rotations> rotations_;
  std::vector<Placed> placed_;
  std::vector<QueryTile> tiles_;
  std::vector<long> tile_starts_;
  std::vector<Product> products_, gates_;  // the second wait for the first
  std::vector<Block> blocks_;
  std::vector<std::pair<const Product*, long>> product_rows_;
};

}  // namespace forerun
