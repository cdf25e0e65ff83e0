"""What adapts Megatron Core to CPU ranks, and to each of its versions."""
