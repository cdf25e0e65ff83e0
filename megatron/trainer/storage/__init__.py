"""Checkpoint folders on disk: their files, names and manifests. Nothing here imports torch."""
