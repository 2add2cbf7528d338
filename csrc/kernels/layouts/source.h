// Reads the rows of one panel from a checkpoint's matrix, and turns them so that each output has a lane. Floats that
// are packed as INT8_FORMAT, INT5_FORMAT or INT4_FORMAT are rounded on the way.
#pragma once
#include "scales.h"

namespace forerun {
namespace {

constexpr uint32_t EACH_BYTE = 0x01010101;
constexpr long STEPS = GROUP / 4;  // a step is the four inputs whose bytes share a lane

// One group of a panel: for each strip, a vector for each input.
struct GroupColumns {
  Floats columns[2][GROUP];
};

// The same as codes: for each strip, a vector for each step.
struct GroupCodes {
  Bits steps[2][STEPS];
};

// Alternates the lanes of a and b, from lane START of each.
template <int START> INLINE Floats interleave(Floats a, Floats b) {
#if defined(__clang__)
  Floats result = {};
  UNROLLED for (long i = 0; i < LANES; i++) result[i] = (i % 2 ? b : a)[START + i / 2];
  return result;
#else
  return __builtin_shuffle(a, b, START + (lane_indices() >> 1) + (lane_indices() & 1) * int(LANES));
#endif
}

INLINE void transpose(Floats* square) {
  UNROLLED for (long round = 1; round < LANES; round *= 2) {
    Floats next[LANES];
    UNROLLED for (long i = 0; i < LANES / 2; i++) {
      next[2 * i] = interleave<0>(square[i], square[i + LANES / 2]);
      next[2 * i + 1] = interleave<LANES / 2>(square[i], square[i + LANES / 2]);
    }
    UNROLLED for (long i = 0; i < LANES; i++) square[i] = next[i];
  }
}

// Its groups must be read in order, and a block's header before its codes.
class PanelSource {
 public:
  PanelSource(const Matrix& matrix, const SourceRow* floats, const QuantizedRow* quantized)
      : format_(matrix.format), inputs_(matrix.inputs), floats_(floats), quantized_(quantized) {}

  bool fits = true;  // whether the format has held every value so far

  void read_columns(long group, GroupColumns& to) const {
    for (long row = 0; row < 2 * LANES; row++) {
      with_float_storage(floats_[row].storage, [&](auto storage) {
        constexpr long SIZE = ELEMENT_BYTES<storage.value>;
        char padded[GROUP * SIZE];
        const char* from = group_of<SIZE>((const char*)floats_[row].data, group, padded);
        UNROLLED for (long k = 0; k < GROUP; k += LANES)
            to.columns[row / LANES][k + row % LANES] = load_as<storage.value>(from + k * SIZE);
      });
    }
    for (Floats* strip : to.columns)
      for (long k = 0; k < GROUP; k += LANES) transpose(strip + k);
  }

  // Writes the header of the block that begins at this group, if one does. Returns where it ends.
  char* write_header(long group, char* to) {
    if (group * GROUP % format_.block) return to;
    const long block = group * GROUP / format_.block;
    char* offsets = to + scales_bytes(format_.scale_type);
    if (floats_) round(group, to);
    else write_floats(&QuantizedRow::scales, block, to);
    if (format_.offset == Offset::minimum) write_floats(&QuantizedRow::offsets, block, offsets);
    if (format_.offset == Offset::zero_point) write_bytes(&QuantizedRow::offsets, block, offsets);
    return to + header_bytes(format_);
  }

  const GroupCodes& codes(long group) {
    for (long row = 0; quantized_ && row < 2 * LANES; row++) {
      char padded[GROUP];
      const char* from = group_of<1>(quantized_[row].codes, group, padded);
      char* to = (char*)codes_.steps[row / LANES] + row % LANES * 4;
      UNROLLED for (long step = 0; step < STEPS; step++)
          store(to + step * VECTOR_BYTES, load<uint32_t>(from + 4 * step));
    }
    return codes_;
  }

  // A byte for each output, from the integer scales or minimums of the run that begins at `input`.
  void write_group_bytes(const char* QuantizedRow::*field, long input, char* to) const {
    if (input < inputs_) write_bytes(field, input / format_.group, to);
    else memset(to, 0, 2 * LANES);
  }

 private:
  // Where a row has the group: in its own data, or else in `padded`, with zeros past its end.
  template <long SIZE> const char* group_of(const char* row, long group, char* padded) const {
    const long start = group * GROUP;
    if (row && start + GROUP <= inputs_) {
      __builtin_prefetch(row + start * SIZE + 2 * SIZE * CACHE_LINE);
      return row + start * SIZE;
    }
    memset(padded, 0, GROUP * SIZE);
    if (row) memcpy(padded, row + start * SIZE, (inputs_ - start) * SIZE);
    return padded;
  }

  void write_bytes(const char* QuantizedRow::*field, long index, char* to) const {
    for (long row = 0; row < 2 * LANES; row++) to[row] = quantized_[row].codes ? (quantized_[row].*field)[index] : 0;
  }

  void write_floats(const char* QuantizedRow::*field, long index, char* to) {
    for (long row = 0; row < 2 * LANES; row++) {
      const char* from = quantized_[row].*field;
      if (format_.scale_type == Storage::float32) store(to + 4 * row, from ? load<uint32_t>(from + 4 * index) : 0);
      else store(to + 2 * row, from ? load<uint16_t>(from + 2 * index) : uint16_t(0));
    }
    for (long strip = 0; strip < 2; strip++) require_finite(load_scales(format_.scale_type, to, strip));
  }

  void require_finite(Floats x) { fits &= !any(~(magnitude(x) < INFINITE)); }

  // Writes the group's scales and keeps its codes.
  void round(long group, char* scales) {
    const bool wide = format_.bits == 8;
    const float lowest = wide ? -127 : float(-format_.zero), highest = float(format_.zero - 1);
    GroupColumns floats;
    read_columns(group, floats);
    for (long strip = 0; strip < 2; strip++) {
      const Floats* columns = floats.columns[strip];
      Floats extreme = {}, zero_or_nan = {};
      for (long k = 0; k < GROUP; k++) {
        extreme = magnitude(columns[k]) > magnitude(extreme) ? columns[k] : extreme;
        zero_or_nan = (Floats)((Bits)zero_or_nan | (Bits)(columns[k] - columns[k]));
      }
      // The largest weight stays exact. A least-squares scale leaves less error, but a model 4% higher in perplexity.
      const Halves rounded = to_half(wide ? magnitude(extreme) / 127 : extreme / lowest);
      store(scales + strip * sizeof(Halves), rounded);
      const Floats scale = from_half(rounded), inverse = magnitude(scale) > 1e-30f ? 1 / scale : Floats{};
      require_finite(scale + zero_or_nan);
      for (long step = 0; step < STEPS; step++) {
        Bits word = {};
        UNROLLED for (int i = 0; i < 4; i++) {
          const Floats level = clamp(columns[4 * step + i] * inverse, lowest, highest);
          word |= (Bits)(nearest_ints(level) + format_.zero) << 8 * i;
        }
        codes_.steps[strip][step] = word;
      }
    }
  }

  const Format& format_;
  const long inputs_;
  const SourceRow* floats_;
  const QuantizedRow* quantized_;
  GroupCodes codes_;
};

}  // namespace
}  // namespace forerun
