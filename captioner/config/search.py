"""The settings of one search, and of a sweep over beam widths and alphas."""

import dataclasses
from collections.abc import Sequence

from captioner.config.data import SPLITS
from captioner.errors import InputError
from captioner.settings import PluginConfig, check_values, declare_setting, iterate_settings

MAX_WIDTH = 1000
STRATEGIES = ("beam", "diverse", "sample", "mbr", "mbr_beam", "exact")
LENGTH_RULES = ("gnmt", "power", "word_reward", "bp_norm", "none")
SWEPT_OPTIONS = ("beam_size", "alpha")
"""The options that a sweep takes from its grid."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(PluginConfig):
    """The settings of one search. `plugin_settings` are those of `utility`."""

    beam_size: int = declare_setting(5, "Beam width, or number of samples.", 1, MAX_WIDTH)
    alpha: float = declare_setting(0.7, "Length normalization strength.", 0, 10)

    strategy: str = declare_setting("beam", "Decoding strategy.", choices=STRATEGIES)
    rule: str = declare_setting(
        "likeliest",
        "Beam update rule. keep_live is that of transformers.",
        choices=("likeliest", "keep_live"),
    )
    temperature: float = declare_setting(1.0, "Softmax temperature.", 1e-3, 100)

    length_rule: str = declare_setting(
        "gnmt", "Length penalty; alpha is its exponent or its reward.", choices=LENGTH_RULES
    )
    expected_length: float = declare_setting(
        0.0, "Expected length in tokens, with EOS. 0 is the training captions' mean."
    )
    coverage: float = declare_setting(0.0, "Weight (beta) of GNMT's coverage penalty.")

    top_k: int = declare_setting(
        0, "Sample from the k most probable tokens. 0 disables it.", 0, 2**24
    )
    top_p: float = declare_setting(1.0, "Probability mass of nucleus sampling.", 1e-6, 1)
    seed: int = declare_setting(0, "Random seed for sampling.", 0, 2**31 - 1)
    mbr_samples: int = declare_setting(
        32, "Number of pseudo-references sampled for MBR.", 1, MAX_WIDTH
    )
    utility: str = declare_setting("cider", "MBR's utility metric.")
    groups: int = declare_setting(2, "Number of groups in diverse beam search.", 1, MAX_WIDTH)
    diversity: float = declare_setting(
        0.5, "Diversity penalty for each use of a token by an earlier group."
    )
    budget: int = declare_setting(
        0, "Maximum beam width of exact search. 0 is 4096, or 64 if pretrained.", 0, 2**14
    )

    prune_ratio: float = declare_setting(
        0.0, "Prune hypotheses below this fraction of the best probability.", 0, 1
    )
    prune_difference: float = declare_setting(
        0.0, "Prune hypotheses this far below the best log-probability. 0 disables it."
    )
    prune_word_ratio: float = declare_setting(
        0.0, "As prune_ratio, for the last token's probability.", 0, 1
    )
    prune_children: int = declare_setting(
        0, "Maximum extensions of one hypothesis. 0 disables it.", 0, MAX_WIDTH
    )

    min_words: int = declare_setting(0, "Minimum caption length, in words.")
    max_words: int = declare_setting(
        0, "Maximum caption length in words, after which EOS is forced. 0 disables it."
    )
    no_repeat: int = declare_setting(
        0, "Block repeated word n-grams of this size (no_repeat_ngram_size). 0 disables it.", 0, 512
    )
    no_dangling: bool = declare_setting(
        False, 'Forbid ending on a function word such as "a" or "with".'
    )
    ban: str = declare_setting("", "Comma-separated banned words.")
    allow_unknown: bool = declare_setting(False, "Allow the unknown word, <unk>.")
    prefix: str = declare_setting("", "Forced prefix of every caption.")

    def without_pruning(self) -> "Options":
        return dataclasses.replace(self, **dict.fromkeys(_PRUNING_OPTIONS, 0))

    def check(self, widths: Sequence[int], exact: bool = False) -> None:
        """Raises `InputError` for options that are invalid at `widths`, or would have no effect.

        `exact` is whether exact search runs in addition to `strategy`.
        """
        check_values(self, "--")
        active_strategies = {self.strategy, "exact"} if exact else {self.strategy}
        for name, value, default, *_ in iterate_settings(self):
            strategies = _STRATEGIES_BY_OPTION.get(name, STRATEGIES)
            if value != default and active_strategies.isdisjoint(strategies):
                raise InputError(
                    f"--{name} has an effect only with --strategy={' or '.join(strategies)}."
                )
        if self.expected_length and self.length_rule not in ("word_reward", "bp_norm"):
            raise InputError("--expected_length needs --length_rule=word_reward or bp_norm.")
        if self.max_words and self.min_words > self.max_words:
            raise InputError(f"--min_words={self.min_words} is above --max_words={self.max_words}.")
        if self.strategy == "diverse" and self.groups > 1 and not self.diversity:
            raise InputError("With --diversity=0 every group would find the same captions.")
        for width in widths:
            if self.strategy == "diverse" and width % self.groups:
                raise InputError(f"A beam of {width} does not divide into --groups={self.groups}.")


_PRUNING_OPTIONS = ("prune_ratio", "prune_difference", "prune_word_ratio", "prune_children")
_STRATEGIES_BY_OPTION = {
    **dict.fromkeys(["rule", *_PRUNING_OPTIONS], ("beam", "mbr_beam")),
    **dict.fromkeys(["length_rule", "coverage"], ("beam", "diverse", "mbr_beam", "exact")),
    **dict.fromkeys(["top_k", "top_p", "seed"], ("sample", "mbr", "mbr_beam")),
    **dict.fromkeys(["groups", "diversity"], ("diverse",)),
    **dict.fromkeys(["mbr_samples", "utility"], ("mbr", "mbr_beam")),
    "budget": ("exact",),
}
DEFAULT_OPTIONS = Options()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scoring(PluginConfig):
    metrics: tuple[str, ...] = declare_setting(
        (),
        "Additional metrics: meteor, chair, image_text, unsupported or FILE.py:NAME.",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sweep(Scoring):
    """A search at several widths and alphas, scored on one split."""

    split: str = declare_setting("test", "The split to decode.", choices=SPLITS)
    beam_sizes: tuple[int, ...] = declare_setting(
        (1, 2, 3, 5, 10, 20, 50), "Beam widths, or sample counts.", 1, MAX_WIDTH
    )
    alphas: tuple[float, ...] = declare_setting(
        (0.0, 0.6, 0.7), "Length normalization strengths.", 0, 10
    )
    exact: bool = declare_setting(False, "Add exact search, as the row of infinite width.")
    count: int = declare_setting(
        0, "Captions kept per image. 0 is all for sampling and diverse beams, else 1.", 0, MAX_WIDTH
    )
