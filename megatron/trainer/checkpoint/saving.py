"""Which of a run's state each rank saves, and whether training waits for that. `saver` writes it."""

import dataclasses
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from megatron.trainer.checkpoint import live_state
from megatron.trainer.checkpoint.distributed_format import Block
from megatron.trainer.checkpoint.saver import Occasion, Saver
from megatron.trainer.checkpoint.team import Team
from megatron.trainer.config.checkpoint import CheckpointConfig
from megatron.trainer.state.model_state import ModelState
from megatron.trainer.storage.folder import Folder
from megatron.trainer.storage.manifest import Description
from megatron.trainer.support.errors import UserError
from megatron.trainer.support.messages import WarningText


class StateSaver:
    """Of a run that starts at iteration `start`. `extras` go into each checkpoint. Every rank makes every call."""

    def __init__(
        self,
        config: CheckpointConfig,
        state: ModelState,
        *,
        start: int,
        extras: Mapping[str, bytes],
        team: Team,
        notify: Callable[[str], None],
    ) -> None:
        self._config = config
        self._notify = notify
        self._pending: Future[None] | None = None
        folder = team.first(lambda: Folder(config.save or "", "--save"))
        self._saver = Saver(config, folder, team=team, start=start, extras=extras, notify=notify)
        self._saver.rehearse()
        is_start_saved = team.first(lambda: start in folder.iterations())
        self.last_iteration = start if is_start_saved else None  # that is in the folder, or on its way
        self._own_histories = _own_histories(state, team)

    def save(self, state: ModelState, description: Description, occasion: Occasion) -> None:
        """Call `wait` first."""
        blocks = self._blocks(state)
        in_background = self._config.async_save and occasion != Occasion.ERROR
        if in_background:
            blocks = [dataclasses.replace(block, data=block.data.to("cpu", copy=True)) for block in blocks]
        self.last_iteration = description.iteration  # only now, so that a rescue follows a copy that failed
        if in_background:
            pool = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
            self._pending = pool.submit(self._save_in_background, description, blocks, occasion)
            pool.shutdown(wait=False)
        else:
            self._saver.save(description, blocks, occasion)

    def wait(self) -> None:
        """Finishes a background save, and raises its error."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def _blocks(self, state: ModelState) -> list[Block]:
        histories = {
            name: history for name, history in state.amax_histories().items() if name in self._own_histories
        }
        buffers = state.trained_buffers() if state.links.stage.rank == 0 else {}
        moments = [] if self._config.no_save_optim else state.moment_blocks()
        return list(live_state.blocks_to_save(state.blocks(), moments, histories, buffers))

    def _save_in_background(self, description: Description, blocks: list[Block], occasion: Occasion) -> None:
        try:
            self._saver.save(description, blocks, occasion)
        except UserError as error:
            self._notify(WarningText(f"iteration {description.iteration} was not saved: {error}"))
            raise


def _own_histories(state: ModelState, team: Team) -> set[str]:
    """All ranks of a stage hold the same amax histories; the lowest saves them."""
    by_rank = team.each(lambda: list(state.amax_histories()))
    owners = team.first(lambda: {name: rank for rank in reversed(range(team.size)) for name in by_rank[rank]})
    return {name for name, rank in owners.items() if rank == team.rank}
