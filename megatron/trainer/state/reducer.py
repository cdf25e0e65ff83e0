"""Collects each micro-batch's gradients, and reduces them across ranks at the end of a step."""

import contextlib
import functools
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8 import mesh
from fp8.comm import Link, Pending
from fp8.weights import GradientReceiver, LazyGradient, ManagedParameter
from megatron.trainer.config.run_config import RunConfig
from megatron.trainer.model.parameters import Role
from megatron.trainer.state.buckets import Bucket
from megatron.trainer.state.deferral import DeferralRoom, DeferredGradients
from megatron.trainer.state.gradient_scatter import GradientScatter
from megatron.trainer.state.model_state import ModelState
from megatron.trainer.state.parameter_state import ParameterState

# Bounds the scratch memory: one bucket is on the wire while the next is packed.
BUCKETS_IN_FLIGHT = 2


class _Reduction(NamedTuple):
    bucket: Bucket
    result: Pending[Tensor]
    is_drain: bool  # of a long sum, before the step's end


class GradientReducer:
    """`no_sync` and `finalize` are a Megatron config's `no_sync_func` and `finalize_model_grads_func`.

    After `finalize`, the rows of each gradient that this rank owns hold the mean over the data-parallel ranks,
    summed over the copies of a `tied` weight and, where the table says so, over the TP ranks. Vectors
    are few and sensitive: they are reduced whole, in FP32.

    With `room`, the linears' weight gradients wait in `deferred`, whose owner must tell it of each step and pass.
    """

    def __init__(self, model_state: ModelState, config: RunConfig, room: DeferralRoom | None = None) -> None:
        self._model_state = model_state
        self._states = model_state.states
        self._links = model_state.links
        self._tied = model_state.tied
        self._sharded = model_state.is_sharded
        self._by_shard_group: defaultdict[Link, list[ParameterState]] = defaultdict(list)
        for state in self._states:
            self._by_shard_group[model_state.shard_group(state.entry)].append(state)
        # An expert's gradient has tokens from all data-parallel ranks, however few ranks sum it.
        self._mean = 1 / self._links.along(mesh.GRADIENTS).size
        self._bucket_size = config.bucket_size
        self._buckets = {
            bucket: link for bucket, link in model_state.buckets.items() if bucket.states[0].dtypes.whole_grad
        }
        self._scatter = GradientScatter(model_state, self._mean)
        self._overlap = config.parallel.overlap_grad_reduce
        self._eager = self._overlap  # whether a bucket leaves as soon as its gradients are complete
        self._summed_over_tp = [
            state
            for state in self._states
            if state.entry.is_summed_over_tp(config.parallel.sequence_parallel)
        ]
        self._buckets_of: defaultdict[ParameterState, list[Bucket]] = defaultdict(list)
        for bucket in self._buckets:
            for state in bucket.states:
                self._buckets_of[state].append(bucket)
        self._long_sums = model_state.long_sums
        self._in_flight: deque[_Reduction] = deque()
        linears = [state for state in self._states if state.entry.role == Role.LINEAR]
        pipeline = self._links.pp
        self.deferred = room and DeferredGradients(
            room, stage=pipeline.rank, stages=pipeline.size, gradients_per_pass=len(linears)
        )
        self.begin_step(())
        for state in self._states:
            rank = model_state.grad_group(state.entry).rank
            is_deferred = self.deferred is not None and state.entry.role == Role.LINEAR
            receiver = GradientReceiver(
                add=functools.partial(self._defer if is_deferred else self._accumulate, state, rank),
                complete=functools.partial(self._complete, state),
            )
            state.param.attach(receiver)
            state.param.register_post_accumulate_grad_hook(_hand_over)

    def begin_step(self, key: tuple[int, ...]) -> None:
        """Forgets the last step's gradients. `key` seeds the rounding of FP8 ones."""
        self._key = key
        self._waiting = {bucket: set(bucket.states) for bucket in self._buckets}
        for state in self._states:
            state.contributions = 0
        for long_sum in self._long_sums.values():
            long_sum.begin_step()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Marks backward passes that are not a parameter's last of the step."""
        self._eager = False
        try:
            yield
        finally:
            self._eager = self._overlap

    @torch.no_grad()
    def finalize(self, *model_and_tokens: object, **groups: object) -> None:
        if self.deferred is not None:
            self.deferred.finish()
        self._scatter.finish()
        for state in self._states:
            if not state.contributions:
                like = state.param if state.dtypes.whole_grad else state.master
                state.add_grad(torch.zeros_like(like), self._key)
        for bucket in reversed(list(self._waiting)):
            self._launch(bucket)
        while self._in_flight:
            self._finish_oldest()
        links = self._links
        for link, states in self._by_shard_group.items():
            self._sum_vectors([state for state in states if not state.entry.is_matrix], link, self._mean)
            if link.size == 1 and self._mean != 1:
                self._take_means(states)
            for state in states:
                if (instances := self._model_state.instances(state.entry)) is not None:
                    self._sum_owned_rows([state], instances)
        partial = self._summed_over_tp
        self._sum_vectors([state for state in partial if not state.entry.is_matrix], links.vocab, 1)
        self._sum_owned_rows([state for state in partial if state.entry.is_matrix], links.vocab)
        if links.expert_tp is not None:  # of an adapter's two matrices, each part of an expert has one whole
            of_experts = (state for state in self._states if state.entry.experts and state.entry.is_matrix)
            whole = [state for state in of_experts if state.entry.tp_axis is None]
            self._sum_owned_rows(whole, links.expert_tp)
        if links.tied is not None:
            self._sum_owned_rows(self._tied, links.tied)

    def _defer(self, state: ParameterState, rank: int, grad: Tensor | LazyGradient) -> None:
        assert self.deferred is not None
        self.deferred.add(functools.partial(self._accumulate_late, state, rank, grad, self._eager))

    @torch.no_grad()
    def _accumulate_late(
        self, state: ParameterState, rank: int, grad: Tensor | LazyGradient, eager: bool
    ) -> None:
        """As in the backward pass that it came from, which may not have been the last although this one is."""
        now, self._eager = self._eager, eager
        self._accumulate(state, rank, grad)
        self._eager = now

    def _accumulate(self, state: ParameterState, rank: int, grad: Tensor | LazyGradient) -> None:
        """`rank` is this one's among those that sum the gradient."""
        if not state.dtypes.whole_grad:
            self._scatter.add(state, grad)
            return
        for bucket in self._buckets_of[state]:
            if bucket not in self._waiting:
                raise RuntimeError(
                    f"{state.placement.name} got a gradient after its reduction began; run all micro-batches "
                    "but the last under no_sync(), and call begin_step() before each step. A weight that is "
                    "used twice in one pass needs an fp8.weights.gradient_scope for each use"
                )
            if bucket in self._long_sums and self._long_sums[bucket].count(state, self._uses(state)):
                self._drain(bucket)
        state.add_grad(grad, (*self._key, rank))
        if self._eager and not state.param.receiver.open_scopes:
            self._complete(state)

    def _complete(self, state: ParameterState) -> None:
        """This backward pass has no more gradients for it."""
        if not state.dtypes.whole_grad:
            self._scatter.send(state)
            return
        # A weight with several uses waits for `finalize`.
        if not self._eager or state in self._model_state.reused or not state.contributions:
            return
        if self._buckets_of[state]:
            self._start_next_transfers()
        for bucket in self._buckets_of[state]:
            self._waiting[bucket].discard(state)
            if not self._waiting[bucket]:
                self._launch(bucket)

    def _start_next_transfers(self) -> None:
        """Starts the hop between hosts of the reductions that have summed within each, so that compute hides it."""
        for reduction in self._in_flight:
            reduction.result.start_next_transfer()

    def _uses(self, state: ParameterState) -> int:
        return 2 if state in self._model_state.reused else 1

    @torch.no_grad()
    def _drain(self, bucket: Bucket) -> None:
        self._make_way()
        staged = self._long_sums[bucket].take_gradients()
        self._in_flight.append(
            _Reduction(bucket, self._buckets[bucket].reduce_scatter(staged), is_drain=True)
        )

    def _launch(self, bucket: Bucket) -> None:
        del self._waiting[bucket]
        self._make_way()
        link = self._buckets[bucket]
        reduce = link.reduce_scatter if self._sharded or bucket in self._long_sums else link.all_reduce
        self._in_flight.append(
            _Reduction(bucket, reduce(bucket.staged_gradients(), self._mean), is_drain=False)
        )

    def _make_way(self) -> None:
        self._start_next_transfers()
        if len(self._in_flight) == BUCKETS_IN_FLIGHT:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        bucket, reduction, is_drain = self._in_flight.popleft()
        if is_drain:
            self._long_sums[bucket].add(reduction.wait()[0])
            return
        reduced = reduction.wait()
        if bucket in self._long_sums:
            reduced = self._long_sums[bucket].completed(reduced, self._mean)
            if not self._sharded:
                own_bytes = reduced.view(-1).view(torch.uint8)  # which are not rounded again
                reduced = self._buckets[bucket].gather_messages(own_bytes).wait().view(reduced.dtype)
        parts = [bucket.pieces[self._buckets[bucket].rank]] if self._sharded else bucket.pieces
        # By dtype: the CUDA kernel of an older torch writes all targets as the first one's type (pytorch 173383).
        copies: defaultdict[torch.dtype, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for part, pieces in zip(reduced, parts, strict=True):
            for piece in pieces:
                if isinstance(piece.state.grad, Tensor):
                    target = piece.state.read_flat_grad(piece.rows)
                    copies[target.dtype].append((target, part[piece.span]))
                else:
                    piece.state.write_grad(piece.rows, part[piece.span], self._key)
        for pairs in copies.values():
            torch._foreach_copy_([target for target, _ in pairs], [mean for _, mean in pairs])

    def _take_means(self, states: Sequence[ParameterState]) -> None:
        for state in states:
            if isinstance(state.grad, Tensor):
                state.grad.mul_(self._mean)
            else:
                state.write_grad(state.owns, state.read_grad(state.owns).mul_(self._mean), self._key)

    @staticmethod
    def _sum_vectors(states: Sequence[ParameterState], link: Link, multiplier: float) -> None:
        if states and link.size > 1:
            grads = [state.read_grad(state.owns) for state in states]
            total = link.all_reduce_exact(torch.cat(grads)).mul_(multiplier)
            torch._foreach_copy_(grads, total.split([len(grad) for grad in grads]))

    def _sum_owned_rows(self, states: Collection[ParameterState], link: Link) -> None:
        if link.size == 1:
            return
        for state in states:
            # An all-reduce needs more scratch than a bucket's reduce-scatter, and the weights' casts are still held.
            step = max(self._bucket_size // 4 // state.param.shape[1], 1)
            for first in range(0, len(state.owns), step):
                rows = state.owns[first : first + step]
                state.write_grad(rows, link.all_reduce(state.read_grad(rows)).wait(), self._key)


def _hand_over(param: ManagedParameter) -> None:
    """Moves a gradient that came through autograd to where the linear layers put theirs."""
    if param.grad is not None:
        param.deliver(param.grad)
        param.grad = None
