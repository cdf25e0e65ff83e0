"""Builds NVIDIA Apex with its fused norms, the one extension of it that the trainer uses.

Copy it over setup.py in a checkout of Apex. Apex's own refuses an nvcc whose minor version is not torch's, and
no torch that Megatron Core supports was built with CUDA 12.1.
"""

from setuptools import find_packages, setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

# Apex's sources choose between torch's old and new interfaces by these.
FLAGS = ["-O3", "-DVERSION_GE_1_1", "-DVERSION_GE_1_3", "-DVERSION_GE_1_5"]

setup(
    name="apex",
    version="0.1",
    packages=find_packages(include=["apex", "apex.*"]),
    ext_modules=[
        CUDAExtension(
            "fused_layer_norm_cuda",
            ["csrc/layer_norm_cuda.cpp", "csrc/layer_norm_cuda_kernel.cu"],
            extra_compile_args={"cxx": FLAGS, "nvcc": FLAGS},
        )
    ],
    cmdclass={"build_ext": BuildExtension},
)
