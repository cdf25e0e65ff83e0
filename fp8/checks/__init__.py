"""Compares the kernels and GEMMs of a device with plain PyTorch: all of them, or those of a run at its start."""
