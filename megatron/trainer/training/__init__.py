"""The loop, and what watches its steps."""
