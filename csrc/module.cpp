// The Python face of the core; see _core.pyi. It checks that arrays have the shapes that the core will assume.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include "core.h"
#include "dispatch.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace forerun {
namespace {

// A writable array is never converted, since the result would go to a copy: its arguments are marked noconvert.
template <class T, size_t DIMS> using Array = nb::ndarray<T, nb::ndim<DIMS>, nb::c_contig, nb::device::cpu>;
using Vector = Array<const float, 1>;
using Indices = Array<const int64_t, 1>;
using Rows = Array<float, 2>;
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

using NormArrays = std::optional<std::tuple<Vector, float, std::optional<Vector>>>;

Norm view_norm(const NormArrays& arrays, long width) {
  if (!arrays) return {};
  const auto& [weight, eps, bias] = *arrays;
  require(long(weight.size()) == width && (!bias || long(bias->size()) == width),
          "A norm is not as wide as its input.");
  return {weight.data(), bias ? bias->data() : nullptr, eps};
}

struct OwnedAttention : Attention {
  OwnedAttention(long heads, long kv_heads, long head_dim, float scale, std::optional<long> window,
                 std::optional<Vector> frequencies, float gain, NormArrays query_norm, NormArrays key_norm)
      : Attention{heads,
                  kv_heads,
                  head_dim,
                  scale,
                  window.value_or(0),
                  frequencies ? frequencies->data() : nullptr,
                  gain,
                  view_norm(query_norm, head_dim),
                  view_norm(key_norm, head_dim)},
        arrays(frequencies, query_norm, key_norm) {
    require(!window || *window > 0, "A window must hold at least one position.");
    require(!frequencies || long(frequencies->size()) * 2 == head_dim,
            "A head needs one frequency for each pair of elements.");
  }
  std::tuple<std::optional<Vector>, NormArrays, NormArrays> arrays;
};

struct OwnedPages : Pages {
  using Bytes = Array<uint8_t, 5>;
  OwnedPages(Bytes key_bytes, Bytes value_bytes, Storage type) : arrays(key_bytes, value_bytes) {
    long size = type == Storage::float32 ? 4 : 2;
    require(type < Storage::int8, "The cache holds float32, float16 or bfloat16.");
    for (size_t axis = 0; axis < 3; axis++)
      require(key_bytes.shape(axis) == value_bytes.shape(axis), "Keys and values differ in shape.");
    require(long(key_bytes.shape(4)) == PAGE_SLOTS * size && long(value_bytes.shape(3)) == PAGE_SLOTS &&
                value_bytes.shape(4) % size == 0,
            "A page has the wrong shape.");
    static_cast<Pages&>(*this) = {type,
                                  long(key_bytes.shape(0)),
                                  long(key_bytes.shape(1)),
                                  long(key_bytes.shape(2)),
                                  long(key_bytes.shape(3)),
                                  long(value_bytes.shape(4)) / size,
                                  (char*)key_bytes.data(),
                                  (char*)value_bytes.data()};
  }
  std::pair<Bytes, Bytes> arrays;
};

struct Stack {
  using Layer = std::tuple<NormArrays, Weights, OwnedAttention, Weights, NormArrays, Weights, Weights>;
  explicit Stack(std::vector<Layer> given) : layers(std::move(given)) {
    for (const auto& [attention_norm, qkv, attention, out, mlp_norm, up, down] : layers)
      blocks.push_back(
          {view_norm(attention_norm, qkv.inputs), qkv, attention, out, view_norm(mlp_norm, up.inputs), up, down});
  }
  std::vector<Layer> layers;
  std::vector<Block> blocks;
};

using BatchArrays = std::tuple<Indices, Indices, Indices, Indices, Indices, Array<const int64_t, 2>>;

Batch view_batch(const BatchArrays& arrays, size_t rows) {
  const auto& [positions, slots, prefixes, masks, starts, table] = arrays;
  for (const Indices* column : {&positions, &slots, &prefixes, &masks})
    require(column->size() == rows, "The batch and the activations differ in their number of rows.");
  require(starts.size() == table.shape(0) + 1, "The batch needs one row of its page table for each sequence.");
  return {long(rows),      long(table.shape(0)), long(table.shape(1)), positions.data(), slots.data(),
          prefixes.data(), masks.data(),         starts.data(),        table.data()};
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* kernels : supported_kernels()) names.push_back(kernels->name);
  return names;
}

void init_core(Core* core, const std::string& isa, int threads) {
  for (const Kernels* kernels : supported_kernels())
    if (isa == kernels->name) return void(new (core) Core(*kernels, threads));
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

void embed(const Core& core, const Weights& table, const Indices& tokens, const Rows& out) {
  require(has_shape(out, long(tokens.size()), table.inputs), "The result has the wrong shape.");
  WithoutGil released;
  core.embed(table, tokens.data(), long(tokens.size()), out.data());
}

void linear(const Core& core, const ConstRows& x, const Weights& weights, const NormArrays& norm, const Rows& y,
            bool add) {
  require(long(x.shape(1)) == weights.inputs, "The rows are not as wide as the matrix's input.");
  require(has_shape(y, long(x.shape(0)), weights.outputs), "The result has the wrong shape.");
  WithoutGil released;
  core.linear(x.data(), long(x.shape(0)), weights, view_norm(norm, weights.inputs), y.data(), add);
}

void attend(const Core& core, const Rows& qkv, const OwnedAttention& attention, const OwnedPages& pages, long layer,
            const BatchArrays& batch, const Rows& out) {
  require(long(qkv.shape(1)) == (attention.heads + 2 * attention.kv_heads) * attention.head_dim,
          "The rows are not as wide as the queries, keys and values together.");
  require(has_shape(out, long(qkv.shape(0)), attention.heads * attention.head_dim), "The result has the wrong shape.");
  WithoutGil released;
  core.attend(qkv.data(), attention, pages, layer, view_batch(batch, qkv.shape(0)), out.data());
}

void run(const Core& core, const Stack& stack, const std::vector<long>& layers, const Rows& x, const OwnedPages& pages,
         const BatchArrays& batch) {
  WithoutGil released;
  core.run(stack.blocks, layers, x.data(), long(x.shape(1)), pages, view_batch(batch, x.shape(0)));
}

void move(const Core& core, const OwnedPages& pages, const std::vector<long>& sources,
          const std::vector<long>& destinations) {
  WithoutGil released;
  core.move(pages, sources, destinations);
}

auto choose(const Core& core, const ConstRows& logits,
            const std::vector<std::tuple<double, long, double, double, uint64_t>>& fields, long count) {
  require(logits.shape(0) == fields.size(), "Each row of logits needs one draw.");
  WithoutGil released;
  std::vector<Draw> draws;
  for (const auto& [temperature, top_k, top_p, min_p, key] : fields)
    draws.push_back({temperature, top_k, top_p, min_p, key});
  std::vector<std::vector<std::pair<int32_t, float>>> rows;
  for (const auto& best : core.choose(logits.data(), long(logits.shape(1)), draws, count)) {
    rows.emplace_back();
    for (const Choice& choice : best) rows.back().emplace_back(choice.token, choice.score);
  }
  return rows;
}

}  // namespace
}  // namespace forerun

NB_MODULE(_core, module) {
  using namespace forerun;
  nb::set_leak_warnings(false);  // a daemon thread may hold a model at exit
  module.attr("GROUP") = GROUP;
  module.attr("PAGE_SLOTS") = PAGE_SLOTS;
  module.def("instruction_sets", instruction_sets);

  nb::enum_<Storage>(module, "Storage")
      .value("float32", Storage::float32)
      .value("float16", Storage::float16)
      .value("bfloat16", Storage::bfloat16)
      .value("int8", Storage::int8)
      .value("int4", Storage::int4);
  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::none)
      .value("swiglu", Activation::swiglu)
      .value("gelu_tanh", Activation::gelu_tanh);

  nb::class_<Weights>(module, "Weights").def_ro("outputs", &Weights::outputs).def_ro("nbytes", &Weights::bytes);
  nb::class_<OwnedAttention>(module, "Attention")
      .def(nb::init<long, long, long, float, std::optional<long>, std::optional<Vector>, float, NormArrays,
                    NormArrays>(),
           "heads"_a, "kv_heads"_a, "head_dim"_a, "scale"_a, "window"_a.none(), "frequencies"_a.none(), "gain"_a,
           "query_norm"_a.none(), "key_norm"_a.none());
  nb::class_<OwnedPages>(module, "Pages")
      .def(nb::init<OwnedPages::Bytes, OwnedPages::Bytes, Storage>(), "keys"_a.noconvert(), "values"_a.noconvert(),
           "storage"_a);
  nb::class_<Stack>(module, "Stack").def(nb::init<std::vector<Stack::Layer>>(), "layers"_a);

  nb::class_<Core>(module, "Core")
      .def("__init__", init_core, "isa"_a, "threads"_a)
      .def("value_dim", &Core::value_dim, "head_dim"_a)
      .def("pack", pack, "parts"_a, "inputs"_a, "storage"_a, "bias"_a.none(), "activation"_a)
      .def("embed", embed, "table"_a, "tokens"_a.noconvert(), "out"_a.noconvert())
      .def("linear", linear, "x"_a.noconvert(), "weights"_a, "norm"_a.none(), "y"_a.noconvert(), "add"_a)
      .def("attend", attend, "qkv"_a.noconvert(), "attention"_a, "pages"_a, "layer"_a, "batch"_a.noconvert(),
           "out"_a.noconvert())
      .def("run", run, "stack"_a, "layers"_a, "x"_a.noconvert(), "pages"_a, "batch"_a.noconvert())
      .def("move", forerun::move, "pages"_a, "sources"_a, "destinations"_a)
      .def("choose", choose, "logits"_a.noconvert(), "draws"_a, "count"_a);
}
