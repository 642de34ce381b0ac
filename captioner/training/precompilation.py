"""Compiles later stages' training steps in threads, while the current stage trains."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import jax

from captioner.checkpoints import Checkpoint
from captioner.config import Stage
from captioner.config.stages import OnCandidates
from captioner.models.interface import CaptionModel
from captioner.runtime import sharding
from captioner.training.train_step import TrainStep


class TrainStepBuilder:
    def __init__(
        self, build: Callable[[str, CaptionModel], TrainStep], stages: Mapping[str, Stage]
    ):
        """`build` takes a stage's name and a model. Only `stages` are compiled ahead of time."""
        self._build = build
        # Precomputed rollouts are inputs of the step, and need the stage's starting weights.
        self._pending = [
            name
            for name, stage in stages.items()
            if not isinstance(stage, OnCandidates) or stage.fresh
        ]
        self._futures: dict[str, Future[TrainStep]] = {}

    def get_train_step(self, name: str, model: CaptionModel) -> TrainStep:
        """Raises any error of the stage's precompilation."""
        self._pending = [other for other in self._pending if other != name]
        future = self._futures.pop(name, None)
        return future.result() if future else self._build(name, model)

    def precompile_remaining(self, example: Checkpoint) -> None:
        """On a CPU this does nothing, since training already uses the cores. Nor does it on
        several hosts, which must place their arrays in the same order."""
        if not sharding.has_accelerator() or jax.process_count() > 1:
            return

        def build_and_compile(name: str) -> TrainStep:
            model = example.model
            train_step = self._build(name, model)
            train_step.precompile_step(model, example.weights)
            return train_step

        pool = ThreadPoolExecutor(2)
        self._futures |= {name: pool.submit(build_and_compile, name) for name in self._pending}
        self._pending = []
        pool.shutdown(wait=False)
