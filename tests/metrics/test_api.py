import pytest

from captioner import metrics
from captioner.errors import InputError

CAPTIONS = ["A red kite.", "two cats", "a boat"]
REFERENCES = [["a red kite", "a toy"], ["Two cats under one blanket"], ["the pier"]]


def test_lists_and_reordered_dictionaries_give_equal_scores():
    from_lists = metrics.score(CAPTIONS, REFERENCES)
    from_dicts = metrics.score(dict(reversed([*enumerate(CAPTIONS)])), dict(enumerate(REFERENCES)))
    assert from_dicts["cider"] == pytest.approx(from_lists["cider"])
    assert from_dicts["signature"] == from_lists["signature"]
    assert from_lists["signature"].endswith("|images:3")
    assert (
        from_lists["intervals"]["cider"][0]
        < from_lists["cider"]
        < from_lists["intervals"]["cider"][1]
    )


def test_signature_depends_on_the_references():
    other_references = [*REFERENCES[:2], ["a pier"]]
    signature = metrics.score(CAPTIONS, REFERENCES)["signature"]
    assert metrics.score(CAPTIONS, other_references)["signature"] != signature


def test_string_reference_is_treated_as_one_caption():
    assert metrics.score(CAPTIONS, CAPTIONS)["bleu1"] == pytest.approx(100)


def test_chinese_is_scored_by_character():
    scores = metrics.score(["一只猫", "两只狗"], [["一只鸟。"], ["两 只 狗"]])
    assert scores["bleu1"] == pytest.approx(500 / 6)


@pytest.mark.parametrize(
    ("captions", "references", "message"),
    [
        (CAPTIONS[:2], REFERENCES, "2 captions, 3 reference sets"),
        ({0: "a"}, REFERENCES, "both be lists"),
        ([["a"], ["b"], ["c"]], REFERENCES, "must be a string"),
        ("abc", REFERENCES, "Expected a list or dictionary"),
    ],
)
def test_malformed_input_raises(captions, references, message):
    with pytest.raises(InputError, match=message):
        metrics.score(captions, references)


def test_compare_pairs_images_by_id():
    references = dict(enumerate(REFERENCES))
    first, second = dict(enumerate(CAPTIONS)), {2: "the pier", 1: "two cats", 0: "a red kite"}
    scores = [metrics.score(captions, references)["cider"] for captions in (first, second)]
    comparison = metrics.compare(first, second, references)["cider"]
    assert comparison["difference"] == pytest.approx(scores[1] - scores[0])
    assert comparison["interval"][0] == pytest.approx(0)  # one image improves, the others tie
    with pytest.raises(InputError, match="only one system"):
        metrics.compare(first, {0: "a", 1: "b"}, references)


def test_signature_records_character_level_tokenization():
    assert metrics.score(CAPTIONS, REFERENCES)["signature"].startswith("tok:ptb-2|")
    scores = metrics.score(["แมวสีดำ", "รถสีขาว"], [["แมวสีแดง"], ["รถสีขาว"]])
    assert scores["signature"].startswith("tok:ptb-2+char|")
    assert scores["rouge_l"] > 80


def test_image_with_empty_references_is_skipped():
    scores = metrics.score([*CAPTIONS, "a dog"], [*REFERENCES, ["..."]])
    assert scores == metrics.score(CAPTIONS, REFERENCES) | {"reference_images": 4}
