"""Fine-tuning a part of a model: what is frozen, and where adapters go."""
