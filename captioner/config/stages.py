"""Training stage configs: the settings of every stage, and those of each built-in objective."""

import dataclasses

from captioner.config.search import MAX_WIDTH
from captioner.errors import InputError
from captioner.settings import PluginConfig, declare_setting, override

AUTO = "auto"
"""A default that depends on the data or on other settings. A started stage keeps its value."""
LOSS = "loss"
"""The `select_by` that means validation cross-entropy."""

_OBJECTIVE_HELP = "The loss to minimize: a built-in objective, or FILE.py:NAME."
_SELECT_BEAM_SIZE_HELP = "Beam width for validation. 0 means validation.beam_size."
_EPOCHS_HELP = "Number of epochs. 0 skips the stage."
_LEARNING_RATE_HELP = "Peak learning rate of AdamW."
_SAMPLES_HELP = "Number of candidate captions per image."
_CANDIDATES_HELP = "Decoding strategy that generates the candidates."
_CANDIDATES_CHOICES = ("samples", "beams", "diverse")
_ALPHA_HELP = "Length normalization exponent, for candidate beams and for their scores."
_XE_WEIGHT_HELP = "Weight of the per-token cross-entropy on one random reference."


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stage(PluginConfig):
    objective: str = declare_setting("", _OBJECTIVE_HELP)
    start_from: str = declare_setting(
        "", "The stage whose best checkpoint initializes this one. Empty means the first stage."
    )
    select_by: str = declare_setting(
        AUTO,
        "Validation metric that selects the best checkpoint, or loss. "
        "auto is cider or, for long captions, loss in XE and rouge_l in other stages.",
    )
    select_beam_size: int = declare_setting(0, _SELECT_BEAM_SIZE_HELP, 0, MAX_WIDTH)
    epochs: int = declare_setting(8, _EPOCHS_HELP)
    few_images: int = declare_setting(
        1500, "epochs_if_few applies below this number of training images."
    )
    epochs_if_few: int = declare_setting(
        0, "Number of epochs on a small training set. 0, or a flag for epochs, disables it."
    )
    batch_size: int = declare_setting(32, "Number of images per step.", 1)
    accumulate: int = declare_setting(1, "Number of microbatches for gradient accumulation.", 1)
    learning_rate: float = declare_setting(1.5e-4, _LEARNING_RATE_HELP)
    warmup: float = declare_setting(
        0.0, "Fraction of the steps with linear learning rate warm-up.", 0, 0.9
    )
    decay: str = declare_setting(
        "cosine", "Learning rate decay.", choices=("cosine", "step", "inverse_sqrt", "none")
    )
    decay_rate: float = declare_setting(0.8, "Learning rate multiplier of step decay.", 0, 1)
    decay_every: int = declare_setting(3, "Period of step decay, in epochs.", 1)
    weight_decay: float = declare_setting(0.0, "AdamW weight decay, on projections and embeddings.")
    clip_norm: float = declare_setting(1.0, "Global gradient-norm clipping threshold.", 1e-6)
    blend: float = declare_setting(
        0.0, "Weight of the initial parameters when averaged with the final ones.", 0, 1
    )
    save_every: int = declare_setting(
        500, "Checkpoint interval in steps. Each epoch also saves one.", 1
    )
    keep_every: int = declare_setting(
        0, "Never delete the checkpoint of every Nth epoch. 0 disables it."
    )

    def check(self, prefix: str) -> None:
        """Raises `InputError` for contradictory settings. `prefix` starts the stage's flags."""

    def convert_to[Target: Stage](self, stage_type: type[Target]) -> Target:
        """Returns a `stage_type` with this stage's values for the fields that both have."""
        field_names = {field.name for field in dataclasses.fields(stage_type)} - {"plugin_settings"}
        common_values = {name: value for name, value in vars(self).items() if name in field_names}
        return override(stage_type(), common_values | dict(self.plugin_settings))


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnReferences(Stage):
    """A stage that trains on the reference captions."""

    dropout: float = declare_setting(0.2, "Dropout rate in the model.", 0, 0.99)
    feature_dropout: float = declare_setting(0.4, "Dropout rate on the image features.", 0, 0.99)
    sampling_max: float = declare_setting(
        0.0, "Maximum probability of scheduled sampling. 0 disables it.", 0, 1
    )
    sampling_step: float = declare_setting(
        0.05, "Increment of that probability, which starts at 0.", 0, 1
    )
    sampling_every: int = declare_setting(5, "Number of epochs between increments.", 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CrossEntropy(OnReferences):
    """Cross-entropy training: next-token prediction on the references."""

    objective: str = declare_setting("xe", _OBJECTIVE_HELP)
    learning_rate: float = declare_setting(1.5e-3, _LEARNING_RATE_HELP)
    label_smoothing: float = declare_setting(0.1, "Target probability mass that is uniform.", 0, 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnCandidates(Stage):
    """A stage that trains on the model's generated captions and their rewards."""

    samples: int = declare_setting(5, _SAMPLES_HELP, 1, MAX_WIDTH)
    candidates: str = declare_setting("samples", _CANDIDATES_HELP, choices=_CANDIDATES_CHOICES)
    diversity: float = declare_setting(
        0.5, "Diverse beam penalty, with one group per candidate.", 1e-6
    )
    alpha: float = declare_setting(0.0, _ALPHA_HELP, 0, 10)
    fresh: bool = declare_setting(
        True, "Generate candidates at every step. If false, once, with the initial parameters."
    )
    updates: int = declare_setting(1, "Number of optimizer updates per batch of candidates.", 1)
    dropout: float = declare_setting(0.0, "Dropout rate in the loss. Generation has none.", 0, 0.99)
    feature_dropout: float = declare_setting(
        0.0, "Image feature dropout rate in the loss.", 0, 0.99
    )
    xe_weight: float = declare_setting(0.0, _XE_WEIGHT_HELP)
    kl_weight: float = declare_setting(
        0.0, "Weight of the per-token KL divergence to the initial policy."
    )
    entropy_weight: float = declare_setting(0.0, "Weight of the per-token entropy bonus.")
    base_reward: str = declare_setting(
        AUTO,
        "Main reward term, from 0 to 10. auto is cider or, for long captions, rouge_l.",
        choices=(AUTO, "cider", "rouge_l"),
    )
    cider_weight: float = declare_setting(1.0, "Weight of base_reward in the reward.")
    bleu_weight: float = declare_setting(0.0, "Weight of smoothed sentence BLEU-4 in the reward.")
    reward: str = declare_setting("", "Comma-separated metrics to add, by name or as FILE.py:NAME.")
    reward_weights: tuple[float, ...] = declare_setting(
        (1.0,), "Their weights: one, or one per metric."
    )
    reward_eos: bool = declare_setting(True, "Whether EOS counts as a word in CIDEr-D and BLEU-4.")

    @property
    def reward_metrics(self) -> list[str]:
        return [name.strip() for name in self.reward.split(",") if name.strip()]

    @property
    def on_policy(self) -> bool:
        """Whether each update's candidates come from the parameters that it changes."""
        return self.fresh and self.updates == 1

    @property
    def needs_greedy(self) -> bool:
        """Whether each step also decodes the greedy caption and computes its reward."""
        return False

    @property
    def loss_includes_kl(self) -> bool:
        """Whether the objective applies `kl_weight` itself."""
        return False

    def check(self, prefix: str) -> None:
        if not (self.cider_weight or self.bleu_weight or self.reward_metrics):
            raise InputError(
                f"The stage has no reward: {prefix}cider_weight and {prefix}bleu_weight are 0, "
                f"and {prefix}reward is empty."
            )
        if len(self.reward_weights) not in (1, len(self.reward_metrics)):
            raise InputError(
                f"{prefix}reward_weights has {len(self.reward_weights)} values: expected 1, or "
                f"one for each of the {len(self.reward_metrics)} metrics in {prefix}reward."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class SelfCritical(OnCandidates):
    """Policy gradient training: self-critical sequence training, or GRPO."""

    objective: str = declare_setting("scst", _OBJECTIVE_HELP)
    baseline: str = declare_setting(
        "leave_one_out",
        "Baseline that is subtracted from each reward.",
        choices=("leave_one_out", "greedy", "mean"),
    )
    standardise: bool = declare_setting(
        False, "Divide advantages by the standard deviation of the image's rewards."
    )
    loss_type: str = declare_setting(
        AUTO,
        "reinforce sums over a caption's tokens; grpo averages over them. "
        "auto is grpo with standardise, and otherwise reinforce.",
        choices=(AUTO, "reinforce", "grpo"),
    )
    clip: float = declare_setting(0.2, "PPO clipping range of a token's probability ratio.", 1e-6)

    @property
    def needs_greedy(self) -> bool:
        return self.baseline == "greedy"

    @property
    def is_grpo(self) -> bool:
        return self.standardise if self.loss_type == AUTO else self.loss_type == "grpo"

    @property
    def loss_includes_kl(self) -> bool:
        return self.is_grpo

    def check(self, prefix: str) -> None:
        super().check(prefix)
        if self.baseline != "greedy" and self.samples < 2:
            raise InputError(f"The {self.baseline} baseline needs {prefix}samples of at least 2.")
        if self.standardise and self.is_grpo and self.samples < 2:
            raise InputError(f"{prefix}standardise needs {prefix}samples of at least 2.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Contrastive(OnCandidates):
    """A stage that compares an image's beams, and is therefore validated with beam search."""

    select_beam_size: int = declare_setting(5, _SELECT_BEAM_SIZE_HELP, 0, MAX_WIDTH)
    epochs: int = declare_setting(4, _EPOCHS_HELP)
    samples: int = declare_setting(5, _SAMPLES_HELP, 2, MAX_WIDTH)
    candidates: str = declare_setting("beams", _CANDIDATES_HELP, choices=_CANDIDATES_CHOICES)
    alpha: float = declare_setting(0.7, _ALPHA_HELP, 0, 10)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ranking(_Contrastive):
    """Pairwise ranking: trains the model to score its candidates in the order of their rewards."""

    objective: str = declare_setting("rank", _OBJECTIVE_HELP)
    learning_rate: float = declare_setting(3e-4, _LEARNING_RATE_HELP)
    samples: int = declare_setting(12, _SAMPLES_HELP, 2, MAX_WIDTH)
    xe_weight: float = declare_setting(0.1, _XE_WEIGHT_HELP)
    form: str = declare_setting(
        "logistic", "Pairwise loss function.", choices=("logistic", "hinge")
    )
    length_rule: str = declare_setting(
        "gnmt", "Length normalization of the ranked scores.", choices=("gnmt", "power")
    )
    sharpness: float = declare_setting(2.0, "Multiplier of score differences in the logistic loss.")
    margin: float = declare_setting(0.001, "Margin of the hinge loss, per unit of rank difference.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class MinimumRisk(_Contrastive):
    """Minimum risk training: maximizes the expected reward over an n-best list."""

    objective: str = declare_setting("mrt", _OBJECTIVE_HELP)
    sharpness: float = declare_setting(1.0, "Exponent of the candidates' probabilities.", 1e-6)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preference(_Contrastive):
    """Direct preference optimization, with each image's highest-reward candidate as chosen."""

    objective: str = declare_setting("dpo", _OBJECTIVE_HELP)
    beta: float = declare_setting(1.0, "DPO beta: higher stays closer to the initial policy.", 1e-6)


OBJECTIVES: dict[str, type[Stage]] = {
    "xe": CrossEntropy,
    "scst": SelfCritical,
    "rank": Ranking,
    "mrt": MinimumRisk,
    "dpo": Preference,
}
"""The stage type of each module in `captioner/training/objectives`."""
