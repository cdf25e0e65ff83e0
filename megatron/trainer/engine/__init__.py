"""One rank's model, and a step of it."""
