// The Python face of the core; see _core.pyi. It checks that arrays have the shapes that the core will assume.
#include <unistd.h>

#include "../dispatch.h"
#include "../program.h"
#include "arrays.h"

using namespace nb::literals;

namespace forerun {
namespace {

using Indices = Array<const int64_t, 1>;
using Table = Array<const int64_t, 2>;
using Result = Array<float, 2>;
using ConstRows = Array<const float, 2>;

template <class A> bool has_shape(const A& array, long rows, long width) {
  return long(array.shape(0)) == rows && long(array.shape(1)) == width;
}

class WithoutGil {
 public:
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      // Python is exiting and ends this daemon thread by unwinding it, which would abort the process.
      for (;;) pause();
    }
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

// These keep alive the arrays that the core's plain structs point into.

struct OwnedPages : Pages {
  using Bytes = Array<uint8_t, 5>;
  OwnedPages(Bytes key_bytes, Bytes value_bytes, Storage type) : arrays(key_bytes, value_bytes) {
    require(type <= Storage::int8, "The cache holds float32, float16, bfloat16 or int8.");
    const long size = type == Storage::float32 ? 4 : type == Storage::int8 ? 1 : 2;
    const long head_dim = long(key_bytes.shape(3)) - (type == Storage::int8 ? PAGE_SCALES_BYTES / PAGE_SLOTS : 0);
    for (size_t axis = 0; axis < 3; axis++)
      require(key_bytes.shape(axis) == value_bytes.shape(axis), "Keys and values differ in shape.");
    require(long(key_bytes.shape(4)) == PAGE_SLOTS * size && long(value_bytes.shape(3)) == PAGE_SLOTS &&
                value_bytes.shape(4) % size == 0 && head_dim > 0 && head_dim % 2 == 0,
            "A page has the wrong shape.");
    static_cast<Pages&>(*this) = {type,
                                  long(key_bytes.shape(0)),
                                  long(key_bytes.shape(1)),
                                  long(key_bytes.shape(2)),
                                  head_dim,
                                  long(value_bytes.shape(4)) / size,
                                  (char*)key_bytes.data(),
                                  (char*)value_bytes.data()};
  }
  std::pair<Bytes, Bytes> arrays;
};

struct OwnedStates : States {
  OwnedStates(Array<float, 3> committed_floats, Array<float, 4> record_floats)
      : States{long(committed_floats.shape(0)), long(committed_floats.shape(1)), long(record_floats.shape(1)),
               long(record_floats.shape(2)),    long(committed_floats.shape(2)), long(record_floats.shape(3)),
               committed_floats.data(),         record_floats.data()},
        arrays(committed_floats, record_floats) {
    require(long(record_floats.shape(0)) == layers && running <= slots, "The states and their records do not match.");
  }
  std::pair<Array<float, 3>, Array<float, 4>> arrays;
};

using BatchArrays = std::tuple<Indices, Indices, Indices, Indices, Indices, Indices, Table, Table, Table>;

Batch view_batch(const std::optional<BatchArrays>& arrays, long rows) {
  if (!arrays) return {rows, 0, 0, {}, {}, {}, {}, {}, {}, {}, {}, {}};
  const auto& [tokens, positions, slots, prefixes, masks, starts, table, window_table, states] = *arrays;
  for (const Indices* column : {&tokens, &positions, &slots, &prefixes, &masks})
    require(long(column->size()) == rows, "The batch and the activations differ in their number of rows.");
  long sequences = long(table.shape(0)), width = long(table.shape(1));
  require(long(starts.size()) == sequences + 1 && has_shape(window_table, sequences, width) &&
              has_shape(states, sequences, 4),
          "The batch needs one row of each of its tables for each sequence.");
  return {rows,            sequences,    width,         tokens.data(), positions.data(),    slots.data(),
          prefixes.data(), masks.data(), starts.data(), table.data(),  window_table.data(), states.data()};
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* kernels : supported_kernels()) names.push_back(kernels->name);
  return names;
}

using SeatFields = std::pair<std::vector<int>, int>;

Seats seats_of(const std::vector<SeatFields>& fields) {
  Seats seats;
  for (const auto& [cpus, node] : fields) seats.push_back({cpus, node});
  return seats;
}

// As offsets from `address`, which is not read.
auto node_offsets(uintptr_t address, long bytes, long before, long job_bytes, const std::vector<SeatFields>& seats) {
  const char* data = reinterpret_cast<const char*>(address);
  std::vector<std::tuple<long, long, int>> offsets;
  for (const NodeRange& range : node_ranges({data, 1, before, bytes}, job_bytes, seats_of(seats), int(seats.size())))
    offsets.emplace_back(range.begin - data, range.end - data, range.node);
  return offsets;
}

auto record_jobs(const Core& core, const nb::callable& body) {
  const auto [records, looks] = core.record_jobs([&] { body(); });
  std::vector<std::tuple<long, long, int, double>> jobs;
  for (const JobRecord& job : records) jobs.emplace_back(job.work.items, job.work.bytes, job.threads, job.seconds);
  return std::pair(jobs, looks);
}

void init_core(Core* core, const std::string& isa, const std::vector<SeatFields>& fields) {
  const Seats seats = seats_of(fields);
  for (const Kernels* kernels : supported_kernels())
    if (isa == kernels->name) return void(new (core) Core(*kernels, seats));
  throw std::invalid_argument("This machine does not run that instruction set.");
}

Weights pack(const Core& core, const std::vector<std::pair<Array<const uint8_t, 2>, Storage>>& arrays, long inputs,
             Storage storage, const std::optional<Vector>& bias, Activation activation) {
  std::vector<Part> parts;
  size_t rows = 0;
  for (const auto& [bytes, type] : arrays) {
    require(type < Storage::int8 && long(bytes.shape(1)) == inputs * (type == Storage::float32 ? 4 : 2),
            "The parts of a matrix must be floats of the same width.");
    parts.push_back({(const char*)bytes.data(), type, long(bytes.shape(0))});
    rows += bytes.shape(0);
  }
  require(!bias || bias->size() == rows, "The bias needs one value for each row of the matrix.");
  WithoutGil released;
  return core.pack(parts, inputs, storage, bias ? bias->data() : nullptr, activation);
}

void init_format(Format* format, long bits, long block, long group, int zero, Offset offset, Storage scale_type,
                 bool fp8, const std::vector<int8_t>& table) {
  require(table.empty() || (bits <= 4 && table.size() == 1u << bits), "A table needs a level for each code.");
  new (format) Format{bits, block, group, zero, offset, scale_type, fp8, !table.empty()};
  std::copy(table.begin(), table.end(), format->table);
}

// A part has an array for each field of a QuantizedRow.
Weights pack_quantized(const Core& core, const std::vector<std::vector<Array<const uint8_t, 2>>>& arrays, long inputs,
                       const Format& format, const std::optional<Indices>& order, const std::optional<Vector>& bias,
                       Activation activation) {
  require(has_layout(format), "The kernels have no layout for this format.");
  const RowBytes bytes = row_bytes(format, inputs);
  std::vector<QuantizedPart> parts;
  size_t rows = 0;
  for (const auto& fields : arrays) {
    require(fields.size() == bytes.size(), "A part needs five arrays.");
    const long height = long(fields[0].shape(0));
    for (size_t i = 0; i < bytes.size(); i++)
      require(has_shape(fields[i], height, bytes[i]), "The arrays of a part do not fit its format and its width.");
    auto data = [&](size_t i) { return (const char*)fields[i].data(); };
    parts.push_back({{data(0), data(1), data(2), data(3), data(4)}, height});
    rows += height;
  }
  require(!bias || bias->size() == rows, "The bias needs one value for each row of the matrix.");
  require(!order || long(order->size()) == inputs, "The order must name each input once.");
  WithoutGil released;
  return core.pack(parts, inputs, format, order ? order->data() : nullptr, bias ? bias->data() : nullptr, activation);
}

nb::bytes describe(const Weights& weights) {
  const std::string description = weights.describe();
  return nb::bytes(description.data(), description.size());
}

auto memory_of(const Weights& weights) {
  std::vector<nb::ndarray<nb::numpy, const uint8_t, nb::ndim<1>>> arrays;
  for (const Piece& piece : weights.pieces)
    arrays.push_back({piece.memory.get(), {size_t(piece.bytes)}, nb::find(&weights)});
  return arrays;
}

Weights adopt(const Core& core, const nb::bytes& description, const std::vector<Array<const uint8_t, 1>>& arrays) {
  std::vector<std::pair<std::shared_ptr<char>, long>> memory;
  for (const auto& array : arrays)
    memory.push_back({{(char*)array.data(), [array](char*) {}}, long(array.size())});  // which keeps the array alive
  return core.adopt({description.c_str(), description.size()}, memory);
}

void embed(const Core& core, const Weights& table, const Indices& tokens, const Result& out) {
  require(has_shape(out, long(tokens.size()), table.inputs), "The result has the wrong shape.");
  WithoutGil released;
  core.embed(table, tokens.data(), long(tokens.size()), out.data());
}

void linear(const Core& core, const ConstRows& x, const Weights& weights, const Result& y) {
  require(long(x.shape(1)) == weights.inputs, "The rows are not as wide as the matrix's input.");
  require(has_shape(y, long(x.shape(0)), weights.outputs), "The result has the wrong shape.");
  WithoutGil released;
  core.linear(x.data(), long(x.shape(0)), weights, y.data());
}

void run(const Core& core, const Program& program, long first, long end, long rows, const Array<float, 1>& buffers,
         const std::optional<BatchArrays>& batch, const std::vector<const OwnedPages*>& pages,
         const std::vector<const OwnedStates*>& recurrent) {
  require(rows >= 0 && long(buffers.size()) == rows * program.row_floats(), "The buffers have the wrong size.");
  State state;
  for (const Pages* each : pages) require(each, "A cache is missing."), state.pages.push_back(*each);
  for (const States* each : recurrent) require(each, "A state is missing."), state.recurrent.push_back(*each);
  WithoutGil released;
  core.run(program, first, end, buffers.data(), view_batch(batch, rows), state);
}

// The sizes are the fields of `Kind`.
template <class Kind, class... Sizes> void advance(const Core& core, const OwnedStates& states,
                                                   const std::tuple<long, long, long, long>& slots, long end,
                                                   const std::vector<long>& path, const std::tuple<Sizes...>& sizes) {
  const auto& [own, restore, save, save_at] = slots;
  Kind kind = std::apply([](auto... fields) { return Kind{fields...}; }, sizes);
  WithoutGil released;
  core.advance(kind, states, {own, restore, save, save_at}, end, path);
}

void move(const Core& core, const OwnedPages& pages, const std::vector<long>& sources,
          const std::vector<long>& destinations) {
  WithoutGil released;
  core.move(pages, sources, destinations);
}

void sample(const Core& core, const ConstRows& logits,
            const std::vector<std::tuple<double, long, double, double, uint64_t>>& fields,
            const Array<int64_t, 2>& tokens, const Array<float, 2>& scores) {
  const size_t rows = fields.size(), count = tokens.shape(1);
  require(logits.shape(0) == rows, "Each row of logits needs one draw.");
  require(tokens.shape(0) == rows && scores.shape(0) == rows && scores.shape(1) == count,
          "The tokens and the scores need one shape, with a row for each draw.");
  WithoutGil released;
  std::vector<RowSamplingParams> draws;
  for (const auto& [temperature, top_k, top_p, min_p, key] : fields)
    draws.push_back({temperature, top_k, top_p, min_p, key});
  const auto best = core.sample(logits.data(), long(logits.shape(1)), draws, long(count));
  for (size_t row = 0; row < rows; row++)
    for (size_t rank = 0; rank < count; rank++) {
      tokens(row, rank) = rank < best[row].size() ? best[row][rank].token : -1;
      scores(row, rank) = rank < best[row].size() ? best[row][rank].score : -INFINITY;
    }
}

}  // namespace
}  // namespace forerun

NB_MODULE(_core, module) {
  using namespace forerun;
  nb::set_leak_warnings(false);  // a daemon thread may hold a model at exit
  module.attr("GROUP") = GROUP;
  module.attr("PAGE_SLOTS") = PAGE_SLOTS;
  module.def("instruction_sets", instruction_sets);
  module.def("node_offsets", node_offsets, "address"_a, "bytes"_a, "before"_a, "job_bytes"_a, "seats"_a);

  nb::enum_<Storage>(module, "Storage")
      .value("float32", Storage::float32)
      .value("float16", Storage::float16)
      .value("bfloat16", Storage::bfloat16)
      .value("int8", Storage::int8)
      .value("int5", Storage::int5)
      .value("int4", Storage::int4);
  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::none)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("relu2", Activation::relu2)
      .value("swiglu", Activation::swiglu)
      .value("geglu", Activation::geglu)
      .value("clamped_swiglu", Activation::clamped_swiglu);
  nb::enum_<Function>(module, "Function")
      .value("identity", Function::identity)
      .value("signed_sqrt", Function::signed_sqrt)
      .value("silu", Function::silu)
      .value("sigmoid", Function::sigmoid)
      .value("gelu_tanh", Function::gelu_tanh)
      .value("tanh", Function::tanh);
  nb::enum_<Offset>(module, "Offset")
      .value("none", Offset::none)
      .value("minimum", Offset::minimum)
      .value("zero_point", Offset::zero_point);

  nb::class_<Format>(module, "Format").def("__init__", init_format).def_prop_ro("has_layout", has_layout);
  nb::class_<Weights>(module, "Weights")
      .def_ro("outputs", &Weights::outputs)
      .def_ro("nbytes", &Weights::bytes)
      .def("describe", describe)
      .def("memory", memory_of);
  nb::class_<OwnedPages>(module, "Pages")
      .def(nb::init<OwnedPages::Bytes, OwnedPages::Bytes, Storage>(), "keys"_a.noconvert(), "values"_a.noconvert(),
           "storage"_a);
  nb::class_<OwnedStates>(module, "States")
      .def(nb::init<Array<float, 3>, Array<float, 4>>(), "committed"_a.noconvert(), "records"_a.noconvert());

  nb::class_<Core>(module, "Core")
      .def("__init__", init_core, "isa"_a, "seats"_a)
      .def("value_dim", &Core::value_dim, "head_dim"_a)
      .def("pack", pack, "parts"_a, "inputs"_a, "storage"_a, "bias"_a.none(), "activation"_a)
      .def("pack_quantized", pack_quantized, "parts"_a, "inputs"_a, "format"_a, "order"_a.none(), "bias"_a.none(),
           "activation"_a)
      .def("join", &Core::join, "parts"_a, "activation"_a)
      .def("adopt", adopt, "description"_a, "memory"_a.noconvert())
      .def("embed", embed, "table"_a, "tokens"_a.noconvert(), "out"_a.noconvert())
      .def("linear", linear, "x"_a.noconvert(), "weights"_a, "y"_a.noconvert())
      .def("run", run, "program"_a, "first"_a, "end"_a, "rows"_a, "buffers"_a.noconvert(), "batch"_a.noconvert().none(),
           "pages"_a, "recurrent"_a)
      .def("advance_convolution", forerun::advance<Convolution, long, long>)
      .def("advance_recurrence", forerun::advance<Recurrence, long, long, long>)
      .def("move", forerun::move, "pages"_a, "sources"_a, "destinations"_a)
      .def("place", &Core::place, "program"_a, nb::call_guard<WithoutGil>())
      .def("record_jobs", record_jobs, "body"_a)
      .def("sample", sample, "logits"_a.noconvert(), "draws"_a, "tokens"_a.noconvert(), "scores"_a.noconvert());
  define_program(module);
}
