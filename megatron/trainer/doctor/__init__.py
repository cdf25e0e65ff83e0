"""`megatron-fp8 doctor`: what a machine will really use, and whether the links between ranks are sound."""
