"""A complete run: loads the data, trains each stage, and sweeps the results."""

import dataclasses
import functools
from pathlib import Path

from captioner import checkpoints, runtime
from captioner.checkpoints import Checkpoint, PluginFiles
from captioner.config import Config, plugins
from captioner.config.stages import LOSS, OBJECTIVES, OnCandidates
from captioner.data.dataset import Split
from captioner.evaluation.evaluated_models import exclude_digest_images
from captioner.io.console import log_info
from captioner.io.files import require_local_path, write_json
from captioner.metrics import Corpus
from captioner.metrics.scorer import Scorer
from captioner.models.device_features import move_to_device
from captioner.models.factory import get_feature_cache
from captioner.models.interface import CaptionModel, LazyFeatures
from captioner.runtime import sharding
from captioner.storage.cells import Row
from captioner.training import initialization, resolution, run_manifest, stage_graph
from captioner.training.final_sweep import sweep_stages
from captioner.training.loop import train_stage
from captioner.training.objective import StageContext
from captioner.training.precompilation import TrainStepBuilder
from captioner.training.requirements import check_metrics
from captioner.training.train_step import TrainStep
from captioner.training.validation import Validator, format_score


def train(
    config: Config,
    run_directory: str | Path,
    init_from: Checkpoint | str | Path | None = None,
    code: PluginFiles = (),
) -> list[Row]:
    """Trains or resumes in `run_directory`, and returns the rows of the final sweep.

    `code` lists plugin files that `init_from` needs and `config` does not name.
    """
    run_directory = require_local_path(run_directory)
    runtime.configure_jax()
    code = [*plugins.get_plugin_files(config.model.kind, config.data.encoder), *code]
    origin = init_from or None
    if isinstance(origin, str | Path):
        origin = checkpoints.load(origin, code)
    config = resolution.resolve_config(config, run_directory, origin.config if origin else None)
    finished = run_manifest.list_finished_stages(run_directory)
    parents = stage_graph.sort_stages(config, finished)

    dataset = run_manifest.open_run_dataset(run_directory, config)
    cache = get_feature_cache(config)
    splits = dataset.load(list(dict.fromkeys(["train", "val", config.sweep.split])), cache)
    config = resolution.adapt_config_to_data(config, parents, splits["train"].references)
    initial = initialization.make_initial_checkpoint(config, splits["train"], origin)
    usable_splits = {
        name: exclude_digest_images([initial.history], splits[name], name) for name in splits
    }
    unfinished = {
        name: stage for name, stage in config.enabled_stages.items() if name not in finished
    }
    check_metrics(config, unfinished, usable_splits)
    scorers = _make_validation_scorers(config, splits["train"], usable_splits["val"])

    for name in [checkpoints.SELECTION_FILE_NAME, *["split.json"] * bool(dataset.drawn_splits)]:
        run_manifest.check_overwritable(run_directory / name)
    with run_manifest.acquire_workdir(run_directory, config, finished, splits, origin):
        unstarted = {
            name: config.stages[name] for name in parents if not (run_directory / name).exists()
        }
        if len(unstarted) == len(parents):
            checkpoints.check_writable(run_directory)
        if dataset.drawn_splits and sharding.is_primary_host():
            write_json(run_directory / "split.json", dataset.build_split_manifest())
            log_info(f"{run_directory / 'split.json'} records the split.")
        _log_data_summary(splits["train"], initial)
        features = {name: cache.load_features(split.paths) for name, split in usable_splits.items()}
        train_features = move_to_device(features["train"])
        validation_features = move_to_device(features["val"])

        @functools.cache
        def load_best(name: str) -> Checkpoint:
            """Returns a stage's best checkpoint with the current config, as data may have moved."""
            if not name:
                return initialization.initialize_params(initial, features["train"])
            stored = checkpoints.load(run_directory / name, code)
            return dataclasses.replace(stored, config=config, history=initial.history, stage=name)

        def make_context(name: str, model: CaptionModel) -> StageContext:
            stage = config.stages[name]
            return StageContext(
                stage, model, splits["train"], train_features, config.sweep.plugin_settings
            )

        def build_train_step(name: str, model: CaptionModel) -> TrainStep:
            return _build_train_step(name, make_context(name, model), config.seed)

        for name, stage in unstarted.items():
            if stage.objective not in OBJECTIVES:
                example = load_best("")
                _trace_plugin_objective(name, make_context(name, example.model), example)

        builder = TrainStepBuilder(build_train_step, unstarted)
        for name, parent in parents.items():
            checkpoint = dataclasses.replace(load_best(parent), step=0)
            validator = _make_validator(config, scorers[name], validation_features)
            train_step = builder.get_train_step(name, checkpoint.model)
            precompile = functools.partial(builder.precompile_remaining, checkpoint)
            train_stage(name, checkpoint, train_step, validator, run_directory, code, precompile)
            _log_best_checkpoint(load_best(name), scorers[name])
        stage_names = dict.fromkeys([*finished, *parents])
        models = {str(run_directory / name): [load_best(name)] for name in stage_names}
        return sweep_stages(run_directory, config, models, splits, scorers[list(parents)[-1]])


def _build_train_step(name: str, context: StageContext, seed: int) -> TrainStep:
    return TrainStep(name, context, stage_graph.load_objective(context.stage)(context), seed)


def _trace_plugin_objective(name: str, context: StageContext, example: Checkpoint) -> None:
    """Raises any error in the plugin's code now, rather than after the stages before it."""
    if isinstance(context.stage, OnCandidates):  # offline rollouts would be generated first
        context = context._replace(stage=dataclasses.replace(context.stage, fresh=True))
    _build_train_step(name, context, seed=0).trace_step(context.model, example.weights)


def _make_validation_scorers(
    config: Config, train_split: Split, validation_split: Split
) -> dict[str, Scorer]:
    """Returns a scorer for each stage, whose first metric ranks its captions. The loss cannot rank
    beam widths, so a stage that selects by it gets the default metric for the caption length."""
    corpus = Corpus(validation_split.ids, validation_split.references, validation_split.paths)
    default_metric = "rouge_l" if resolution.has_long_captions(train_split.references) else "cider"
    scorers = {}
    for name, stage in config.enabled_stages.items():
        metric = default_metric if stage.select_by == LOSS else stage.select_by
        scorers[name] = Scorer(corpus, [metric, "cider"], config.sweep.plugin_settings)
    return scorers


def _make_validator(config: Config, scorer: Scorer, features: LazyFeatures) -> Validator:
    """Every stage gets the same batch size, so that they share one compiled loss."""
    sizes = [-(-stage.batch_size // stage.accumulate) for stage in config.enabled_stages.values()]
    return Validator(scorer, features, batch_size=min(sizes))


def _log_data_summary(train_split: Split, initial: Checkpoint) -> None:
    is_pretrained = initial.config.model.is_pretrained
    vocabulary = "subword" if is_pretrained else f"{len(initial.vocabulary):,}-word"
    caption_count = sum(map(len, train_split.references))
    log_info(
        f"{len(train_split.ids):,} training images with {caption_count:,} captions; "
        f"{vocabulary} vocabulary; up to {initial.max_length - 1} tokens in a caption."
    )


def _log_best_checkpoint(best: Checkpoint, scorer: Scorer) -> None:
    title = best.stage.upper()
    if not best.step or best.score is None:
        log_info(
            f"{title} never beat its starting weights on validation, so step 0 is its best "
            f"checkpoint. A lower --config.{best.stage}.learning_rate may help."
        )
        return
    selects_by_loss = best.config.stages[best.stage].select_by == LOSS
    column, sign = (LOSS, -1) if selects_by_loss else (scorer.column, scorer.sign)
    score = format_score(column, sign * best.score)
    log_info(f"{title}: best at step {best.step:,}, with validation {score}.")
