"""The stages of a run: their objectives, their metrics and their training order."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from captioner.config import Config, Stage, plugins
from captioner.config.stages import AUTO, LOSS, OBJECTIVES, OnCandidates
from captioner.errors import InputError

if TYPE_CHECKING:  # it imports JAX, which flag validation does not need
    from captioner.training.objective import Objective

_BUILT_IN = {name: f"captioner.training.objectives.{name}:objective" for name in OBJECTIVES}


def load_objective(stage: Stage) -> "Objective":
    """Loads the built-in objective or plugin that `stage.objective` names."""
    from captioner.training.objective import Objective

    objective = plugins.load_plugin("objective", stage.objective, _BUILT_IN)
    if not isinstance(objective, Objective):
        raise InputError(f"{stage.objective} needs @on_candidates or @on_references above it.")
    return objective


def list_stage_metrics(stage: Stage) -> list[str]:
    """Returns the caption metrics that `stage.reward` and `stage.select_by` name."""
    reward_metrics = stage.reward_metrics if isinstance(stage, OnCandidates) else []
    selection_metrics = [] if stage.select_by in (AUTO, LOSS) else [stage.select_by]
    return [*reward_metrics, *selection_metrics]


def sort_stages(config: Config, finished: Sequence[str] = ()) -> dict[str, str]:
    """Returns each trained stage's parent, in topological order.

    A stage starts from its parent's best checkpoint or, if the parent is "", from the run's initial
    parameters. `finished` lists the stages that the workdir has completed.
    """
    first_name, parents = next(iter(config.stages)), {}

    def visit_stage(name: str, descendants: tuple[str, ...]) -> str:
        """Returns the stage that provides `name`'s parameters: for a skipped stage, its parent."""
        if name in descendants:
            raise InputError(f"These stages start from each other: {', '.join(descendants)}.")
        if name in finished and name not in config.enabled_stages:
            return name
        if name not in config.stages:
            choices = ", ".join(dict.fromkeys([*finished, *config.enabled_stages]))
            raise InputError(f"--config.{descendants[-1]}.start_from={name} is none of {choices}.")
        start_from = config.stages[name].start_from or (first_name if name != first_name else "")
        parent = start_from and visit_stage(start_from, (*descendants, name))
        if name not in config.enabled_stages:
            return parent
        parents[name] = parent
        return name

    for name in config.enabled_stages:
        visit_stage(name, ())
    return parents
