"""Peak resident memory of each of four CPU ranks that train 200M parameters at O3, under each sharding strategy."""

import tempfile
from pathlib import Path

from benchmarks.ranks import last_row, pretrain_gpt

_RUN = (
    "--num-layers 16 --hidden-size 1024 --num-attention-heads 16 --seq-length 32 --micro-batch-size 1 "
    "--global-batch-size 8 --train-iters 2 --lr 1e-4 --mock-data --tokenizer-type NullTokenizer --vocab-size 255 "
    "--fp8-opt-level O3 --use-megatron-fsdp --data-parallel-sharding-strategy"
)
_PARAMETERS = 16 * 12 * 1024**2


def main() -> None:
    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        for strategy in ("optim", "optim_grads", "optim_grads_params"):
            pretrain_gpt([*_RUN.split(), strategy, "--metrics-file", f"{folder}/{strategy}"], 4)
            rows[strategy] = last_row(Path(folder, strategy))
    for strategy, row in rows.items():
        saved = (rows["optim"]["peak_memory_bytes"] - row["peak_memory_bytes"]) / _PARAMETERS
        print(
            f"{strategy:<20}{row['state_bytes_per_param']:5.2f} bytes of state a parameter, "
            f"{row['peak_memory_bytes'] / 1e9:5.2f} GB resident, {saved:5.2f} bytes a parameter saved"
        )


if __name__ == "__main__":
    main()
