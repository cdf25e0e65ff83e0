"""Checkpoints: saving and resuming under any layout, and the commands that convert them."""
