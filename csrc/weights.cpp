// Packs matrices.
#include <algorithm>
#include <cstring>

#include "core.h"
#include "workspace.h"

namespace forerun {
namespace {

long element_bytes(Storage storage) { return storage == Storage::float32 ? 4 : 2; }

Format format_of(Storage storage) {
  if (storage == Storage::int8) return INT8_FORMAT;
  if (storage == Storage::int5) return INT5_FORMAT;
  if (storage == Storage::int4) return INT4_FORMAT;
  return {8 * element_bytes(storage), GROUP, 0, 0, Offset::none, storage};
}

template <class SourceRows, class PackPanel>
Weights pack_rows(const Kernels& kernels, const Seats& seats, const SourceRows& sources, long inputs,
                  const Format& format, const int64_t* order, const float* bias, Activation activation,
                  PackPanel pack) {
  const bool gated = activation >= Activation::swiglu;
  require(inputs > 0 && !sources.empty(), "A matrix cannot be empty.");
  require(!gated || sources.size() % 2 == 0, "A gate needs as many rows as its up projection.");

  const long lanes = kernels.lanes, outputs = long(sources.size()) / (gated ? 2 : 1);
  const long panels = ceil_div(outputs, gated ? lanes : 2 * lanes), places = panels * 2 * lanes;
  Matrix matrix{format, activation, false, inputs, outputs, ceil_div(inputs, GROUP), panels};
  kernels.lay_out(matrix);
  const long bias_at = panels * matrix.panel_bytes, order_at = bias_at + (bias ? places * long(sizeof(float)) : 0);
  const long bytes = order_at + (order ? inputs * long(sizeof(int32_t)) : 0);

  thread_local Arena arena;  // Each model loads on its own thread, so none keeps a mapping of another's alive.
  std::shared_ptr<char> memory = arena.allocate(bytes);
  matrix.data = memory.get();
  if (bias) matrix.bias = reinterpret_cast<float*>(matrix.data + bias_at);
  if (order) std::copy_n(order, inputs, matrix.order = reinterpret_cast<int32_t*>(matrix.data + order_at));

  SourceRows placed(places);
  for (long row = 0; row < long(sources.size()); row++) {
    long output = row % outputs, place = gated ? (output / lanes * 2 + row / outputs) * lanes + output % lanes : row;
    placed[place] = sources[row];
    if (bias) matrix.bias[place] = bias[row];
  }
  std::atomic<bool> fits{true};
  Workspace& workspace = Workspace::shared(seats, Workspace::Use::packing);
  std::lock_guard turn(workspace.mutex);
  workspace.pool.run({panels, places * inputs * long(sizeof(float))}, [&](long panel, int) {
    if (!pack(matrix, panel, &placed[panel * 2 * lanes])) fits = false;
  });
  if (!fits) throw std::overflow_error("The format cannot hold some weight.");
  return {&kernels, inputs, outputs, bytes, activation, {{matrix, 0, memory, bytes}}};
}

// A piece and its whole, as plain bytes. The pointers are those of the process that packed it.
struct Description {
  Matrix matrix;
  long first_output, bytes, whole_outputs;
  Activation whole_activation;
};

template <class T> void relocate(T*& pointer, const char* from, char* to) {
  if (pointer) pointer = reinterpret_cast<T*>(to + (uintptr_t(pointer) - uintptr_t(from)));
}

}  // namespace

bool has_layout(const Format& format) {
  Matrix empty{format, Activation::none, false, GROUP, 0, 1, 0};
  return format.bits <= 8 && generic_kernels.lay_out(empty);  // every instruction set holds the same formats
}

RowBytes row_bytes(const Format& format, long inputs) {
  const long blocks = ceil_div(inputs, format.block), groups = format.group ? ceil_div(inputs, format.group) : 0;
  const long scales = blocks * element_bytes(format.scale_type);
  if (format.offset == Offset::minimum) return {inputs, scales, scales, groups, groups};
  return {inputs, scales, format.offset == Offset::zero_point ? blocks : 0, groups, 0};
}

void Weights::unpack(long output, float* row, long slice, long slices) const {
  const Piece* piece = pieces.data();
  while (output >= piece->first_output + piece->outputs) piece++;
  const long block = piece->order ? inputs : piece->format.block, blocks = ceil_div(inputs, block);
  const long first = blocks * slice / slices * block, end = std::min(inputs, blocks * (slice + 1) / slices * block);
  if (first >= end) return;
  kernels->unpack(*piece, output - piece->first_output, first, end, row);
  if (!piece->order) return;
  const std::vector<float> columns(row, row + inputs);
  for (long k = 0; k < inputs; k++) row[piece->order[k]] = columns[k];
}

Weights Core::pack(const std::vector<Part>& parts, long inputs, Storage storage, const float* bias,
                   Activation activation) const {
  std::vector<SourceRow> sources;
  for (const Part& part : parts)
    for (long row = 0; row < part.rows; row++)
      sources.push_back({part.data + row * inputs * element_bytes(part.storage), part.storage});
  return pack_rows(kernels_, seats_, sources, inputs, format_of(storage), nullptr, bias,
                   activation, [&](const Matrix& matrix, long panel, const SourceRow* rows) {
                     return kernels_.pack(matrix, panel, rows, nullptr);
                   });
}

Weights Core::pack(const std::vector<QuantizedPart>& parts, long inputs, const Format& format, const int64_t* order,
                   const float* bias, Activation activation) const {
  require(has_layout(format), "The kernels have no layout for this format.");
  std::vector<bool> taken(order ? inputs : 0);
  for (long k = 0; order && k < inputs; k++) {
    require(order[k] >= 0 && order[k] < inputs && !taken[order[k]], "The order must name each input once.");
    taken[order[k]] = true;
  }
  const RowBytes bytes = row_bytes(format, inputs);
  std::vector<QuantizedRow> sources;
  for (const auto& [first, rows] : parts)
    for (long row = 0; row < rows; row++)
      sources.push_back({first.codes + row * bytes[0], first.scales + row * bytes[1], first.offsets + row * bytes[2],
                         first.group_scales + row * bytes[3], first.group_minimums + row * bytes[4]});
  return pack_rows(kernels_, seats_, sources, inputs, format, order, bias, activation,
                   [&](const Matrix& matrix, long panel, const QuantizedRow* rows) {
                     return kernels_.pack(matrix, panel, nullptr, rows);
                   });
}

Weights Core::join(const std::vector<Weights>& parts, Activation activation) const {
  require(!parts.empty(), "A matrix cannot be empty.");
  const bool gated = activation >= Activation::swiglu;
  Weights whole{&kernels_, parts[0].inputs, 0, 0, activation, {}};
  for (const Weights& part : parts) {
    check(part);
    require(part.inputs == whole.inputs && part.activation == Activation::none && part.pieces.size() == 1,
            "Only plain matrices of the same width can be joined.");
    whole.pieces.push_back(part.pieces[0]);
    whole.pieces.back().first_output = whole.outputs;
    whole.outputs += part.outputs, whole.bytes += part.bytes;
  }
  require(!gated || whole.outputs % 2 == 0, "A gate needs as many rows as its up projection.");
  if (gated) whole.outputs /= 2;
  for (Piece& piece : whole.pieces) {
    if (piece.first_output < whole.outputs) piece.activation = activation, piece.gate_only = gated;
    else piece.first_output -= whole.outputs;
    require(piece.first_output + piece.outputs <= whole.outputs, "A part holds both gates and up projections.");
  }
  std::stable_partition(whole.pieces.begin(), whole.pieces.end(), [](const Piece& piece) { return !piece.gate_only; });
  return whole;
}

std::string Weights::describe() const {
  std::string text;
  for (const Piece& piece : pieces) {
    const Description one{piece, piece.first_output, piece.bytes, outputs, activation};
    text.append(reinterpret_cast<const char*>(&one), sizeof one);
  }
  return text;
}

Weights Core::adopt(const std::string& description,
                    const std::vector<std::pair<std::shared_ptr<char>, long>>& memory) const {
  require(!memory.empty() && description.size() == memory.size() * sizeof(Description),
          "The description is not that of these pieces.");
  Weights whole{&kernels_, 0, 0, 0, {}, {}};
  for (const auto& [start, bytes] : memory) {
    Description one;
    std::memcpy(&one, description.data() + whole.pieces.size() * sizeof one, sizeof one);
    require(bytes == one.bytes && uintptr_t(start.get()) % CACHE_LINE == 0,
            "A piece needs memory of its own size that begins at a cache line.");
    Matrix& matrix = one.matrix;
    relocate(matrix.bias, matrix.data, start.get());
    relocate(matrix.order, matrix.data, start.get());
    matrix.data = start.get();
    whole.pieces.push_back({matrix, one.first_output, start, bytes});
    whole.inputs = matrix.inputs, whole.outputs = one.whole_outputs, whole.activation = one.whole_activation;
    whole.bytes += bytes;
  }
  return whole;
}

}  // namespace forerun
