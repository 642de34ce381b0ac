from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from captioner.evaluation import multi_width, sweep
from captioner.evaluation.decoder import Decoder
from captioner.evaluation.predict import predict
from captioner.models.ensemble import make_ensemble
from tests import bigram
from tests.pretrained.test_lengths import CountingModel
from tests.tiny import make_random_model


@pytest.mark.slow
def test_images_that_overflow_the_slots_are_retried_and_match_separate_searches(monkeypatch):
    model, features = make_random_model(kind=bigram.KIND, images=30)
    decoder = Decoder.of(SimpleNamespace(model=model))
    monkeypatch.setattr(multi_width, "EXTRA_SLOT_COUNT", 0)
    search_class = multi_width._MultiWidthSearch
    with mock.patch.object(
        search_class, "_retry_overflowed", autospec=True, side_effect=search_class._retry_overflowed
    ) as retry:
        (actual,), _ = multi_width.predict_widths(decoder, features, [1, 2], [0.7])
    _, retried_images = retry.call_args.args
    assert 0 < len(retried_images) < len(features)

    (expected,) = predict(decoder, features, 1, [0.7])
    np.testing.assert_array_equal(actual.tokens, expected.tokens)
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)


@pytest.mark.slow
def test_multi_width_search_of_an_ensemble_raises_the_length_limit_until_eos():
    model = make_ensemble([CountingModel(), CountingModel()])
    decoder = Decoder.of(SimpleNamespace(model=model))
    target_lengths = [2, 7, 3]
    features = decoder.load_features([Path(str(length)) for length in target_lengths])
    for (hypotheses,) in multi_width.predict_widths(decoder, features, [1, 3], [0]):
        np.testing.assert_array_equal(hypotheses.lengths[:, 0], target_lengths)
        assert hypotheses.finished.all()


def test_sweep_logs_the_row_with_the_most_unfinished_captions(capsys):
    def log_rows(*unfinished_counts):
        columns = {"checkpoint": "run/xe", "alpha": 0.7, "images": 2000}
        rows = [
            columns | {"beam_size": width, "unfinished": count}
            for width, count in enumerate(unfinished_counts, 1)
        ]
        sweep._log_unfinished_captions(rows)
        return capsys.readouterr().err

    assert log_rows(0, 0) == ""
    expected = "1,200 of 2,000 captions of run/xe did not reach EOS at beam size 2 and alpha 0.7"
    assert expected in log_rows(3, 1200, 0)
