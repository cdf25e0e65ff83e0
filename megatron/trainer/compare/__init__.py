"""`megatron-fp8 compare`: runs side by side, from their metrics files."""
