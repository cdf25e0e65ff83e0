# The headers and libraries that pip installed for Python_EXECUTABLE. No CUDA toolkit is needed.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
set(packages ${Python_SITELIB})

add_library(nvidia_headers INTERFACE)
target_include_directories(nvidia_headers SYSTEM INTERFACE
                           ${packages}/nvidia/cu13/include ${packages}/nvidia/cu13/include/cccl
                           ${packages}/nvidia/cudnn/include ${packages}/nvidia/nccl/include)

add_library(torch INTERFACE)
target_include_directories(torch SYSTEM INTERFACE
                           ${packages}/torch/include ${packages}/torch/include/torch/csrc/api/include)
target_link_directories(torch INTERFACE ${packages}/torch/lib)
target_link_libraries(torch INTERFACE nvidia_headers c10 c10_cuda torch_cpu torch_cuda)
