"""Typed configuration, with Megatron-LM's flags. Nothing here imports torch, so `--help` is instant."""
