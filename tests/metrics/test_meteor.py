import shutil

import numpy as np
import pytest

from captioner import metrics
from captioner.errors import InputError
from captioner.metrics import Corpus, meteor
from captioner.metrics.scorer import Scorer

requires_java = pytest.mark.skipif(not shutil.which("java"), reason="METEOR requires Java")
REFERENCES = [
    ["a red kite flies above the hills", "a toy in the sky"],
    ["two cats sleep on a couch"],
    ["a man rides a bicycle", "a cyclist", "someone is riding a bike"],
    ["a café with a large number of people"],
    ["a boat"],
    ["a pier"],
]
CAPTIONS = [
    "a toy in the sky",
    "on a sofa a cat sleeping",
    "a man on a bike",
    "a café with many people",
]
CAPTIONS += ["", "nothing alike"]
CORPUS = Corpus(range(6), REFERENCES)


@requires_java
@pytest.mark.slow
def test_sentence_and_corpus_scores_match_the_jar():
    # Recorded from pycocoevalcap's Meteor().compute_score, which would start Java a second time.
    corpus_score = 0.307929950076
    sentence_scores = [1, 0.190063523079, 0.330350981212, 0.371123597242, 0, 0]
    scorer = Scorer(CORPUS, ["meteor"])
    assert scorer(CAPTIONS).corpus["meteor"] == pytest.approx(100 * corpus_score, abs=1e-9)
    np.testing.assert_allclose(
        scorer.score_sentences(range(6), CAPTIONS)[0], sentence_scores, atol=1e-9
    )


@requires_java
@pytest.mark.slow
def test_java_process_is_reused_across_calls(monkeypatch):
    scores = metrics.score(CAPTIONS, REFERENCES, meteor=True)
    monkeypatch.setattr(meteor, "Popen", None)
    comparison = metrics.compare(
        CAPTIONS, ["a ||| <!a|||b> SCORE"] * 6, REFERENCES, metrics=["meteor"]
    )
    assert comparison["meteor"]["first"] == scores["meteor"] > comparison["meteor"]["second"]
    assert scores["intervals"]["meteor"][0] < scores["meteor"] < scores["intervals"]["meteor"][1]


@pytest.mark.parametrize("fake_java", [None, "#!/bin/sh\necho 'Could not reserve the heap' >&2"])
def test_missing_or_failing_java_gives_none(tmp_path, monkeypatch, capsys, fake_java):
    monkeypatch.setenv("PATH", str(tmp_path))
    if fake_java:
        (tmp_path / "java").write_text(fake_java)
        (tmp_path / "java").chmod(0o755)
    scores = metrics.score(CAPTIONS, REFERENCES, meteor=True)
    assert scores.pop("meteor") is None
    assert scores == metrics.score(CAPTIONS, REFERENCES)
    assert ("reserve the heap" if fake_java else "`java` was not found") in capsys.readouterr().err
    assert metrics.compare(CAPTIONS, CAPTIONS, REFERENCES, meteor=True)["meteor"] is None
    scorer = Scorer(CORPUS, ["meteor"])
    with pytest.raises(InputError, match="METEOR is unavailable"):
        _ = scorer.column
    with pytest.raises(InputError, match="METEOR is unavailable"):
        scorer.score_sentences([0], ["a"])
