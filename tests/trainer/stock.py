"""Trains stock Megatron Core, with its own layers, DDP and optimizer, from our weights and on our batches."""

import re

import torch
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.bert.bert_layer_specs import bert_layer_local_spec
from megatron.core.models.bert.bert_model import BertModel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func

from megatron.trainer.models import transformer_config


def train_stock(trainer):
    """Returns each step's loss and gradient norm, and the final weights. For TP1 and PP1."""
    run, training = trainer.config, trainer.config.training
    adapt_optimizer_to_cpu()
    model = build(trainer)
    ddp = DistributedDataParallel(model.config, DistributedDataParallelConfig(), model)
    model.config.finalize_model_grads_func = finalize_model_grads
    options = OptimizerConfig(
        lr=run.schedule.lr, weight_decay=training.weight_decay, clip_grad=training.clip_grad
    )
    optimizer = get_megatron_optimizer(options, [ddp], use_gloo_process_groups=False)
    for group in optimizer.param_groups:  # in Megatron-LM the scheduler does this
        group["weight_decay"] = training.weight_decay * group["wd_mult"]
    losses, norms = [], []
    with trainer.batches(trainer.datasets.train) as data:
        for step in range(training.train_iters):
            batches = data.take(step * training.global_batch_size, training.global_batch_size)
            ddp.zero_grad_buffer()
            optimizer.zero_grad()
            reports = get_forward_backward_func()(
                forward_step_func=forward_step,
                data_iterator=iter(batches),
                model=[ddp],
                num_microbatches=len(batches),
                seq_length=run.model.seq_length,
                micro_batch_size=training.micro_batch_size,
            )
            sums = torch.stack(reports).sum(0)
            torch.distributed.all_reduce(sums, group=parallel_state.get_data_parallel_group())
            losses.append((sums[0] / sums[1]).item())
            norms.append(float(optimizer.step()[1]))
    return losses, norms, {name: param.detach().clone() for name, param in model.named_parameters()}


def build(trainer):
    shape = trainer.config.model
    config = transformer_config(trainer.config, torch.device("cpu"))
    common = {
        "vocab_size": trainer.engine.vocab_size,
        "max_sequence_length": shape.seq_length,
        "share_embeddings_and_output_weights": not shape.untie_embeddings_and_output_weights,
        "position_embedding_type": shape.position_embedding_type,
    }
    if shape.family == "gpt":
        model = GPTModel(config, get_gpt_layer_local_spec(normalization=shape.normalization), **common)
    else:
        model = BertModel(config, 2, bert_layer_local_spec, **common)
    ours = dict(trainer.engine.chunks[0].named_parameters())
    assert ours.keys() == dict(model.named_parameters()).keys()
    for name, param in model.named_parameters():
        param.data.copy_(ours[name][: len(param)])
    return model


def forward_step(batches, model):
    batch = next(batches)
    if "types" in batch:
        output = model(batch["tokens"], batch["padding_mask"], batch["types"], batch["labels"])
    else:
        length = batch["tokens"].shape[1]
        mask = batch.get("attention_mask", torch.ones(1, 1, length, length, dtype=torch.bool).triu(1))
        output = model(batch["tokens"], batch["position_ids"], mask, labels=batch["labels"])

    def loss(output):
        losses, order = output if "types" in batch else (output, None)
        total, count = (losses * batch["loss_mask"]).sum(), batch["loss_mask"].sum()
        extra = 0 if order is None else torch.nn.functional.cross_entropy(order, batch["is_random"])
        return total / count + extra, torch.stack([total, count]).detach().double()

    return output, loss


def adapt_optimizer_to_cpu():
    tensor_type = torch.Tensor.type

    def type_as_on_a_gpu(tensor, *args, **kwargs):
        result = tensor_type(tensor, *args, **kwargs)
        return re.sub(r"^torch\.", "torch.cuda.", result) if isinstance(result, str) else result

    torch.Tensor.type = type_as_on_a_gpu
    torch.cuda.current_stream = torch.cpu.current_stream
