"""Every setting of a run. Each is also a flag, such as `--config.xe.epochs=8`."""

import dataclasses
import re
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from captioner.config import plugins
from captioner.config.data import SPLITS, Data
from captioner.config.search import MAX_WIDTH, Options, Scoring, Sweep
from captioner.config.stages import (
    OBJECTIVES,
    CrossEntropy,
    MinimumRisk,
    Preference,
    Ranking,
    SelfCritical,
    Stage,
)
from captioner.errors import InputError
from captioner.io.files import require_local_path
from captioner.settings import PluginConfig, check_values, declare_setting, flatten

__all__ = [
    "ENCODERS",
    "FROM_SCRATCH_DATA_FIELDS",
    "INFERENCE_FIELDS",
    "INFERENCE_PRECISIONS",
    "MAX_WIDTH",
    "MODEL_KINDS",
    "PRECISIONS",
    "PRETRAINED",
    "PRETRAINED_MODEL_FIELDS",
    "SPLITS",
    "STAGE_NAME_PATTERN",
    "Config",
    "CrossEntropy",
    "Data",
    "MinimumRisk",
    "Model",
    "Options",
    "Preference",
    "Ranking",
    "Scoring",
    "SelfCritical",
    "Stage",
    "Sweep",
    "load",
    "serialize_config",
    "validate_config",
]

STAGE_NAME_PATTERN = re.compile(r"[a-z][a-z0-9_-]*")

_PACKAGE = Path(__file__).parents[1]
PRECISIONS = ("auto", "float32", "bfloat16")
INFERENCE_PRECISIONS = (*PRECISIONS, "int8")
MODEL_KINDS = tuple(sorted(path.stem for path in _PACKAGE.glob("models/kinds/[!_]*.py")))
PRETRAINED = "pretrained"
PRETRAINED_MODEL_FIELDS = (
    "base",
    "revision",
    "prompt",
    "tile",
    "lora_rank",
    "preprocessing",
    "verbatim_captions",
)
"""The fields of `Model` that only a pretrained model uses."""
FROM_SCRATCH_DATA_FIELDS = ("encoder", "min_word_count")
"""The fields of `Data` that a pretrained model does not use."""
INFERENCE_FIELDS = ("prompt", "tile", "base", "max_length")
"""The settings of a pretrained model that inference may override. `base` may only change path."""
ENCODERS = {
    **{name: f"captioner.encoders.{name}:ENCODER" for name in ("siglip", "resnet", "patches")},
    "precomputed": "captioner.encoders.precomputed:encoder",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model(PluginConfig):
    kind: str = declare_setting(
        "transformer", f"The architecture: {', '.join(MODEL_KINDS)}, {PRETRAINED} or FILE.py:NAME."
    )
    layers: int = declare_setting(2, "Number of Transformer decoder layers. An LSTM has one.", 1)
    size: int = declare_setting(256, "Hidden size.", 1)
    heads: int = declare_setting(4, "Number of attention heads.", 1)
    feed_forward: int = declare_setting(1024, "Hidden size of each feed-forward block.", 1)
    encoder_layers: int = declare_setting(
        0, "Number of Transformer encoder layers. For m2, 0 means model.layers."
    )
    memory_slots: int = declare_setting(
        40, "Number of learned keys and values per m2 encoder layer.", 1
    )
    attention_penalty: float = declare_setting(
        0.02, "Weight of show_attend_tell's doubly stochastic attention penalty."
    )
    place_weight: float = declare_setting(0.1, "Weight of hard attention's REINFORCE term.")
    place_entropy: float = declare_setting(0.002, "Weight of hard attention's entropy bonus.")
    soft_share: float = declare_setting(
        0.5, "Fraction of images that a hard attention model trains on with soft attention.", 0, 1
    )
    base: str = declare_setting(
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        "The pretrained model: a Hugging Face repository or a local directory.",
    )
    revision: str = declare_setting(
        "", "Its commit hash. Empty means the latest when the run starts."
    )
    prompt: str = declare_setting("Describe the image in one short sentence.", "Its text prompt.")
    tile: int = declare_setting(0, "Its input resolution in pixels. 0 means the model's default.")
    lora_rank: int = declare_setting(
        16, "LoRA rank. 0 fine-tunes the entire language model.", 0, 4096
    )
    preprocessing: str = declare_setting(
        "",
        "Resampling filter and normalization, such as 'bicubic' or 'lanczos mean=0.4 std=0.2'. "
        "Empty reads the base model's preprocessor_config.json when the run starts.",
    )
    verbatim_captions: bool = declare_setting(
        True, "Keep newlines and long captions. False joins lines and truncates the longest 1%."
    )

    @property
    def is_pretrained(self) -> bool:
        return self.kind == PRETRAINED


@dataclasses.dataclass(frozen=True, init=False)
class Config:
    """Any keyword that is not a field is a stage: `Config(xe=CrossEntropy(epochs=3))`."""

    seed: int = declare_setting(
        1, "Seed of initialization, data order, dropout and sampling.", 0, 2**31 - 1
    )
    precision: str = declare_setting(
        "auto", "Matmul operand type. auto is bfloat16 where that is faster.", choices=PRECISIONS
    )
    data: Data = Data()  # noqa: RUF009
    model: Model = Model()
    stages: Mapping[str, Stage] = dataclasses.field(default_factory=dict, hash=False)
    """In training order. Unless it is passed, it starts with `xe` and `scst`."""
    validation: Options = Options(beam_size=1)  # noqa: RUF009
    """The decoding options that select each stage's best checkpoint."""
    sweep: Sweep = Sweep()  # noqa: RUF009
    """The final sweep. Its metrics' settings apply wherever the run uses those metrics."""

    def __init__(self, **arguments: Any):
        stages = dict(arguments.pop("stages", {"xe": CrossEntropy(), "scst": SelfCritical()}))
        for name, value in arguments.items():
            (vars(self) if name in _FIELD_NAMES else stages)[name] = value
        vars(self)["stages"] = stages

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("stages", ()):
            raise AttributeError(f"This config has no setting or stage {name}.")
        return self.stages[name]

    @property
    def enabled_stages(self) -> dict[str, Stage]:
        """The stages that have at least one epoch."""
        return {name: stage for name, stage in self.stages.items() if stage.epochs}

    def get_section(self, name: str, changes: Mapping[str, Any]) -> Any:
        """Returns the section to apply `changes` to: for a new stage, its objective's defaults."""
        if name in _FIELD_NAMES:
            return getattr(self, name)
        stage = self.stages.get(name)
        objective = changes.get("objective", stage.objective if stage else name)
        stage_type = OBJECTIVES.get(objective, Stage)
        if stage is None:
            stage = stage_type(objective=objective)
        elif objective != stage.objective and objective in OBJECTIVES:
            stage = stage.convert_to(stage_type)
        return dataclasses.replace(stage, epochs_if_few=0) if "epochs" in changes else stage


_FIELD_NAMES = {field.name for field in dataclasses.fields(Config)}
_PLUGIN_FIELDS = ("kind", "encoder", "objective", "select_by", "reward", "metrics", "utility")


def serialize_config(config: Config) -> dict[str, Any]:
    """Returns the flat settings to store. Plugin names omit their directory, so files may move."""

    def strip_directories(names: str | tuple) -> str | tuple:
        if isinstance(names, tuple):
            return tuple(map(plugins.strip_plugin_directory, names))
        return ",".join(map(plugins.strip_plugin_directory, names.split(",")))

    return {
        name: strip_directories(value) if name.rpartition(".")[2] in _PLUGIN_FIELDS else value
        for name, value in flatten(config).items()
    }


def validate_config(config: Config) -> None:
    """Raises `InputError` for an invalid setting, or an invalid combination of settings."""
    for name, stage in config.stages.items():
        if not isinstance(stage, Stage):
            raise InputError(f"There is no setting {name}, and {stage!r:.60} is not a Stage.")
        if not STAGE_NAME_PATTERN.fullmatch(name) or name in ("report", "tensorboard"):
            raise InputError(
                f"A stage cannot be called {name!r}: expected a lowercase identifier other than "
                "report and tensorboard."
            )
    check_values(config, "--config.")
    for path in (config.data.annotations, config.data.images):
        require_local_path(path)
    if not config.data.annotations and not config.data.scenes:
        raise InputError("This config needs data: add --config.data.annotations=FILE.")
    if config.model.size % config.model.heads:
        raise InputError(
            f"--config.model.size={config.model.size} must be a multiple of "
            f"--config.model.heads={config.model.heads}."
        )
    _check_model_settings(config)
    stage_widths = [stage.select_beam_size for stage in config.enabled_stages.values()]
    config.validation.check([config.validation.beam_size, *filter(None, stage_widths)])
    for name, stage in config.enabled_stages.items():
        stage.check(f"--config.{name}.")
    if not config.enabled_stages:
        flags = " and ".join(f"--config.{name}.epochs" for name in config.stages)
        raise InputError(f"There is nothing to train: {flags} are 0.")


def _check_model_settings(config: Config) -> None:
    """Rejects a non-default setting that `config.model.kind` would ignore."""
    values, defaults = flatten(config.model), flatten(Model())
    changed = [name for name in defaults if name != "kind" and values[name] != defaults[name]]
    if not config.model.is_pretrained:
        if ignored := [name for name in changed if name in PRETRAINED_MODEL_FIELDS]:
            raise InputError(f"--config.model.{ignored[0]} needs --config=pretrained.")
        return
    ignored = [f"model.{name}" for name in changed if name not in PRETRAINED_MODEL_FIELDS]
    ignored += [
        f"data.{name}"
        for name in FROM_SCRATCH_DATA_FIELDS
        if getattr(config.data, name) != getattr(Data, name)
    ]
    if ignored:
        raise InputError(f"A pretrained model has no --config.{ignored[0]}: try --config=small.")


def load(name: str) -> Config:
    """Returns the variable `config` of the Python file `name`, or of the packaged config `name`."""
    # A wheel has the configs inside the package, and a checkout has them beside it.
    directory = next(filter(Path.is_dir, [_PACKAGE / "configs", _PACKAGE.parent / "configs"]))
    packaged = {path.stem: path for path in sorted(directory.glob("*.py"))}
    path = packaged.get(name, Path(name))
    if not path.is_file():
        raise InputError(f"--config={name} is neither a file nor one of {', '.join(packaged)}.")
    try:
        config = runpy.run_path(str(path.absolute())).get("config")
    except Exception as error:
        raise InputError(
            f"Cannot load {path}: {plugins.format_plugin_error(error, path)}"
        ) from error
    if not isinstance(config, Config):
        raise InputError(f"{path} must set `config` to a captioner.config.Config.")
    return config
