import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import kendalltau

from captioner import metrics
from captioner.cli import score as commands
from captioner.errors import InputError
from captioner.evaluation import cell_scores
from captioner.evaluation.agreement import compute_kendall_tau_c
from captioner.metrics.scorer import DEFAULT_METRICS, Scorer
from captioner.storage import cells

ROOT = Path(__file__).parents[2]
BREVITY = f"{ROOT}/examples/metric.py:brevity"
REFERENCES = {7: "red kite above green hills", 8: "two cats under one blanket", 9: "a red boat"}
COLORS = {"red": "square", "green": "circle", "blue": "triangle", "yellow": "square"}


def create_entries(pairs):
    return [{"image_id": image, "caption": caption} for image, caption in pairs]


@pytest.fixture
def command(capsys):
    def run(name, *paths, **flags):
        run_command = getattr(commands, f"run_{name}_command")
        run_command([*map(str, paths), *(f"--{k}={v}" for k, v in flags.items())])
        output, run.stderr = capsys.readouterr()
        return json.loads(output)

    return run


@pytest.fixture
def score(tmp_path, command):
    def run(*results, annotations=None, **flags):
        (tmp_path / "results").write_text(json.dumps(create_entries(results)))
        annotations = annotations or {"annotations": create_entries(REFERENCES.items())}
        (tmp_path / "annotations").write_text(json.dumps(annotations))
        return command(
            "score", results=tmp_path / "results", references=tmp_path / "annotations", **flags
        )

    return run


def test_ids_match_across_types_and_subset_size_is_logged(score, command):
    scores = score(("7", REFERENCES[7]), (8, REFERENCES[8]))
    assert (scores["cider"], scores["images"]) == (pytest.approx(1000), 2)
    assert "Scoring 2 of the 3 images" in command.stderr


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (8, "more than one caption.*  8"),
        (5, "no references.*  5\nThe references have ids such as 7"),
    ],
)
def test_repeated_or_unknown_id_is_reported(score, last, message):
    with pytest.raises(InputError, match=f"(?s){message}"):
        score(("7", "a"), (8, "b"), (last, "c"))


@pytest.mark.parametrize("space", ["\n", "\r", "\u2028"])
def test_line_break_scores_as_a_space(score, space):
    others = (8, "two cats"), (9, "a boat")
    assert score((7, f"red{space}kite"), *others) == score((7, "red kite"), *others)


def test_unk_is_one_token_as_in_pycocoevalcap(score):
    texts = "a {0} {1} on a pale wall", "one {1} painted {0} in the middle"
    annotations = [
        (i, text.format(*pair)) for i, pair in enumerate(COLORS.items()) for text in texts
    ]
    results = [(image, text.replace("pale", "<unk>")) for image, text in annotations[::2]]
    scores = score(*results, annotations={"annotations": create_entries(annotations)})
    assert (round(scores["cider"], 2), round(scores["bleu4"], 2)) == (460.76, 64.35)


def test_plugin_metric_receives_images_with_column_overrides_and_coco_ids(score, tmp_path):
    (tmp_path / "plugin.py").write_text("def size(c, r, image, *, k=1): return k * len(image.name)")
    names = {image: f"COCO_val2014_{image:012}.jpg" for image in REFERENCES}
    annotations = [{"x": names[image], "y": text, "z": "no"} for image, text in REFERENCES.items()]
    flags = {"image_column": "x", "caption_column": "y", "metrics": tmp_path / "plugin.py:size"}
    with pytest.raises(InputError, match="--images"):
        score(*REFERENCES.items(), annotations=annotations, **flags)
    (photos := tmp_path / "a/b").mkdir(parents=True)
    for name in names.values():
        (photos / name).touch()
    scores = score(*REFERENCES.items(), annotations=annotations, images=photos, k=2, **flags)
    assert (scores["size"], scores["rouge_l"]) == (2 * len(names[7]), 100)


def test_result_columns_are_detected_or_selected_by_flag(tmp_path, command):
    references, results = tmp_path / "references.json", tmp_path / "results.json"
    references.write_text(json.dumps(REFERENCES))

    def score_rows(image_key, caption_key, **flags):
        rows = [{image_key: id, caption_key: text} for id, text in REFERENCES.items()]
        results.write_text(json.dumps(rows))
        return command("score", results=results, references=references, **flags)["cider"]

    expected = score_rows("image_id", "caption")
    assert score_rows("image_name", "prediction") == expected
    assert score_rows("x", "y", results_image_column="x", results_caption_column="y") == expected
    with pytest.raises(InputError, match=r"^[^\n]*\['x', 'y'\].*--results_image_column[^\n]*$"):
        score_rows("x", "y")


def test_scoring_imports_no_jax(score, tmp_path):
    score(*REFERENCES.items())
    program = (
        "import sys; from captioner.cli.main import main; main(); assert 'jax' not in sys.modules"
    )
    flags = [
        "--results=" + str(tmp_path / "results"),
        "--references=" + str(tmp_path / "annotations"),
    ]
    arguments = ["eval", "score", *flags, f"--metrics={BREVITY}"]
    subprocess.run([sys.executable, "-c", program, *arguments], check=True, cwd=ROOT)


FIRST, SECOND = (
    ["a red kite", "two cats", "a big red boat"],
    ["a kite", "one blanket", "a red boat"],
)


@pytest.fixture
def cell(tmp_path):
    def write(name, captions, names=(*DEFAULT_METRICS, BREVITY), references=REFERENCES, **settings):
        corpus = metrics.Corpus(list(references), [[text] for text in references.values()])
        sets, scorer = [[caption] for caption in captions], Scorer(corpus, names, settings)
        cells.write_cell(
            tmp_path / name,
            cell_scores.score_cell(cells.SweepCell({}, {}), sets, scorer, None),
            sets,
        )
        return tmp_path / name

    return write


def test_comparing_cells_matches_comparing_their_captions(cell, command):
    expected = metrics.compare(FIRST, SECOND, list(REFERENCES.values()), metrics=[BREVITY])
    assert command("compare", cell("a", FIRST), cell("b", SECOND)) == expected


def test_metrics_that_differ_between_cells_are_skipped_or_rejected(cell, command):
    first = cell("a", FIRST)
    assert "brevity" not in command("compare", first, cell("b", SECOND, slack=1))
    assert "Skipping the metric brevity" in command.stderr
    with pytest.raises(InputError, match=r"do not share .*brevity, so it requires --references"):
        command("compare", first, cell("c", SECOND, DEFAULT_METRICS), metrics=BREVITY)
    with pytest.raises(InputError, match="Metric settings require --references"):
        command("compare", first, first, metrics=BREVITY, slack=1)
    with pytest.raises(InputError, match="different images or references"):
        command("compare", first, cell("d", SECOND, references=REFERENCES | {9: "a ship"}))


def test_format_1_cell_compares_on_rouge_and_cider(cell, command):
    old, new = cell("a", FIRST), cell("b", SECOND)
    expected, record = (
        command("compare", old, new),
        json.loads((old / cells.SCORES_FILENAME).read_text()),
    )
    del record["metrics"], record["per_image"]["bleu"], record["per_image"]["brevity"]
    (old / cells.SCORES_FILENAME).write_text(json.dumps(record).replace("ptb-2", "ptb-1"))
    shared_keys = ("rouge_l", "cider", "images", "signature")
    assert command("compare", old, new) == {name: expected[name] for name in shared_keys}


@pytest.mark.slow
def test_coco_sample_results_match_published_scores(real_data, command):
    directory = real_data("coco_scoring")
    results = directory / "captions_val2014_fakecap_results.json"
    scores = command("score", "--meteor", results=results, references=directory / "references.json")
    assert scores["meteor"] == (pytest.approx(19.5255, abs=1e-4) if shutil.which("java") else None)
    published = {"bleu1": 57.940, "bleu2": 40.439, "bleu3": 27.854, "bleu4": 19.083}
    published |= {"rouge_l": 39.625, "cider": 59.979}
    assert {name: round(scores[name], 3) for name in published} == published


@pytest.mark.slow
def test_flickr8k_expert_agreement_matches_published_values(real_data, command):
    directory = real_data("flickr8k")
    files = {"ratings": "ExpertAnnotations.txt", "references": "Flickr8k.token.txt"}
    taus = command("agreement", **{flag: directory / name for flag, name in files.items()})
    published = {"bleu1": 32.3, "bleu4": 30.8, "rouge_l": 32.3, "cider": 43.9, "ratings": 16_992}
    assert {name: round(taus[name], 1) for name in published} == published
    low, high = taus["intervals"]["cider"]
    assert low < taus["cider"] < high < low + 5


@pytest.mark.filterwarnings("ignore:One or more sample arguments is too small")
@given(
    st.lists(
        st.tuples(*[st.integers(0, maximum) for maximum in (5, 3, 3)]), min_size=2, max_size=20
    )
)
def test_weighted_tau_c_matches_scipy_on_repeated_cases(cases):
    scores, ratings, counts = np.array(cases).T
    expected = kendalltau(*(np.repeat(x, counts) for x in (scores, ratings)), variant="c").statistic
    assert compute_kendall_tau_c(scores, ratings, counts[None]) == pytest.approx(
        np.nan_to_num(expected)
    )


@pytest.fixture
def agreement(tmp_path, command):
    def run(lines):
        texts = {"a": "a red kite", "b": "a red boat", "c": "two cats"}
        (tmp_path / "t.txt").write_text("".join(f"{x}.jpg#0\t{y}\n" for x, y in texts.items()))
        (tmp_path / "ratings").write_text(lines)
        return command("agreement", ratings=tmp_path / "ratings", references=tmp_path / "t.txt")

    return run


def test_each_rating_is_a_case_and_reference_captions_are_excluded(agreement):
    taus = agreement("a.jpg\tb.jpg#0\t3\t2\n\na.jpg\tc.jpg#0\t1\t2\na.jpg\ta.jpg#0\t1\t1\n")
    # Of four cases, three pairs agree and none disagrees: 2 * 3 / (4 ** 2 * (2 - 1) / 2).
    assert (taus["ratings"], taus["rouge_l"]) == (4, 75)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("a.jpg b.jpg#0", "line 1: it must be"),
        ("a.jpg b.jpg#-1 2", "line 1: it must be"),
        ("\na.jpg b.jpg#0 nan", "line 2: it must be"),
        ("a.jpg b.jpg#1 2", "lack a.jpg or b.jpg#1"),
        ("z.jpg b.jpg#0 2", "lack z.jpg"),
        ("a.jpg b.jpg#0 2 2", "ratings that differ"),
    ],
)
def test_invalid_ratings_are_rejected(agreement, lines, message):
    with pytest.raises(InputError, match=message):
        agreement(lines)
