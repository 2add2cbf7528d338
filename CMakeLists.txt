cmake_minimum_required(VERSION 3.18...3.31)
project(forerun LANGUAGES NONE)

option(FORERUN_PYTHON "Build the Python module" ON)
option(FORERUN_CHECK "Build the standalone checker of the kernels" OFF)
option(FORERUN_EMULATE_AVX512 "Emulate AVX-512 and VNNI on an AVX2 machine, for the checker" OFF)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "There is no C++ compiler. Forerun will run on its slow reference back end, without the controller.")
  return()
endif()
enable_language(CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

if(FORERUN_PYTHON)
  # From Python 3.12 on, pyproject.toml asks for the stable ABI, and scikit-build-core names its component here.
  find_package(Python 3.11 COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  if(NOT Python_Development.Module_FOUND)
    message(WARNING "Python's headers are missing. Forerun will run on its slow reference back end, without the controller.")
    return()
  endif()
  execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir OUTPUT_STRIP_TRAILING_WHITESPACE
                  OUTPUT_VARIABLE nanobind_ROOT)
  find_package(nanobind CONFIG REQUIRED)

  # Standard C++, so it builds even where the kernels do not.
  nanobind_add_module(_trees STABLE_ABI NOMINSIZE csrc/speculation/answers.cpp csrc/speculation/calibration.cpp
                      csrc/speculation/growth.cpp csrc/speculation/module.cpp csrc/speculation/ngrams.cpp
                      csrc/speculation/selection.cpp)
  install(TARGETS _trees LIBRARY DESTINATION forerun/speculation)
endif()

if(WIN32 OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(WARNING "The C++ core needs GCC or Clang on Linux or macOS. Forerun will run on its slow reference back end.")
  return()
endif()
find_package(Threads REQUIRED)

add_library(core STATIC csrc/sample.cpp csrc/core.cpp csrc/dispatch.cpp csrc/memory.cpp csrc/placement.cpp
            csrc/pool.cpp csrc/program.cpp csrc/weights.cpp csrc/workspace.cpp csrc/pass/attention.cpp
            csrc/pass/matmul.cpp csrc/pass/recurrent.cpp csrc/pass/rows.cpp csrc/pass/selection.cpp)
target_compile_options(core PRIVATE -Wall -Wextra -ffp-contract=off)
target_link_libraries(core PUBLIC Threads::Threads)

# The compiler may not fuse a multiply and an add by itself: it would do so for some shapes of tile and not for others.
function(add_kernels isa)
  add_library(kernels_${isa} OBJECT csrc/kernels/table.cpp)
  target_compile_definitions(kernels_${isa} PRIVATE FORERUN_${isa})
  target_compile_options(kernels_${isa} PRIVATE -Wall -Wextra -ffp-contract=off -fno-math-errno ${ARGN})
  target_sources(core PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
endfunction()

include(CheckCXXSourceCompiles)
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" FORERUN_X86)
check_cxx_symbol_exists(__aarch64__ "" FORERUN_ARM)
add_kernels(GENERIC)
if(FORERUN_EMULATE_AVX512)
  set(emulated -DFORERUN_EMULATED -O1 -Wno-psabi -mavx2 -mfma -mf16c)
  add_kernels(AVX512 ${emulated})
  add_kernels(VNNI ${emulated} -DFORERUN_AVX512)
  add_kernels(AVX2 ${emulated})
  add_kernels(AVX_VNNI ${emulated} -DFORERUN_AVX2 -DFORERUN_VNNI)
  target_compile_definitions(core PRIVATE FORERUN_EMULATED)
elseif(FORERUN_X86)
  set(avx2 -mavx2 -mfma -mf16c -mprfchw)
  add_kernels(AVX2 ${avx2})
  # Only the assembler needs to know these instructions. That of RHEL 9 does not.
  check_cxx_source_compiles("int main() { asm(\"{vex} vpdpbusd %ymm0, %ymm0, %ymm0\"); }" FORERUN_KNOWS_AVX_VNNI)
  if(FORERUN_KNOWS_AVX_VNNI)
    add_kernels(AVX_VNNI ${avx2} -mno-avx512f -DFORERUN_AVX2 -DFORERUN_VNNI)
    target_compile_definitions(core PRIVATE FORERUN_HAS_AVX_VNNI)
  endif()
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512vl -mavx512dq)
  add_kernels(AVX512 ${avx512})
  add_kernels(VNNI ${avx512} -DFORERUN_AVX512 -mavx512vnni)
  add_kernels(BF16 ${avx512} -DFORERUN_AVX512 -DFORERUN_VNNI -mavx512vnni -mavx512bf16)
  target_compile_definitions(core PRIVATE FORERUN_HAS_AVX2)
elseif(FORERUN_ARM)
  add_kernels(NEON)
  add_kernels(NEON_DOT -DFORERUN_NEON -march=armv8.2-a+dotprod)
  add_kernels(NEON_I8MM -DFORERUN_NEON -DFORERUN_NEON_DOT -march=armv8.2-a+dotprod+i8mm)
  target_compile_definitions(core PRIVATE FORERUN_HAS_NEON)
endif()

if(FORERUN_CHECK)
  add_executable(check_kernels csrc/check/check_kernels.cpp)
  target_link_libraries(check_kernels PRIVATE core)
endif()

if(FORERUN_PYTHON)
  nanobind_add_module(_core STABLE_ABI csrc/python/module.cpp csrc/python/program.cpp)
  target_link_libraries(_core PRIVATE core)
  install(TARGETS _core LIBRARY DESTINATION forerun/ops/cpu)
endif()
