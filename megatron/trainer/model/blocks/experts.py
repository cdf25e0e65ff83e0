"""A mixture of experts: a router, the MLPs that it chooses among, and perhaps one that every token takes."""

import dataclasses
import math
from dataclasses import dataclass

from megatron.trainer.config.model import ModelConfig
from megatron.trainer.model.blocks.block import Block, Collective, HostWork, Linear, Message
from megatron.trainer.model.blocks.mlp import MLP
from megatron.trainer.model.blocks.parameter import Parameter, Partial, Role, replicated
from megatron.trainer.model.blocks.workload import Workload

_ROUTED = "mlp.experts"
ROUTER = "mlp.router"
_SHARED = "mlp.shared_experts"
_SCORE_BYTES = 8  # that the router keeps for a token and an expert


@dataclass(frozen=True, kw_only=True)
class Experts(Block):
    """Its costs are those of an even load. A model holds all experts' weights as one, one below the other."""

    kind = "experts"

    expert: MLP
    count: int
    top_k: int
    has_expert_bias: bool = True  # which balances their load
    shared: MLP | None = None
    has_shared_gate: bool = True

    @classmethod
    def of(cls, model: ModelConfig) -> "Experts":
        shared_width = model.moe_shared_expert_intermediate_size
        return cls(
            expert=MLP.of(model, model.moe_ffn_hidden_size, _ROUTED),
            count=model.num_experts,
            top_k=model.moe_router_topk,
            has_expert_bias=model.moe_router_enable_expert_bias,
            shared=MLP.of(model, shared_width, _SHARED) if shared_width else None,
            has_shared_gate=model.moe_shared_expert_gate,
        )

    @classmethod
    def example(cls) -> "Experts":
        expert = MLP(hidden_size=1, width=1, module=_ROUTED)
        shared = MLP(hidden_size=1, width=1, module=_SHARED)
        return cls(expert=expert, count=1, top_k=1, shared=shared)

    @property
    def hidden_size(self) -> int:
        return self.expert.hidden_size

    def parameters(self) -> list[Parameter]:
        entries = replicated(
            ROUTER,
            outputs=self.count,
            inputs=self.hidden_size,
            partial=Partial.BY_TOKENS,
            has_bias=self.expert.has_bias,
        )
        if self.has_expert_bias:
            entries.append(Parameter("mlp.router.expert_bias", Role.BUFFER, (self.count,)))
        entries += map(self._stacked, self.expert.parameters())
        if self.shared is None:
            return entries
        if self.has_shared_gate:
            shape = (1, self.hidden_size)
            entries.append(
                Parameter(
                    f"{_SHARED}.gate_weight",
                    Role.MATRIX,
                    shape,
                    partial=Partial.BY_TOKENS,
                    is_small_linear=True,
                )
            )
        return entries + self.shared.parameters()

    def linears(self, work: Workload) -> list[Linear]:
        return self._active_mlp().linears(work)

    def kept_bytes(self, work: Workload) -> int:
        router_input = work.stream_tokens * self.hidden_size * work.value_bytes
        scores = work.stream_tokens * self.count * _SCORE_BYTES
        routed_inputs = self._routed_tokens(work) * self.hidden_size * work.operand_bytes
        routed = dataclasses.replace(self.expert, width=self.top_k * self.expert.width)
        inner = routed.inner_bytes(work, is_fused=True)  # one kernel in any precision
        return router_input + scores + routed_inputs + inner + self._shared_bytes(work)

    def scratch_bytes(self, work: Workload) -> int:
        tokens_under_way = 3 * self._routed_tokens(work) * self.hidden_size * work.value_bytes
        # One GEMM writes the 16-bit gradients of all the rank's experts, before they are added.
        largest_weight = max(
            math.prod(entry.local_shape(work.expert_tp)) for entry in self.expert.parameters()
        )
        gradients = 2 * largest_weight * (self.count // work.ep)
        return self.kept_bytes(work) + tokens_under_way + gradients

    def messages(self, work: Workload) -> list[Message]:
        rows = self._routed_tokens(work)
        dispatch = Message(
            link="ep_dispatch", collective=Collective.ROUTED, rows=rows, width=self.hidden_size
        )
        combine = dataclasses.replace(dispatch, link="ep_combine")
        # A token's FP32 weight goes out with it, and the weight's gradient returns.
        weights = dataclasses.replace(dispatch, width=1, value_bytes=4)
        # First of all, each rank learns how many tokens each of its experts will get.
        counts = dataclasses.replace(
            dispatch, rows=self.count * work.expert_tp, width=1, value_bytes=8, backward=0
        )
        messages = [counts, dispatch, weights, combine]
        return messages + self.shared.messages(work) if self.shared else messages

    def host_work(self, work: Workload) -> HostWork:
        return HostWork(routings=1, expert_exchanges=int(work.ep * work.expert_tp > 1))

    def _shared_bytes(self, work: Workload) -> int:
        """The shared expert reads the router's input, and keeps only an FP8 copy of its own."""
        if self.shared is None:
            return 0
        stream = work.stream_tokens * self.hidden_size
        total = self.shared.inner_bytes(work, is_fused=False)
        if work.in_fp8:
            total += stream
        if self.has_shared_gate:
            total += stream * work.value_bytes  # the output that the gate multiplies
        return total

    def _stacked(self, entry: Parameter) -> Parameter:
        rows, *others = entry.shape
        shape = (self.count * rows, *others)
        return dataclasses.replace(entry, shape=shape, experts=self.count, partial=Partial.NEVER)

    def _active_mlp(self) -> MLP:
        """One that does as much work for a token as all those that the token passes through."""
        shared_width = self.shared.width if self.shared else 0
        return dataclasses.replace(self.expert, width=self.top_k * self.expert.width + shared_width)

    def _routed_tokens(self, work: Workload) -> int:
        """That a rank sends, and receives. Each rank with a part of an expert gets a copy."""
        return work.stream_tokens * self.top_k * work.expert_tp
