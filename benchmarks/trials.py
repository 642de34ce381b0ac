"""captioner's trial for each job. They call the same functions as the commands do."""

import dataclasses
import functools
import shutil
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import interchange, synthetic
from benchmarks.harness import Trial
from benchmarks.interchange import Weights
from benchmarks.workload import LEARNING_RATE, MAX_LENGTH, STAGES, Caption, Workload
from captioner import checkpoints, runtime
from captioner.checkpoints import Checkpoint
from captioner.config import Config, Model
from captioner.data.dataset import Split
from captioner.encoders import siglip
from captioner.encoders.cache import FeatureCache, Features
from captioner.evaluation.decoder import Decoder
from captioner.evaluation.multi_width import predict_widths
from captioner.evaluation.options import Options
from captioner.evaluation.predict import predict
from captioner.models.device_features import move_to_device
from captioner.models.interface import LazyFeatures
from captioner.models.vocabulary import Vocabulary
from captioner.runtime import sharding
from captioner.runtime.compiler import jit_by_precision
from captioner.runtime.precision import mixed_precision_einsum, resolve_precision
from captioner.training.loop import average_metrics, group_steps
from captioner.training.objective import StageContext
from captioner.training.reward import make_device_reward
from captioner.training.stage_graph import load_objective
from captioner.training.train_step import TrainStep
from decoding import Hypotheses


def make_decode_trial(workload: Workload, width: int, precision: str) -> Trial:
    """Times features on the device, as the peers have them, to tokens on the host. The output is
    the number of decoding steps."""
    runtime.tune()
    decoder = _make_fixed_length_decoder(workload, precision)
    features = move_to_device(_wrap_features(synthetic.generate_features(workload.batch)))
    alphas = [Options().alpha]
    return Trial(lambda: _check_lengths(workload, predict(decoder, features, width, alphas)))


def make_scaling_trial(workload: Workload, width: int, vocab: int, images: int) -> Trial:
    workload = dataclasses.replace(workload, decoder_vocab=vocab, batch=images)
    return make_decode_trial(workload, width, "auto")


def make_sweep_trial(workload: Workload, precision: str, images: int) -> Trial:
    runtime.tune()
    decoder = _make_fixed_length_decoder(workload, precision)
    features = _wrap_features(synthetic.generate_features(images))

    def run_sweep() -> np.ndarray:
        cells = _search_grid(decoder, features, workload.widths, workload.alphas)
        return _check_lengths(workload, cells)

    return Trial(run_sweep, scale=workload.sweep_images / images)


def make_trained_search_trial(
    workload: Workload,
    directory: Path,
    widths: Sequence[int],
    alphas: Sequence[float],
    precision: str,
) -> Trial:
    """Times both stages' searches. The output is the caption hashes of each width and alpha."""
    runtime.tune()
    features = _wrap_features(np.load(directory / "features.npy"))
    decoders = []
    for stage_name in STAGES:
        weights, _ = interchange.load_stage(directory, stage_name)
        decoders.append(Decoder.of(_load_trained_checkpoint(workload, weights, precision)))

    def run_searches() -> list[list[int]]:
        return [
            list(map(interchange.hash_caption, hypotheses.tokens[:, 0].tolist()))
            for decoder in decoders
            for hypotheses in _search_grid(decoder, features, widths, alphas)
        ]

    return Trial(run_searches)


def _search_grid(
    decoder: Decoder, features: LazyFeatures, widths: Sequence[int], alphas: Sequence[float]
) -> list[Hypotheses]:
    """Returns the hypotheses of each width and alpha, decoded as `captioner eval sweep` does."""
    by_width = predict_widths(decoder, features, widths, alphas)
    return [hypotheses for by_alpha in by_width for hypotheses in by_alpha]


class TrainStepRunner:
    """Runs a stage's training steps without the loop's logging and checkpointing."""

    def __init__(self, context: StageContext):
        context = context._replace(features=move_to_device(context.features))
        functions = load_objective(context.stage)(context)
        self._train_step = TrainStep("benchmark", context, functions, run_seed=0)
        self.item_count, self.steps_per_epoch = (
            functions.item_count,
            self._train_step.steps_per_epoch,
        )
        state = self._train_step.init_state(context.model.weights)
        self.state = sharding.replicate_tree(jax.tree.map(np.array, state))
        self._model = sharding.replicate_tree(context.model)
        self._pipeline, self._next_step = self._train_step.make_input_pipeline(self._model), 1

    def run_steps(self, step_count: int) -> dict[str, float]:
        """Returns the mean metrics of the next `step_count` steps."""
        steps = range(self._next_step, self._next_step + step_count)
        dispatches = group_steps(steps, self._train_step.steps_per_dispatch, lambda step: False)
        self._next_step, results = steps.stop, []
        for dispatch, inputs in zip(dispatches, self._pipeline.prefetch(dispatches), strict=True):
            self.state, metrics = self._train_step(self.state, self._model, inputs)
            results.append((metrics, len(dispatch)))
        return average_metrics(results)[0]


def make_train_trial(workload: Workload, stage_name: str, precision: str) -> Trial:
    """Times `workload.timed_steps` steps, scaled to one. The output is the XE loss, or SCST's mean
    sample length.

    An image with long captions fills two packed XE rows, so a step covers fewer images than the
    peer's step. The scale corrects for that.
    """
    runtime.tune()
    checkpoint = _init_checkpoint(workload.trainee, workload.trainee_vocab, MAX_LENGTH, precision)
    weights = jax.tree.map(np.array, checkpoint.weights)
    suffixes = "output.kernel", "contract.kernel", "summary_norm.scale"
    residual_weights = [weight for path, weight in weights.items() if path.endswith(suffixes)]
    synthetic.calibrate_sample_lengths(
        weights["embedding"], weights["places"], weights["bias"], residual_weights
    )
    checkpoint = dataclasses.replace(checkpoint, weights=weights)
    runner = TrainStepRunner(_make_synthetic_context(workload, checkpoint, stage_name))
    metric = "loss" if stage_name == "xe" else "length"
    return Trial(
        lambda: runner.run_steps(workload.timed_steps)[metric],
        scale=runner.item_count / workload.training_images / workload.timed_steps,
    )


def make_trained_scst_trial(workload: Workload, directory: Path, precision: str) -> Trial:
    """Times one epoch of the images in `directory`. The output is the mean reward and length."""
    runtime.tune()
    weights, features, references = interchange.load_policy(directory)
    checkpoint = _load_trained_checkpoint(workload, weights, precision)
    runner = TrainStepRunner(
        _make_stage_context(workload, checkpoint, "scst", features, references)
    )

    def run_epoch() -> list[float]:
        metrics = runner.run_steps(runner.steps_per_epoch)
        return [metrics["reward"] / 10, metrics["length"]]

    return Trial(run_epoch)


def make_reward_trial(workload: Workload) -> Trial:
    """Times SCST's reward as a separate program, from device tokens to host rewards."""
    runtime.tune()
    checkpoint = _init_checkpoint(workload.trainee, workload.trainee_vocab, MAX_LENGTH, "float32")
    tokens, lengths = synthetic.pad_captions(synthetic.generate_samples(workload))
    samples = Hypotheses._make([None] * len(Hypotheses._fields))
    samples = samples._replace(tokens=tokens, lengths=lengths, finished=lengths > 0)
    reward_fn = make_device_reward(_make_synthetic_context(workload, checkpoint, "scst"))
    arguments = sharding.replicate_tree((reward_fn, np.arange(workload.batch), samples))
    program = jax.jit(lambda function, *inputs: function(*inputs))
    return Trial(lambda: np.asarray(program(*arguments)))


def make_encode_trial(workload: Workload, image_paths: Sequence[Path], precision: str) -> Trial:
    """Times validating, hashing, decoding and encoding the files into an empty feature cache. The
    encoder's weights are loaded once."""
    runtime.tune()
    encoder = dataclasses.replace(siglip.ENCODER, load=functools.cache(siglip.ENCODER.load))

    def encode_images() -> np.ndarray:
        cache = FeatureCache(encoder, resolve_precision(precision))
        shutil.rmtree(cache.directory, ignore_errors=True)
        assert not cache.find_unreadable_images(image_paths)
        return cache.load_features(image_paths)[:]

    return Trial(encode_images)


def make_matmul_trial(workload: Workload, precision: str) -> Trial:
    """Times one large matmul, which sets the roofline for the other jobs."""
    runtime.tune()
    matrix = jnp.ones((workload.matrix_side, workload.matrix_side), precision)
    get_program = jit_by_precision(
        lambda left, right: mixed_precision_einsum("ri,io->ro", left, right, precision)
    )
    program = get_program(precision)
    return Trial(lambda: program(matrix, matrix).block_until_ready())


def _init_checkpoint(model: Model, vocab_size: int, max_length: int, precision: str) -> Checkpoint:
    checkpoint = Checkpoint(
        config=Config(model=model, precision=precision),
        vocabulary=Vocabulary(tuple(synthetic.make_vocabulary(vocab_size))),
        max_length=max_length,
        weights={},
    )
    weights = checkpoint.model.architecture.init_params(0, synthetic.generate_features(32))
    return dataclasses.replace(checkpoint, weights=jax.block_until_ready(weights))


def _make_fixed_length_decoder(workload: Workload, precision: str) -> Decoder:
    length = workload.steps
    checkpoint = _init_checkpoint(workload.decoder, workload.decoder_vocab, length, precision)
    return Decoder.of(checkpoint, options=Options(min_words=length - 1))


def _load_trained_checkpoint(workload: Workload, weights: Weights, precision: str) -> Checkpoint:
    checkpoint = checkpoints.load(Path(workload.checkpoint, "xe"))
    config = Config(model=checkpoint.config.model, data=checkpoint.config.data, precision=precision)
    return dataclasses.replace(checkpoint, config=config, weights=weights)


def _wrap_features(array: np.ndarray) -> Features:
    return Features(array, np.arange(len(array)))


def _make_synthetic_context(
    workload: Workload, checkpoint: Checkpoint, stage_name: str
) -> StageContext:
    features = synthetic.generate_features(workload.training_images)
    references = synthetic.generate_references(workload)
    return _make_stage_context(workload, checkpoint, stage_name, features, references)


def _make_stage_context(
    workload: Workload,
    checkpoint: Checkpoint,
    stage_name: str,
    features: np.ndarray,
    references: list[list[Caption]],
) -> StageContext:
    texts = [list(map(checkpoint.vocabulary.decode, captions)) for captions in references]
    split = Split.from_columns(list(range(len(texts))), [], texts, [])
    stage = dataclasses.replace(
        checkpoint.config.stages[stage_name],
        batch_size=workload.batch,
        learning_rate=LEARNING_RATE,
        epochs=1000,
    )
    return StageContext(stage, checkpoint.model, split, _wrap_features(features))


def _check_lengths(workload: Workload, cells: Sequence[Hypotheses]) -> np.ndarray:
    """Asserts that every hypothesis has `workload.steps` tokens, and returns that length."""
    lengths = np.unique([hypotheses.lengths for hypotheses in cells])
    assert lengths.tolist() == [workload.steps]
    return lengths
