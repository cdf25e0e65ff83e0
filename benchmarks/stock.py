"""Stock Megatron Core, with its own layers, DDP and optimizer: the peer in benchmarks and the oracle in tests."""

import ast
import inspect
import re
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.bert.bert_layer_specs import bert_layer_local_spec
from megatron.core.models.bert.bert_model import BertModel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.module import Float16Module, MegatronModule
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from fp8.kernels import dispatch
from fp8.kernels.cpu_arithmetic import Arithmetic
from megatron.trainer.config.run_config import RunConfig
from megatron.trainer.data.loader import Batch
from megatron.trainer.engine.stepping import Engine

# Each token's loss, and for BERT the logits of the sentence order.
Output = Tensor | tuple[Tensor, Tensor | None]


class StockEngine:
    """The model of `engine`, from its present weights, without interleaving or sequence parallelism."""

    def __init__(self, engine: Engine) -> None:
        run = engine.config
        device = engine.rank.device
        if device.type == "cpu":
            _adapt_optimizer_to_cpu()
            adapt_experts_to_cpu()
        self.run = run
        self.device = device
        self.model = stock_model(engine).to(device)
        config = self.model.config
        sharded = run.parallel.use_distributed_optimizer
        config.finalize_model_grads_func = finalize_model_grads
        reduction = DistributedDataParallelConfig(
            grad_reduce_in_fp32=run.precision.main_grads_dtype == "fp32", use_distributed_optimizer=sharded
        )
        wrapped = Float16Module(config, self.model) if config.bf16 else self.model
        self._ddp = DistributedDataParallel(config, reduction, wrapped)
        options = OptimizerConfig(
            lr=run.schedule.lr,
            adam_beta1=run.optimizer.adam_beta1,
            adam_beta2=run.optimizer.adam_beta2,
            adam_eps=run.optimizer.adam_eps,
            weight_decay=run.optimizer.weight_decay,
            clip_grad=run.optimizer.clip_grad,
            bf16=config.bf16,
            params_dtype=config.params_dtype,
            use_distributed_optimizer=sharded,
        )
        self._optimizer = get_megatron_optimizer(options, [self._ddp], use_gloo_process_groups=False)
        for group in self._optimizer.param_groups:  # in Megatron-LM the scheduler does this
            group["weight_decay"] = run.optimizer.weight_decay * group["wd_mult"]

    def train_step(self, batches: list[Batch]) -> dict[str, float]:
        self._ddp.zero_grad_buffer()
        self._optimizer.zero_grad()
        reports = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter(batches),
            model=[self._ddp],
            num_microbatches=len(batches),
            seq_length=self.run.model.seq_length,
            micro_batch_size=self.run.training.micro_batch_size,
        )
        norm = float(self._optimizer.step()[1])
        sums = sum(reports, torch.zeros(2, dtype=torch.float64, device=self.device))
        dist.all_reduce(sums)
        return {"lm_loss": (sums[0] / sums[1]).item(), "grad_norm": norm}


def widen_slow_cpu_matmuls() -> None:
    """Without BF16 instructions, stock layers are many times faster if they multiply their BF16 in FP32."""
    if dispatch.kernels_for(torch.device("cpu")).arithmetic is not Arithmetic.FP32:
        return

    def widened(product: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda *tensors, **options: product(*(x.float() for x in tensors), **options).to(
            tensors[-1].dtype
        )

    for owner, name in ((torch, "matmul"), (torch, "bmm"), (torch, "baddbmm"), (Tensor, "matmul")):
        setattr(owner, name, widened(getattr(owner, name)))


def stock_config(run: RunConfig, device: torch.device, **changes: object) -> TransformerConfig:
    """From the flags, as Megatron-LM does it. With the trainer's own translation, a mistake there would cancel."""
    flags = run.flat()
    dtype = torch.bfloat16 if run.precision.bf16 else torch.float32
    same_names = (
        "num_layers hidden_size ffn_hidden_size num_attention_heads num_query_groups kv_channels normalization bf16 "
        "add_bias_linear add_qkv_bias attention_dropout hidden_dropout tensor_model_parallel_size "
        "pipeline_model_parallel_size qk_layernorm"
    )
    fields: dict[str, object] = dict(
        **{name: flags[name] for name in same_names.split()},
        layernorm_epsilon=flags["norm_epsilon"],
        gated_linear_unit=flags["swiglu"],
        activation_func=torch.nn.functional.silu if flags["swiglu"] else torch.nn.functional.gelu,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bias_dropout_fusion=device.type == "cuda",
        use_cpu_initialization=True,
        perform_initialization=False,
        **(_expert_settings(run) if flags["num_experts"] else {}),
    )
    return TransformerConfig(**fields | changes)


def _expert_settings(run: RunConfig) -> dict[str, object]:
    flags = run.flat()
    settings = {name: value for name, value in flags.items() if name.startswith(("moe_", "expert_"))}
    del settings["moe_router_skip_muon"]  # its optimizer is AdamW
    if settings.pop("moe_router_group_score_topk"):
        raise ValueError("stock Megatron Core has no --moe-router-group-score-topk")
    return settings | {
        "num_moe_experts": flags["num_experts"],
        "moe_layer_freq": ast.literal_eval(flags["moe_layer_freq"] or "1"),
        "moe_aux_loss_coeff": flags["moe_aux_loss_coeff"] or [0.0],
        "moe_token_dispatcher_type": "alltoall",
    }


def stock_model(engine: Engine) -> MegatronModule:
    shape = engine.config.model
    (ours,) = engine.chunks
    config = stock_config(engine.config, engine.rank.device)
    common = {
        # Stock Megatron lets the vocabulary's padding take part in the loss, so it gets none unless TP needs it.
        "vocab_size": engine.vocab_size if config.tensor_model_parallel_size == 1 else ours.vocab_size,
        "max_sequence_length": shape.max_position_embeddings,
        "share_embeddings_and_output_weights": not shape.untie_embeddings_and_output_weights,
        "position_embedding_type": shape.position_embedding_type,
        "pre_process": ours.pre_process,
        "post_process": ours.post_process,
    }
    if shape.family == "gpt":
        if shape.num_experts:
            spec = get_gpt_decoder_block_spec(config, False, shape.normalization)
        else:
            spec = get_gpt_layer_local_spec(
                normalization=shape.normalization, qk_layernorm=shape.qk_layernorm
            )
        model = GPTModel(config, spec, **common)
    else:
        model = BertModel(config, 2, bert_layer_local_spec, **common)
    weights = dict(ours.named_parameters())
    count = shape.num_experts // config.expert_model_parallel_size
    for name in [name for name in weights if ".experts." in name]:
        for number, part in enumerate(weights.pop(name).chunk(count)):
            weights[name.replace(".experts.", f".experts.local_experts.{number}.")] = part
    for name, param in model.named_parameters():
        param.data.copy_(weights.pop(name)[: len(param)])
    for name, module in model.named_modules():
        if shape.add_bias_linear and re.search(r"local_experts\.\d+\.linear_fc2$", name):
            # Its experts add their bias in place, which autograd forbids on the view that fc2 returns.
            module.register_forward_hook(lambda module, inputs, output: (output[0].clone(), output[1]))
    if weights:
        raise ValueError(f"stock Megatron Core has no {', '.join(weights)}")
    return model


def forward_step(
    batches: Iterator[Batch], model: nn.Module
) -> tuple[Output, Callable[[Output], tuple[Tensor, Tensor]]]:
    batch = next(batches)
    tokens = batch["tokens"]
    if "types" in batch:
        output = model(tokens, batch["padding_mask"], batch["types"], batch["labels"])
    else:
        causal = tokens.new_ones(1, 1, tokens.shape[1], tokens.shape[1], dtype=torch.bool).triu(1)
        if "edges" in batch:
            documents = torch.arange(len(batch["edges"]) - 1).repeat_interleave(batch["edges"].diff())
            documents = documents.view(len(tokens), 1, -1, 1).to(tokens.device)
            causal = causal | (documents != documents.mT)
        output = model(tokens, batch["position_ids"], causal, labels=batch["labels"])

    def loss(output: Output) -> tuple[Tensor, Tensor]:
        losses, order = (output, None) if isinstance(output, Tensor) else output
        total = (losses * batch["loss_mask"]).sum()
        count = batch["loss_mask"].sum()
        extra = 0 if order is None else torch.nn.functional.cross_entropy(order, batch["is_random"])
        return total / count + extra, torch.stack([total, count]).detach().double()

    return output, loss


def adapt_experts_to_cpu() -> None:
    """Its dispatcher reads the counts of tokens on a CUDA stream, and its router compiles a function."""

    def read_counts(
        dispatcher: MoEAlltoAllTokenDispatcher, point: str, tokens_per_expert: Tensor | None = None
    ) -> Tensor | None:
        for name in ("input_splits", "output_splits", "output_splits_tp"):
            if isinstance(splits := getattr(dispatcher, name), Tensor):
                setattr(dispatcher, name, splits.numpy())
        return tokens_per_expert

    MoEAlltoAllTokenDispatcher._maybe_dtoh_and_synchronize = read_counts
    TopKRouter._apply_expert_bias = inspect.unwrap(TopKRouter._apply_expert_bias)


def _adapt_optimizer_to_cpu() -> None:
    """Megatron's optimizer asserts that tensors have CUDA types."""
    tensor_type: Callable[..., str | Tensor] = Tensor.type

    def type_as_on_a_gpu(tensor: Tensor, *args: object, **kwargs: object) -> str | Tensor:
        result = tensor_type(tensor, *args, **kwargs)
        return re.sub(r"^torch\.(cuda\.)?", "torch.cuda.", result) if isinstance(result, str) else result

    for owner, name, value in (
        (Tensor, "type", type_as_on_a_gpu),
        (torch.cuda, "current_stream", torch.cpu.current_stream),
    ):
        setattr(owner, name, value)
