"""What a run's flags become on the ranks that have really started."""

from fp8.gemm import accumulates_wide, missing_gemm
from megatron.trainer.cluster.device_paths import gemm_mode
from megatron.trainer.cluster.gpus import can_compile
from megatron.trainer.cluster.ranks import Rank
from megatron.trainer.config.run_config import RunConfig
from megatron.trainer.model.costs import choose_gemms
from megatron.trainer.support.messages import WarningText


def adapted(config: RunConfig, rank: Rank) -> RunConfig:
    config = config.with_notices(*rank.notices)
    config = choose_gemms(config, tensor_cores=gemm_mode(config.precision, rank.target) == "native")
    training, saving = config.training, config.checkpoint
    on_gpu = rank.device.type == "cuda"
    if gemm_mode(config.precision, rank.target) == "absent" and (
        lack := missing_gemm(rank.target, config.precision.fp8_recipe)
    ):
        config = config.with_notices(WarningText(f"the GEMMs stay out of FP8: {lack}"))
    is_narrow = config.precision.bf16 or gemm_mode(config.precision, rank.target) == "native"
    if training.cuda_graph_impl != "none" and not (on_gpu and is_narrow):
        config = config.with_notices("--cuda-graph-impl has no effect without FP8 or BF16 GEMMs on a GPU")
    if config.precision.widens_logits and on_gpu and not accumulates_wide(rank.target):
        config = config.with_notices(
            WarningText(
                "the logits are rounded to BF16: on a GPU, --output-logit-dtype fp32 needs torch 2.10 or later"
            )
        )
    if config.logging.profile and not (config.logging.use_pytorch_profiler or on_gpu):
        config = config.with_notices(
            "--profile marks steps for Nsight Systems on a GPU; add --use-pytorch-profiler"
        )
    if on_gpu and training.bias_dropout_fusion and not can_compile():
        notice = "Megatron's own fusions are off: torch.compile needs a C compiler and Python.h"
        config = config.with_fields(bias_dropout_fusion=False).with_notices(notice)
    # Otherwise each restart would follow --finetune or --ckpt-step again, and drop the work done since.
    own = {
        "load": saving.save,
        "ckpt_step": None,
        "finetune": False,
        "no_load_optim": saving.no_save_optim,
        "no_load_rng": False,
    }
    if rank.has_saved and not own.items() <= vars(saving).items():
        config = config.with_fields(**own).with_notices(
            f"this job has saved before, so it goes on from --save {saving.save}"
        )
    return config
