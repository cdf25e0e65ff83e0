# Transformer Engine's bindings for torch, from their unchanged source. Its own build compiles each file apart, which
# reads torch's headers 28 times and takes a quarter of an hour on two cores.
cmake_minimum_required(VERSION 3.20)
project(transformer_engine_torch LANGUAGES CXX)

set(SOURCE "" CACHE PATH "The unpacked source distribution of transformer-engine-torch")
set(CMAKE_CXX_STANDARD 17)
include(../packages.cmake)

file(GLOB_RECURSE sources ${SOURCE}/csrc/*.cpp)
Python_add_library(transformer_engine_torch MODULE WITH_SOABI ${sources})
set_target_properties(transformer_engine_torch PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 14)
target_compile_definitions(transformer_engine_torch PRIVATE TORCH_EXTENSION_NAME=transformer_engine_torch)
target_compile_options(transformer_engine_torch PRIVATE -O3 -fvisibility=hidden -w) # as its own build
set(headers ${SOURCE}/common_headers)
target_include_directories(transformer_engine_torch PRIVATE
                           ${SOURCE}/csrc ${headers} ${headers}/common ${headers}/common/include)
target_link_libraries(transformer_engine_torch PRIVATE torch ${packages}/torch/lib/libtorch_python.so)
install(TARGETS transformer_engine_torch DESTINATION ${packages}/transformer_engine/wheel_lib)
