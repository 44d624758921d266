cmake_minimum_required(VERSION 3.18)
if(WIN32)
  message(FATAL_ERROR "The C++ kernels have no Windows port. "
                      "Unset JAX_OPS_REQUIRE_NATIVE to install without them.")
endif()
project(jax_ops_cpu LANGUAGES CXX)

option(JAX_OPS_FFI "Build the library that JAX loads; needs jaxlib's headers" ON)
set(JAX_OPS_CHECK "" CACHE FILEPATH "Source of a program to link against the kernels")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Without FMAs, the functions of library.cc give the same bits on every processor.
add_compile_options(-ffp-contract=off -Wall -Wextra -Wno-psabi)
find_package(Threads REQUIRED)

add_library(kernels STATIC isa.cc library.cc locate.cc parallel.cc reduce.cc rows.cc)
target_include_directories(kernels PUBLIC .)
target_link_libraries(kernels PUBLIC Threads::Threads)

function(add_instruction_set name)
  add_library(${name} OBJECT simd_find.cc simd_reduce.cc)
  target_compile_definitions(${name} PRIVATE JAX_OPS_ISA=${name})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_sources(kernels PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_instruction_set(avx2 -mavx2)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()

if(JAX_OPS_FFI)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0], end='')"
    OUTPUT_VARIABLE jaxlib_folder)
  add_library(jax_ops SHARED ffi.cc)
  set_target_properties(jax_ops PROPERTIES PREFIX lib SUFFIX .so)
  target_include_directories(jax_ops SYSTEM PRIVATE "${jaxlib_folder}/include")
  target_link_libraries(jax_ops PRIVATE kernels)
  install(TARGETS jax_ops LIBRARY DESTINATION jax_ops/_kernels/cpu)
endif()

if(JAX_OPS_CHECK)
  add_executable(check ${JAX_OPS_CHECK})
  target_link_libraries(check PRIVATE kernels)
endif()
