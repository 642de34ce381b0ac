import numpy as np
import pytest
from hypothesis import given

import decoding
from decoding import Verdict
from tests.decoding.toy_models import (
    EMPTY_MODE,
    GREEDY_SUBOPTIMAL,
    LETTERS,
    NON_MONOTONIC,
    NON_TERMINATING,
    SEEDS,
    encode_texts,
    enumerate_sequences,
    make_random_toy,
    make_space,
    run_reference_beam,
)


def rescore_texts(toy, texts, **options):
    tokens, lengths = encode_texts(texts)
    space = make_space(toy)
    return decoding.rescore(**space, tokens=tokens, lengths=lengths, max_length=5, **options)


def attribute_error(toy, width, references, **options):
    """Returns the verdict on the beam's output, and the deciding reference."""
    outputs = decoding.beam_search(**make_space(toy), width=width, max_length=5, **options)
    scored_references, _ = rescore_texts(toy, references, **options)
    verdicts, reference_indices = decoding.attribute(outputs, scored_references)
    return Verdict(verdicts.item()), references[reference_indices.item()]


@pytest.mark.parametrize(
    ("reference_probability", "output_probability", "expected"),
    [(2e-10, 1e-10, Verdict.SEARCH), (1e-12, 5e-12, Verdict.MODEL), (1e-10, 1e-10, Verdict.MODEL)],
)
def test_verdict_is_exact_for_tiny_probabilities(
    reference_probability, output_probability, expected
):
    toy = {"": {"a": reference_probability, "b": output_probability, "c": 1}}
    verdicts, _ = decoding.attribute(rescore_texts(toy, ["bE"])[0], rescore_texts(toy, ["aE"])[0])
    assert verdicts.item() == expected


def test_verdict_uses_the_length_penalty_of_the_search():
    penalty = decoding.gnmt(0.6)
    assert attribute_error(EMPTY_MODE, 1, ["abcdE"], length_penalty=penalty)[0] == Verdict.SEARCH
    assert attribute_error(EMPTY_MODE, 1, ["abcdE"])[0] == Verdict.MODEL


@pytest.mark.parametrize(
    ("references", "expected"),
    [
        (["aqE"], (Verdict.SEARCH, "aqE")),
        (["cwE"], (Verdict.MODEL, "cwE")),
        (["cwE", "", "aqE"], (Verdict.SEARCH, "aqE")),
        (["aqE", "bxiE"], (Verdict.CORRECT, "bxiE")),
    ],
)
def test_attribute_returns_expected_verdict_and_reference(references, expected):
    assert attribute_error(NON_MONOTONIC, 2, references) == expected


def test_attribute_ignores_references_outside_the_search_space():
    toy = NON_MONOTONIC | {"ap": {"a": 1}, "apa": {"a": 1}, "apaa": {"a": 1}}
    ban_q = decoding.ban([LETTERS.index("q")])
    too_long, banned, impossible = "apaaaE", "aqE", "zE"
    verdict, _ = attribute_error(toy, 2, [too_long, banned, impossible], constraint=ban_q)
    assert verdict == Verdict.UNREACHABLE
    result = attribute_error(toy, 2, [too_long, banned, "cwE"], constraint=ban_q)
    assert result == (Verdict.MODEL, "cwE")


def test_unfinished_output_is_a_search_error():
    toy = NON_TERMINATING | {"": {"a": 0.9, "E": 0.1}}
    assert attribute_error(toy, 1, ["E"])[0] == Verdict.SEARCH


def test_rescore_returns_token_log_probs():
    _, token_log_probs = rescore_texts(GREEDY_SUBOPTIMAL, ["acyE"])
    np.testing.assert_allclose(np.exp(token_log_probs)[0, 0], [0.6, 0.55, 0.3, 1, 1], atol=1e-6)


@pytest.mark.slow
@given(SEEDS)
def test_fell_off_matches_the_pruning_step_of_a_reference_beam(seed):
    toy = make_random_toy(seed, 5)
    texts = ([text for text, _ in enumerate_sequences(toy, 5)] * 200)[:200]  # a constant shape
    beam_prefixes = {text for step in range(1, 6) for text, _ in run_reference_beam(toy, 3, step)}
    expected = [
        next((step for step in range(1, len(text) + 1) if text[:step] not in beam_prefixes), 0)
        for text in texts
    ]
    trellis = decoding.explore(**make_space(toy), width=3, max_length=5)
    assert decoding.fell_off(trellis, rescore_texts(toy, texts)[0]).tolist() == [expected]
