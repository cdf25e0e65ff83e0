"""The one description of a model's parameters and of their cost. Nothing here imports torch."""
