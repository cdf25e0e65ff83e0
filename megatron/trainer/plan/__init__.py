"""`megatron-fp8 plan`: what a run will hold, send and take, worked out from its flags alone."""
