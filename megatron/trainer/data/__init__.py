"""From text to batches: tokenizers, preprocessing, token files, datasets and the loader."""
