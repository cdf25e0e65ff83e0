"""The modules that stand in Megatron Core's layer specs."""
