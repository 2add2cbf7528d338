// How Python builds a program: a method for each step, which takes the step's fields in order.
#include "../program.h"

#include "arrays.h"

namespace forerun {
namespace {

using Operand = std::tuple<long, long, long, long>;
using NormArrays = std::tuple<Vector, Vector, float>;

// For each type of field, the type that Python gives, and the way from one to the other.
template <class Field> struct Given {
  using Type = Field;
  static Field convert(const Field& value) { return value; }
};
template <> struct Given<Columns> {
  using Type = Operand;
  static Columns convert(const Operand& value) {
    return std::apply([](auto... fields) { return Columns{fields...}; }, value);
  }
};
template <> struct Given<std::vector<Columns>> {
  using Type = std::vector<Operand>;
  static std::vector<Columns> convert(const Type& values) {
    std::vector<Columns> converted;
    for (const Operand& value : values) converted.push_back(Given<Columns>::convert(value));
    return converted;
  }
};
template <> struct Given<step::Floats> {
  using Type = Vector;
  static step::Floats convert(const Vector& value) { return {value.data(), value.data() + value.size()}; }
};
template <> struct Given<step::OwnedNorm> {
  using Type = NormArrays;
  static step::OwnedNorm convert(const NormArrays& value) {
    const auto& [weight, bias, eps] = value;
    return {Given<step::Floats>::convert(weight), Given<step::Floats>::convert(bias), eps};
  }
};

template <class Step, class... Fields> void add(Program& program, const typename Given<Fields>::Type&... fields) {
  program.add(Step{Given<Fields>::convert(fields)...});
}

}  // namespace

void define_program(nb::module_& module) {
  using C = Columns;
  using step::Floats, step::OwnedNorm;
  using Stack = std::vector<Weights>;
  nb::class_<Program>(module, "Program")
      .def("__init__", [](Program* self, const Core& core, long floats) { new (self) Program(core.kernels(), floats); })
      .def("skip", add<step::Skip>)
      .def("embed", add<step::Embed, C, Weights, bool, long, long>)
      .def("normalize", add<step::Normalize, C, C, C, OwnedNorm>)
      .def("dot", add<step::Dot, C, C, C, float>)
      .def("join", add<step::Join, C, std::vector<C>>)
      .def("product", add<step::MatMul, C, C, C, Weights, OwnedNorm>)
      .def("rotate", add<step::RoPE, C, C, long, Floats, float, Floats, long>)
      .def("position_gain", add<step::PositionGain, C, float, long>)
      .def("store", add<step::Store, C, C, long, long, bool>)
      .def("attend", add<step::Attend, C, C, long, long, long, float, Floats, long, C, long>)
      .def("select", add<step::Select, C, C, long, long, long>)
      .def("route", add<step::Route, C, C, bool, Floats>)
      .def("sigmoid_route", add<step::SigmoidRoute, C, C, bool, Floats, float>)
      .def("experts", add<step::Experts, C, C, C, C, Stack, Stack>)
      .def("convolve", add<step::Convolve, C, C, long, long, Floats, Floats>)
      .def("recur", add<step::GatedDeltaRule, C, C, C, C, C, C, long, long, long, Floats, Floats>)
      .def("selective_scan", add<step::SelectiveScan, C, C, C, C, C, long, long, long, Floats, Floats, Floats>)
      .def("map", add<step::Map, C, C, Function, float, Floats>)
      .def("combine", add<step::Combine, C, C, C, bool>);
}

}  // namespace forerun
