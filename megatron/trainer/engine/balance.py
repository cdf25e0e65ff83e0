"""Ends a step for the routers: moves their expert biases, and reports their losses and the experts' load."""

import torch
from torch import Tensor

from fp8.mcore.layers.router import LOSSES
from megatron.trainer.config.run_config import RunConfig
from megatron.trainer.data.loader import Batch
from megatron.trainer.engine.losses import mean_count
from megatron.trainer.state.model_state import ModelState

StepFields = dict[str, float | dict[str, dict[str, float]]]  # entries of a step's row in the metrics


class Balancer:
    def __init__(self, model_state: ModelState, config: RunConfig) -> None:
        self._model_state = model_state
        self._config = config
        self._layers = config.model.routing_layers
        self._routers = {
            self._layers.index(router.layer_number - 1): router for router in model_state.routers.values()
        }
        trained = model_state.trained_buffers()
        self._balanced = {
            router for name, router in model_state.routers.items() if f"{name}.expert_bias" in trained
        }

    def begin_step(self, batches: list[Batch]) -> None:
        mean_tokens = None
        if self._routers and "padding_mask" in batches[0]:
            masks = [batch["padding_mask"] for batch in batches]
            mean_tokens = mean_count(masks, self._model_state.links.stage)
        for router in self._routers.values():
            router.take_sums()
            router.mean_tokens = mean_tokens

    def end_step(self, micro_batches: int, is_taken: bool) -> StepFields:
        """A step that was skipped leaves the biases alone."""
        if not self._layers:
            return {}
        config = self._config
        columns = [len(LOSSES), config.model.num_experts]
        table = torch.zeros(
            len(self._layers), sum(columns), dtype=torch.float64, device=self._model_state.device
        )
        for row, router in self._routers.items():
            table[row] = router.take_sums()
        self._model_state.links.world.all_reduce_exact(table)
        if is_taken:
            for row, router in self._routers.items():
                if router in self._balanced:
                    router.balance(table[row, len(LOSSES) :])

        loss_sums, tokens = table.cpu().split(columns, 1)
        losses = loss_sums / (micro_batches * config.data_parallel_size)
        loads = tokens / tokens.mean(1, keepdim=True)
        fields: StepFields = {**self._fields(losses.mean(0), loads)}
        if config.balance.moe_per_layer_logging:
            fields["experts_by_layer"] = {
                str(layer): self._fields(losses[row], loads[row]) for row, layer in enumerate(self._layers)
            }
        return fields

    def _fields(self, losses: Tensor, loads: Tensor) -> dict[str, float]:
        """A load of 1 is an even share of the tokens."""
        weights = self._config.balance.loss_weights.values()
        named = zip(LOSSES, losses.tolist(), weights, strict=True)
        return {
            **{name: loss for name, loss, weight in named if weight},
            "expert_load_max": loads.max().item(),
            "expert_load_min": loads.min().item(),
        }
