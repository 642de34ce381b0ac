import csv
import textwrap
from pathlib import Path

import numpy as np
import pytest

from captioner import metrics
from captioner.errors import InputError
from captioner.metrics import Corpus, plugin_metric
from captioner.metrics.scorer import BUILT_IN, Scorer, get_metric_columns, get_metric_defaults

BREVITY = f"{Path(__file__).parents[2]}/examples/metric.py:brevity"
CAPTIONS = ["A red kite, high up.", "Cats!"]
REFERENCES = [["A kite.", "a toy in the sky"], ["Two cats' bed"]]
CORPUS = Corpus(["a", "b"], REFERENCES)


@pytest.fixture
def write_plugin(tmp_path):
    def write_source(source, name="custom"):
        text = "import numpy as np\nfrom captioner.metrics import Metric\n"
        (tmp_path / "custom.py").write_text(text + textwrap.dedent(source))
        return f"{tmp_path}/custom.py:{name}"

    return write_source


def test_example_plugin_adds_a_column_and_accepts_its_setting():
    assert get_metric_defaults([BREVITY, "cider"]) == {"slack": 0}
    scores = metrics.score(CAPTIONS, REFERENCES, metrics=[BREVITY])
    assert (scores["brevity"], scores["intervals"]["brevity"]) == (0.7, [0.4, 1])
    assert metrics.score(CAPTIONS, REFERENCES, metrics=[BREVITY], slack=2)["brevity"] == 0.9
    with pytest.raises(InputError, match="Unknown setting slak"):
        metrics.score(CAPTIONS, REFERENCES, metrics=[BREVITY], slak=2)


def test_function_receives_tokenized_text(write_plugin):
    name = write_plugin(
        'def custom(c, r): return (c, r) == ("a red kite high up", ["two cats bed"])'
    )
    assert Scorer(CORPUS, [name]).score_sentences([1, 0], [CAPTIONS[0]] * 2).tolist() == [[1, 0]]


def test_function_can_set_lower_is_better(write_plugin):
    name = write_plugin("def custom(c, r): return len(c.split())\ncustom.lower_is_better = True")
    assert (scorer := Scorer(CORPUS, [name])).sign * scorer(CAPTIONS).corpus[scorer.column] == -3


def test_function_with_image_parameter_receives_the_path(write_plugin, tmp_path):
    name = write_plugin("def custom(caption, references, image): return image.stat().st_size")
    paths = [tmp_path / "a.png", tmp_path / "b.png"]
    for images, message in ((None, "pass --images"), (paths, r"(?s)Not found.*a\.png")):
        with pytest.raises(InputError, match=message):
            metrics.score(CAPTIONS, REFERENCES, metrics=[name], images=images)
    paths[0].write_text("1")
    paths[1].write_text("1234")
    assert metrics.score(CAPTIONS, REFERENCES, metrics=[name], images=paths)["custom"] == 2.5


def test_class_receives_raw_text_and_returns_means_or_ratios(write_plugin):
    source = """
        class custom(Metric):
            columns, lower_is_better, scale = ("marks", "letters"), True, 100
            def __init__(self, corpus, *, mark="?"):
                self.mark = mark
            def __call__(self, images, captions):
                marks = [(100 * text.count(self.mark), len(text)) for text in captions]
                return {"marks": marks, "letters": [len(text) for text in captions]}
    """
    scorer = Scorer(CORPUS, [write_plugin(source)], {"mark": "!", "unrelated": 1})
    assert scorer(CAPTIONS).corpus == {"marks": 100 / 25, "letters": 12.5}
    assert (scorer(CAPTIONS).corpus["marks"], scorer.column, scorer.sign) == (4, "marks", -1)
    np.testing.assert_allclose(scorer.score_sentences([1, 1], ["Cats!", ""]), [[-0.2, 0]])


def test_identity_depends_on_code_and_settings_but_not_on_comments(write_plugin):
    def get_identity(body, **settings):
        name = write_plugin(f"def custom(caption, references, *, k=1): return {body}")
        return Scorer(CORPUS, [name], settings).metric_metadata["custom"]["identity"]

    assert get_identity("k") == get_identity("k  # comment") == get_identity("k", k=1)
    assert len({get_identity("k"), get_identity("-k"), get_identity("k", k=2)}) == 3


CLASS_RETURNING = "class custom(Metric):\n  def __call__(self, images, captions): return "


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def custom(c, r): return 1 / 0", r"custom failed: ZeroDivisionError.*line 3"),
        ("def custom(c, r): return np.nan if c == 'cats' else 1", "returned nan for 'cats'"),
        ("def custom(c, r): return np.inf", "returned inf"),
        ("def custom(c, r): return '1'", "returned '1'"),
        ("def custom(c, r): return [1, 2]", "finite number"),
        ("def custom(c, r): pass", "returned None"),
        ("def custom(c): return 1", r"function \(caption, references\)"),
        ("def custom(c, r, k): return 1", "keyword-only parameters"),
        ("class custom: pass", "subclass"),
        ("class custom(Metric): pass", "NotImplementedError"),
        (CLASS_RETURNING + "[1, 2]", "dictionary with the keys custom"),
        (CLASS_RETURNING + "{'custom': [1]}", "for each of 2 captions"),
        (CLASS_RETURNING + "{'custom': 1}", "for each of 2 captions"),
        (CLASS_RETURNING + "{'custom': [1, [1, 2]]}", "for each of 2 captions"),
        (CLASS_RETURNING + "{'custom': np.array([1, np.nan])}", "returned nan for 'Cats!'"),
        ("class custom(Metric): columns = ('length',)", "'length' .* reserved"),
        ("class custom(Metric): columns = ('=1+1',)", "not a valid identifier"),
    ],
)
def test_invalid_plugin_raises_a_specific_error(write_plugin, source, message):
    with pytest.raises(InputError, match=message):
        Scorer(CORPUS, [write_plugin(source)])(CAPTIONS)


@pytest.mark.parametrize("name", ["cider", "alpha", "brevity_low"])
def test_reserved_column_name_raises_before_scoring(write_plugin, name):
    with pytest.raises(InputError, match=f"Column '{name}' .* is a reserved name"):
        get_metric_defaults([write_plugin(f"def {name}(c, r): return 1", name)])


def test_duplicate_column_raises(write_plugin):
    with pytest.raises(InputError, match="both define the column brevity"):
        Scorer(CORPUS, [BREVITY, write_plugin("def brevity(c, r): return 1", "brevity")])


def test_all_built_in_columns_are_reserved(trained_run):
    with (trained_run / "sweep/sweep.csv").open() as file:
        columns = next(csv.reader(file))
    columns += [column for name in BUILT_IN for column in get_metric_columns(name)]
    assert [name for name in columns if not plugin_metric.RESERVED_COLUMNS.fullmatch(name)] == []
