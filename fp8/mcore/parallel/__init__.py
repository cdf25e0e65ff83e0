"""The links between ranks, on Megatron Core's groups."""
