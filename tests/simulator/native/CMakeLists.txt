# The simulated GPU's libraries, and the project's kernels for it. scripts/simulate_gpu.sh builds this.
cmake_minimum_required(VERSION 3.20)
project(simulated_gpu LANGUAGES CXX)

include(../packages.cmake)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_BUILD_TYPE Release)
set(CMAKE_CXX_FLAGS_RELEASE -O2)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})
set(nvidia ${packages}/nvidia/cu13/lib)

# ---- The runtime, the driver, cuBLAS, cuDNN, NCCL, and Transformer Engine's kernels
add_library(simulator SHARED channels.cpp cublas.cpp cudnn.cpp device.cpp driver.cpp graphs.cpp launches.cpp
                             memory.cpp nccl.cpp races.cpp streams.cpp transformer_engine.cpp values.cpp)
target_compile_options(simulator PRIVATE -Wall)
target_include_directories(simulator SYSTEM PRIVATE ${packages}/torch/include) # for its 16-bit floats
target_include_directories(simulator SYSTEM PRIVATE ${packages}/transformer_engine/common/include)
target_link_libraries(simulator PRIVATE nvidia_headers dl pthread)

# Some programs open one of NVIDIA's libraries by its name. They get an empty one, through which the loader looks a
# symbol up in the simulator, and then in the real library if there is one.
file(CONFIGURE OUTPUT empty.cpp CONTENT "")
function(add_facade name version)
  add_library(${name}_facade SHARED ${CMAKE_BINARY_DIR}/empty.cpp)
  set_target_properties(${name}_facade PROPERTIES OUTPUT_NAME ${name} SOVERSION ${version})
  target_link_options(${name}_facade PRIVATE LINKER:--default-symver,--no-as-needed)
  target_link_libraries(${name}_facade PRIVATE simulator)
  if(ARGN)
    # The real library has the facade's name, so the facade must ask for it by its path. It gets that from a stub.
    add_library(${name}_path SHARED ${CMAKE_BINARY_DIR}/empty.cpp)
    set_target_properties(${name}_path PROPERTIES NO_SONAME ON LINK_OPTIONS LINKER:-soname=${ARGN})
    target_link_libraries(${name}_facade PRIVATE ${name}_path)
  endif()
endfunction()
add_facade(cuda 1)
add_facade(cudart 13 ${nvidia}/libcudart.so.13)
add_facade(cublasLt 13 ${nvidia}/libcublasLt.so.13)
add_facade(cudnn 9 ${packages}/nvidia/cudnn/lib/libcudnn.so.9)

# ---- Values for torch's operators
add_library(operators SHARED operators.cpp)
target_link_libraries(operators PRIVATE simulator torch)

# ---- The project's kernels: its CPU variants as they are, and its CUDA source for the emulator
cmake_path(SET root NORMALIZE ${CMAKE_CURRENT_SOURCE_DIR}/../../..)
set(FP8_CUDA OFF CACHE BOOL "")
add_subdirectory(${root}/csrc csrc)

file(GLOB sources CONFIGURE_DEPENDS ${root}/csrc/cuda/*.cu)
set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX)
add_library(emulated OBJECT ${sources})
target_compile_definitions(emulated PRIVATE FP8_VARIANT=emulated cuda=emulated) # its namespace too
target_compile_options(emulated PRIVATE -xc++ -ffp-contract=off -fno-strict-aliasing -fno-exceptions
                                        -fvisibility=hidden -fsanitize=thread --param=tsan-instrument-func-entry-exit=0)
target_include_directories(emulated PRIVATE ${root}/tests/fp8/kernels/emulator ${root}/csrc)

set(names "")
foreach(source ${sources})
  file(STRINGS ${source} lines REGEX "^FP8_KERNEL")
  string(REGEX MATCHALL "KERNEL\\([a-z0-9_]+\\)" found "${lines}")
  list(APPEND names ${found})
endforeach()
list(JOIN names "\n" names)
file(CONFIGURE OUTPUT kernel_names.h CONTENT "${names}\n")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})

target_sources(fp8_kernels PRIVATE kernels.cpp ${root}/tests/fp8/kernels/emulator/scheduler.cpp)
target_compile_definitions(fp8_kernels PRIVATE FP8_WITH_cuda)
target_include_directories(fp8_kernels PRIVATE ${CMAKE_BINARY_DIR} ${root}/tests/fp8/kernels)
target_link_libraries(fp8_kernels PRIVATE emulated simulator)
