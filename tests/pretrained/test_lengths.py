"""Length limits in training and in decoding."""

import dataclasses
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import decoding
from captioner import checkpoints
from captioner.checkpoints.pretrained import override_inference_settings
from captioner.config import Model, Options
from captioner.evaluation import predict
from captioner.evaluation.decoder import Decoder
from captioner.evaluation.length_fit import fit_max_length
from captioner.models import caption_lengths
from captioner.models.interface import CaptionModel
from captioner.models.vocabulary import EOS, Vocabulary

VOCABULARY = Vocabulary(("<eos>", "<unk>", "a", "b"))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CountingModel(CaptionModel):
    """Ends after as many tokens as an image's one feature, or, if that is under 10, with
    probability 0.02 at any position. A beam then has a finished hypothesis before the best one."""

    max_length: int = dataclasses.field(default=4, metadata={"static": True})
    can_exceed_max_length: bool = dataclasses.field(default=True, metadata={"static": True})
    tokenizer = VOCABULARY
    get_feature_caches = with_weights = get_cumulative_attention = run_teacher_forcing = None

    def with_max_length(self, max_length):
        return CountingModel(max_length, can_exceed_max_length=False)

    def load_features(self, paths):
        return np.array([float(path.name) for path in paths], np.float32)

    def build_search_space(self, features):
        def step(target_lengths, tokens, position):
            is_last = (position + 1 == target_lengths)[..., None]
            ending, continuing = jnp.array([[0.98, 0, 0.01, 0.01], [0.02, 0, 0.97, 0.01]])
            is_early_eos = (target_lengths >= 10)[..., None] & (jnp.arange(4) == EOS)
            continuing = jnp.where(is_early_eos, 0, continuing)
            return jnp.log(jnp.where(is_last, ending, continuing)), target_lengths

        return decoding.SearchSpace(
            step=step, state=features, max_length=self.max_length, bos=EOS, eos=EOS
        )


def build_decoder(model, **options):
    return Decoder.of(SimpleNamespace(model=model), options=Options(**options))


TARGET_LENGTHS = np.array([2, 30, 4, 7, 3], np.float32)


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "width"), [("beam", 3), ("sample", 3), ("exact", 1)])
def test_growing_limit_matches_one_search_at_the_highest_limit(strategy, width):
    (actual,), (expected,) = (
        predict.predict(build_decoder(model, strategy=strategy), TARGET_LENGTHS, width, [0], 1)
        for model in (CountingModel(), CountingModel().with_max_length(80))
    )
    np.testing.assert_array_equal(actual.tokens, expected.tokens[..., : actual.tokens.shape[-1]])
    np.testing.assert_allclose(actual.log_probs, expected.log_probs, atol=1e-5)
    assert actual.finished.all()
    if strategy != "sample":
        np.testing.assert_array_equal(actual.lengths[:, 0], TARGET_LENGTHS)


@pytest.mark.slow
def test_only_images_that_reach_a_limit_are_searched_again(monkeypatch):
    searches, search_in_batches = [], predict._search_in_batches

    def record_search(*arguments):
        decoder, _, image_indices = arguments[-3:]
        searches.append((decoder.model.max_length, image_indices.tolist()))
        return search_in_batches(*arguments)

    monkeypatch.setattr(predict, "_search_in_batches", record_search)
    decoder = build_decoder(CountingModel())
    predict.predict(decoder, TARGET_LENGTHS, 3, [0])
    assert searches == [(4, [0, 1, 2, 3, 4]), (20, [1, 2, 3]), (40, [1])]

    references = [["a " * 39], ["a " * 200]]  # the second exceeds every limit
    assert fit_max_length(decoder, TARGET_LENGTHS, [3], 0, []).model.max_length == 30
    assert fit_max_length(decoder, TARGET_LENGTHS, [3], 0, references).model.max_length == 40


@pytest.mark.slow
def test_min_words_may_exceed_the_first_limit():
    decoder = build_decoder(CountingModel(), min_words=6)
    assert predict.caption(decoder, ["7"], beam_size=1) == [["a a a a a a"]]


def test_caption_reports_only_truncated_images(capsys):
    decoder = build_decoder(CountingModel().with_max_length(4))
    captions = predict.caption(decoder, [Path("x/3"), Path("x/9")], beam_size=1)
    assert captions == [["a a"], ["a a a a"]]
    assert "max_length=4 tokens, before EOS: 1.\n  x/9\n" in capsys.readouterr().err


@pytest.mark.parametrize(("max_length", "expected"), [(0, [48, 240, 480, 960]), (48, [48])])
def test_explicit_max_length_is_never_raised(base, max_length, expected):
    default = checkpoints.load(base)
    checkpoint = override_inference_settings(default, max_length=max_length)
    assert caption_lengths.get_length_schedule(checkpoint.model) == expected
    assert (checkpoint.digest == default.digest) == (max_length == 0)


@pytest.mark.parametrize(
    ("model", "token_counts", "expected"),
    [
        (Model(kind="pretrained"), [700] * 12, 700),
        (Model(kind="pretrained"), [10] * 999 + [19], 19),
        (Model(kind="pretrained"), [10] * 999 + [19, 500], 19),
        (Model(kind="pretrained"), [9000], 2048),
        (Model(kind="pretrained", verbatim_captions=False), [700] * 12, 512),
        (Model(), [10] * 999 + [19], 10),
        (Model(), [], 1),
    ],
)
def test_default_training_limit(model, token_counts, expected):
    assert caption_lengths.choose_max_length(model, token_counts) == expected


def test_truncated_training_captions_are_counted_in_subwords(base, capsys):
    model = Model(kind="pretrained", base=str(base))
    token_counts = caption_lengths.count_subwords(model, ["a red circle", "猫" * 200])
    assert token_counts == [5, 1 + 3 * 200 + 1]  # a space, three bytes per character, and EOS
    caption_lengths.report_truncated_captions(token_counts, 602, model)
    assert not capsys.readouterr().err
    caption_lengths.report_truncated_captions(token_counts, 601, model)
    assert "1 of 2 training captions exceed the limit of 601 subword" in capsys.readouterr().err
