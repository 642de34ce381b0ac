import dataclasses
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy import special

from captioner import checkpoints
from captioner.config import Options
from captioner.errors import InputError
from captioner.evaluation.decoder import Decoder, search_batch
from captioner.evaluation.multi_width import predict_widths
from captioner.evaluation.predict import choose_batch_size, map_in_batches, predict
from captioner.models.vocabulary import EOS, Vocabulary
from tests import bigram
from tests.tiny import make_random_model


@pytest.fixture(scope="module")
def trained_decoder(trained_stage):
    return Decoder.of(checkpoints.load(trained_stage))


@pytest.fixture(scope="module")
def scene_features(trained_decoder, scenes):
    return trained_decoder.load_features([scenes.parent / f"{index}.png" for index in range(23)])


@pytest.mark.parametrize("worker_count", [1, 2])
def test_progress_counts_completed_rather_than_dispatched_batches(worker_count, monkeypatch):
    class PendingArray(np.ndarray):
        is_ready = False

        def block_until_ready(self):
            self.is_ready = True

    def record_progress(results, *_, **__):
        for result in results:
            was_ready.append(result.is_ready)
            yield result

    was_ready, images = [], np.arange(6)
    monkeypatch.setattr("captioner.evaluation.predict.track_progress", record_progress)
    monkeypatch.setattr("captioner.runtime.sharding.get_worker_count", lambda: worker_count)
    outputs = map_in_batches(
        lambda x: np.array(x).view(PendingArray), lambda indices: (indices,), images, 2, ""
    )
    assert (outputs.tolist(), was_ready) == (images.tolist(), [True] * 3)


def build_decoder(model, **options):
    options = Options(**options)
    return Decoder.of(SimpleNamespace(model=model), options=options)


@pytest.mark.parametrize("strategy", ["beam", "sample"])
def test_results_do_not_depend_on_the_batch_size(trained_decoder, scene_features, strategy):
    decoder = trained_decoder.with_options(strategy=strategy)
    (expected,) = predict(decoder, scene_features, 3, [0.7], batch_size=1)
    (actual,) = predict(decoder, scene_features, 3, [0.7], batch_size=8)
    assert len(np.unique(expected.tokens, axis=0)) > 5
    np.testing.assert_array_equal(actual.tokens, expected.tokens)
    np.testing.assert_allclose(actual.log_probs, expected.log_probs, atol=1e-4)


def test_search_compiles_once_per_width(scene_features, trained_run):
    search_batch("float32").clear_cache()
    for stage in ("xe", "scst"):
        decoder = Decoder.of(checkpoints.load(trained_run / stage))
        for width in (1, 2):
            predict(decoder, scene_features, width, [0, 0.6, 0.7, 1], batch_size=8)
    assert search_batch("float32")._cache_size() == 2


@pytest.mark.slow
def test_temperatures_divide_the_logits_and_share_a_program():
    model, features = make_random_model(max_length=1, kind=bigram.KIND)
    weights = model.weights
    logits = features[:, 0] @ weights["image"] + weights["places"] + weights["words"][EOS]
    search_batch("float32").clear_cache()
    for temperature in (0.5, 2.0):
        decoder = build_decoder(
            model, strategy="sample", temperature=temperature, allow_unknown=True
        )
        (samples,) = predict(decoder, features, 1, [0])
        log_probs = special.log_softmax((logits + weights["bias"]) / temperature, axis=1)
        expected = np.take_along_axis(log_probs, samples.tokens[:, 0], axis=1)
        np.testing.assert_allclose(samples.log_probs, expected, atol=1e-4)
    assert search_batch("float32")._cache_size() == 1


@pytest.mark.slow
def test_using_replaces_or_preserves_the_temperature():
    model, features = make_random_model(kind=bigram.KIND)

    def get_log_probs(decoder):
        return predict(decoder, features, 1, [0])[0].log_probs

    tempered, default = build_decoder(model, temperature=0.5), build_decoder(model)
    assert not np.allclose(get_log_probs(tempered), get_log_probs(default))
    retempered = default.with_options(temperature=0.5).with_options(alpha=0.0)
    np.testing.assert_allclose(get_log_probs(retempered), get_log_probs(tempered))
    reset = tempered.with_options(temperature=1.0)
    np.testing.assert_allclose(get_log_probs(reset), get_log_probs(default))


@pytest.mark.parametrize("temperature", [0.0, -1.0, float("nan")])
def test_invalid_temperature_is_rejected(temperature):
    checkpoint = SimpleNamespace(model=make_random_model(kind=bigram.KIND)[0])
    with pytest.raises(InputError, match="--temperature must be"):
        Decoder.of(checkpoint, options=Options(temperature=temperature))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("logit_scale", "options"),
    [(3, {"no_repeat": 2}), (0.3, {"coverage": 0.2}), (3, {"rule": "keep_live"})],
)
def test_multi_width_search_matches_separate_searches(logit_scale, options):
    model, features = make_random_model(layers=1, images=60)
    model = model.with_weights(
        model.weights | {"norm.scale": logit_scale * model.weights["norm.scale"]}
    )
    decoder, widths = build_decoder(model, **options), [3, 9]
    results_by_width = predict_widths(decoder, features, widths, [0, 0.7])
    for width, results in zip(widths, results_by_width, strict=True):
        for actual, expected in zip(
            results, predict(decoder, features, width, [0, 0.7]), strict=True
        ):
            np.testing.assert_array_equal(actual.tokens, expected.tokens)
            np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)
    if "no_repeat" in options:
        assert (
            actual.expansions < expected.expansions
        ).any()  # the narrow beam proved some images optimal


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["transformer", "att2in"])
def test_exact_search_matches_an_exhaustive_beam(kind):
    model, features = make_random_model(kind=kind, layers=1, images=8, vocab=6, max_length=4)
    model = model.with_weights(
        jax.tree.map(lambda weight: weight / 2, model.weights)
    )  # higher entropy
    decoder = build_decoder(model, coverage=0.1, min_words=3)  # 4 words make 64 prefixes
    (actual,) = predict(decoder.with_options(strategy="exact", budget=64), features, 1, [1.0])
    (under_budget,) = predict(decoder.with_options(strategy="exact", budget=16), features, 1, [1.0])
    (expected,) = predict(decoder, features, 5 * 64, [1.0])
    assert actual.certified.all()
    assert not under_budget.certified.all()
    np.testing.assert_array_equal(actual.tokens, expected.tokens)
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)


def test_batch_size_scales_with_available_memory(trained_decoder, scene_features, monkeypatch):
    sizes, features = [], scene_features[np.zeros(2048, int)]
    for megabytes in (1, 2, 1000):
        monkeypatch.setenv("CAPTIONER_BATCH_MB", str(megabytes))
        sizes.append(choose_batch_size(trained_decoder.model, features, 4))
    assert 1 < 2 * sizes[0] <= sizes[1] < sizes[2] == 64


def test_ensemble_requires_a_shared_vocabulary(trained_stage):
    checkpoint = checkpoints.load(trained_stage)
    *words, second_last, last = checkpoint.vocabulary.words
    swapped = dataclasses.replace(checkpoint, vocabulary=Vocabulary((*words, last, second_last)))
    with pytest.raises(InputError, match="share one vocabulary"):
        Decoder.of(checkpoint, swapped)
