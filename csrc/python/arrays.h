// How arrays cross from Python.
#pragma once
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

namespace nb = nanobind;

namespace forerun {

// A writable array is never converted, since the result would go to a copy: its arguments are marked noconvert.
template <class T, size_t DIMS> using Array = nb::ndarray<T, nb::ndim<DIMS>, nb::c_contig, nb::device::cpu>;
using Vector = Array<const float, 1>;

void define_program(nb::module_&);

}  // namespace forerun
