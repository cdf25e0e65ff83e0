"""FP8 casts, GEMMs, links and optimizer state for PyTorch."""
