"""The `table` command."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from captioner import metrics
from captioner.cli.main import main
from tests.report import fake_runs
from tests.report.fake_runs import read_csv
from tests.report.test_latex import compile_in_article
from tests.tiny import get_cli_error

GENERATOR = np.random.default_rng(0)
WORDS = ["red", "kite", "above", "green", "hills", "two", "cats", "under", "one", "blanket"]
REFERENCES = {
    index: [" ".join(GENERATOR.choice(WORDS, 6)) for _ in range(2)] for index in range(60)
}


def make_captions(correct_count):
    """Returns a reference for the first `correct_count` images, and random words for the rest."""
    random_words = np.random.default_rng(1).choice(WORDS, (len(REFERENCES), 6))
    return {
        index: references[0] if index < correct_count else " ".join(random_words[index])
        for index, references in REFERENCES.items()
    }


pytestmark = pytest.mark.usefixtures("no_java")


@pytest.fixture
def run_table(tmp_path, monkeypatch):
    """A function that runs the command on results files, and returns CSV rows and Markdown."""
    monkeypatch.chdir(tmp_path)
    rows = [
        {"image_id": index, "caption": text}
        for index, texts in REFERENCES.items()
        for text in texts
    ]
    Path("references.json").write_text(json.dumps({"annotations": rows}))

    def run_command(*arguments, **systems):
        for name, captions in systems.items():
            rows = [{"image_id": index, "caption": text} for index, text in captions.items()]
            Path(f"{name}.json").write_text(json.dumps(rows))
        files = [f"{name}.json" for name in systems]
        files += ["--references=references.json"] if systems else []
        main(["eval", "table", *map(str, arguments), *files, "--out=out"])
        return read_csv(Path("out/table.csv")), Path("out/table.md").read_text("utf-8")

    return run_command


def test_scores_and_p_values_match_compare_in_any_image_order(run_table):
    base, close, far = make_captions(10), make_captions(11), make_captions(40)
    rows, text = run_table(base=base, close=close, far=dict(reversed(far.items())))
    titles = {"BLEU-1": "bleu1", "BLEU-4": "bleu4", "ROUGE-L": "rouge_l", "CIDEr": "cider"}
    for row, system in zip(rows[1:], (close, far), strict=True):
        expected = metrics.compare(base, system, REFERENCES)
        for title, name in titles.items():
            assert float(row[title]) == pytest.approx(expected[name]["second"], abs=1e-4)
            assert float(row[f"{title} p"]) == pytest.approx(expected[name]["p"], abs=1e-4)
    lines = text.splitlines()
    assert lines[0] == "| System | BLEU-1 | BLEU-4 | METEOR | ROUGE-L | CIDEr |"
    assert "*" not in lines[2] + lines[3] and lines[4].count(r"**\*\*") == 4
    assert "difference from base" in text and "METEOR is empty" in text
    assert [row["CIDEr p"] for row in run_table("--against=2", a=base, b=far)[0]] == ["0.001", ""]


@pytest.mark.slow
def test_meteor_matches_score(run_table):
    if (expected := metrics.score(make_captions(9), REFERENCES, meteor=True)["meteor"]) is None:
        pytest.skip("needs Java")
    rows, _ = run_table(a=make_captions(9), b=make_captions(40))
    assert float(rows[0]["METEOR"]) == pytest.approx(expected, abs=1e-4) and rows[1]["METEOR p"]


def test_rows_on_different_images_are_tested_only_within_their_set(run_table):
    fewer = dict(list(make_captions(40).items())[:50])
    rows, text = run_table(a=make_captions(10), b=fewer, c=make_captions(40))
    assert [(row["System"], row["Images"], bool(row["CIDEr p"])) for row in rows] == [
        ("a", "set 1: 60", False),
        ("c", "set 1: 60", True),
        ("b", "set 2: 50", False),
    ]
    assert "2 different sets of images" in text


def test_a_plugin_metrics_best_score_follows_its_direction(run_table):
    Path("mine.py").write_text(
        "def misses(caption, references):\n    return float(caption not in references)\n"
        "misses.lower_is_better = True\n"
    )
    rows, text = run_table(
        "--metrics=mine.py:misses", **{"50% & =x": make_captions(15), "b": make_captions(45)}
    )
    assert [row["misses ↓"] for row in rows] == ["0.75", "0.25"] and "**0.250**" in text
    if shutil.which("pdflatex"):
        compile_in_article(["out/table"], Path.cwd())


def test_negligible_bleu_scores_get_no_marks(run_table):
    first, second = (
        {index: texts[0].split()[0] + suffix for index, texts in REFERENCES.items()}
        for suffix in (" x x x x x x x", " x x x x x")
    )
    rows, text = run_table(a=first, b=second)
    assert (rows[1]["BLEU-1 p"], rows[1]["BLEU-4 p"]) == ("0.001", "1.0")
    assert text.count("| **0.0** |") == 2


def test_a_run_gives_each_stage_at_the_width_selected_on_validation(run_table, tmp_path):
    def make_effect(widths):
        return lambda stage, width, alpha: {"cider": 100 + width + 50 * (width == widths[stage])}

    test, val = make_effect({"xe": 10, "scst": 10}), make_effect({"xe": 3, "scst": 2})
    for seed in (1, 2):
        fake_runs.write_fake_run(tmp_path / f"runs/{seed}", test, val, changes={"seed": seed})
    fake_runs.write_fake_run(tmp_path / "old", test, changes={"xe.epochs": 1})
    rows, text = run_table("runs", "old")
    assert [(row["Stage"], row["Width"], float(row["CIDEr"])) for row in rows] == [
        ("XE", "3", 103),
        ("SCST", "2", 102),
        ("XE", "5", 105),
        ("SCST", "5", 105),
    ]
    assert "mean of 2 seeds" in text and "the defaults: transformer (old)." in text


def test_rescoring_a_trained_run_reproduces_its_stored_scores(
    run_table, trained_run, scenes, write_edited_scenes
):
    stored, _ = run_table(trained_run)
    (cell,) = (trained_run / "sweep/cells").glob(
        f"1-xe-beam{stored[0]['Width']}-alpha{float(stored[0]['Alpha'])}"
    )
    rows, text = run_table(trained_run, cell / "captions.json", f"--references={scenes}")
    assert [row["CIDEr"] for row in rows] == [row["CIDEr"] for row in [*stored, stored[0]]]
    assert rows[2]["CIDEr p"] == "1.0" and "other references" not in text
    changed = write_edited_scenes(lambda images: [image["sentences"].pop() for image in images])
    assert "other references" in run_table(trained_run, f"--references={changed}")[1]


def test_invalid_arguments_are_rejected(run_table):
    run_table(a=make_captions(1))
    assert "needs --references" in get_cli_error("eval", "table", "a.json")
    command = ["eval", "table", "a.json", "--references=references.json"]
    assert "not found: b.json" in get_cli_error(*command, "b.json")
    assert "from 1 to 1" in get_cli_error(*command, "--against=2")
    Path("b.json").write_text('[{"image_id": 999, "caption": "a"}]')
    assert "Cannot score b.json. " in get_cli_error(*command, "b.json")
    Path("table.tex").write_text("mine")
    assert "table.tex" in get_cli_error(*command, "--out=.")
