# The CUDA kernels for the host, behind the same interface as the real library.
cmake_minimum_required(VERSION 3.20)
project(fp8_cuda_emulator LANGUAGES CXX)

set(csrc ${CMAKE_CURRENT_SOURCE_DIR}/../../../../csrc)
file(GLOB kernels CONFIGURE_DEPENDS ${csrc}/cuda/*.cu)
# Stack instrumentation would need to be told of every switch between fibers; registers have no stack anyway.
set(sanitizers -fsanitize=address,alignment,bounds -fno-sanitize-recover=all --param=asan-stack=0)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "-xc++;${sanitizers}")

add_library(fp8_kernels SHARED ${kernels} ${csrc}/binding.cpp at_once.cpp scheduler.cpp)
target_compile_features(fp8_kernels PRIVATE cxx_std_17)
target_compile_definitions(fp8_kernels PRIVATE FP8_VARIANT=cuda FP8_WITH_cuda)
target_compile_options(fp8_kernels PRIVATE -O1 -g1 -ffp-contract=off -fno-strict-aliasing)
target_include_directories(fp8_kernels PRIVATE ${CMAKE_CURRENT_SOURCE_DIR} ${csrc})
target_link_options(fp8_kernels PRIVATE -fsanitize=address,alignment,bounds)
