"""The study's sweeps. The report identifies each by its search and weights, not its directory."""

import math
from typing import NamedTuple

from captioner.config.search import DEFAULT_OPTIONS, Options, Sweep
from captioner.report.groups import ResultSelector
from captioner.settings import flatten
from captioner.storage.results import SearchOverrides, get_search_overrides

REQUIRED_STAGES = ("xe", "scst")
"""The stages that every study trains, and that the controls compare."""
ALPHA = 0.7
ERROR_ANALYSIS_GRID = Sweep(beam_sizes=(1, 2, 5, 20), alphas=(0.0,), exact=True)
"""At alpha 0, where exact search can certify nearly every image."""


class Experiment(NamedTuple):
    """A decoding configuration: a grid of widths and alphas, and the search options."""

    title: str
    grid: Sweep
    options: Options = DEFAULT_OPTIONS

    @property
    def search(self) -> SearchOverrides:
        return get_search_overrides(flatten(self.options) | {"count": self.grid.count})

    @property
    def widths(self) -> tuple[float, ...]:
        return (math.inf,) if self.options.strategy == "exact" else self.grid.beam_sizes

    def make_selector(self, stage: str) -> ResultSelector:
        """Selects the result of `stage` at this experiment's first width and last alpha."""
        return ResultSelector(stage, self.widths[0], self.grid.alphas[-1], self.search)


def _make_grid(*widths: int, count: int = 0) -> Sweep:
    return Sweep(beam_sizes=widths, alphas=(ALPHA,), count=count)


def make_temperature_control(temperature: float) -> Experiment:
    title = f"XE at SCST's entropy (temperature {temperature})"
    return Experiment(title, CONTROL.grid, Options(temperature=temperature))


N_BEST = Experiment("the 5-best list", _make_grid(5, count=5))
EXACT = Experiment("exact search", Sweep(alphas=(0.0,)), Options(strategy="exact"))
EXACT_NONEMPTY = EXACT._replace(options=Options(strategy="exact", min_words=1))
"""Finds the most probable non-empty caption."""
CONTROL = Experiment("default beam search", Sweep(beam_sizes=(1, 5, 50), alphas=(0.0, ALPHA)))
KEEP_LIVE = Experiment("beam rule keep_live", CONTROL.grid, Options(rule="keep_live"))
LENGTH_RULES = {
    name: Experiment(f"length rule {name}", _make_grid(5, 50), Options(length_rule=name))
    for name in ("power", "word_reward", "bp_norm")
}
STRATEGIES = {
    "greedy": Experiment("greedy", _make_grid(1)),
    "beam": Experiment("beam of 6", _make_grid(6, count=6)),
    "diverse": Experiment(
        "diverse beam, 3 groups of 2", _make_grid(6), Options(strategy="diverse", groups=3)
    ),
    "sample": Experiment("6 samples", _make_grid(6), Options(strategy="sample")),
    "mbr": Experiment(
        "MBR of 32 samples", _make_grid(32), Options(strategy="mbr", temperature=0.7)
    ),
}
CONTROL_SEARCHES = {"keep_live": KEEP_LIVE} | LENGTH_RULES | STRATEGIES
"""The searches that only the run with the controls has, by output directory name."""
