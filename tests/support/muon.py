"""Muon by hand, and what the trainer's updates are beside it."""

import functools

import torch
import torch.distributed as dist

from tests.support.training import whole_tensors, with_trainer

MUON = "--optimizer muon --muon-extra-scale-factor 0.2"
LR = 1e-2
QUINTIC = [
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
]


def by_singular_values(matrix):
    """In FP64, and with no product of matrices but the last."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm().clamp(min=1e-7)
    for a, b, c in QUINTIC:
        values = a * values + b * values**3 + c * values**5
    return left * values @ right


def _recorded_steps(trainer, steps):
    engine, size = trainer.engine, trainer.config.training.global_batch_size
    masters, gradients = [whole_tensors(engine, lambda state: state.master)], []
    with trainer.batches(trainer.datasets.train) as batches:
        for step in range(steps):
            engine.backward(batches.take(step * size, size), seed=0, iteration=step)
            gradients.append(whole_tensors(engine, lambda state: state.read_grad(state.owns)))
            trainer.progress.iteration = trainer.progress.optimizer_steps = step
            engine.update(trainer.progress, LR)
            masters.append(whole_tensors(engine, lambda state: state.master))
    return (trainer.config, masters, gradients) if dist.get_rank() == 0 else None


def recorded_steps(flags, ranks=1, family="gpt", steps=3):
    """The config, the whole masters at the start and after each step, and each step's whole gradients."""
    return with_trainer(functools.partial(_recorded_steps, steps=steps), flags, ranks, family)[0]


def clipped(gradients):
    norm = torch.cat([x.flatten() for x in gradients.values()]).double().norm().item()
    return {name: x * min(1, 1 / (norm + 1e-6)) for name, x in gradients.items()}


def relative_error(actual, exact):
    return ((actual.double() - exact.double()).norm() / exact.double().norm()).item()
