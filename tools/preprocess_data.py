"""`megatron-fp8 preprocess`, at the path where Megatron-LM's scripts look for it."""

import sys

from megatron.trainer.cli import main

if __name__ == "__main__":
    main(["preprocess", *sys.argv[1:]])
