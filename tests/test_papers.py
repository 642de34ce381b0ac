"""`captioner paper`. Each system is a copy of one finished tiny run, so nothing is trained."""

import json
import shutil

import numpy as np
import pytest
from pycocoevalcap.bleu.bleu_scorer import BleuScorer

from captioner import config as configs
from captioner import metrics
from captioner.cli.main import main
from captioner.evaluation.result_files import read_result_captions
from captioner.metrics.tokenizer import tokenize
from captioner.papers import attention, coco, self_critical
from captioner.papers.systems import TrainedSystem
from captioner.settings import override
from tests.report import fake_runs
from tests.tiny import get_cli_error, make_tiny_flags

pytestmark = pytest.mark.usefixtures("no_java")


@pytest.fixture
def run_paper_command(trained_run, scenes, tmp_path):
    def run_and_read_rows(table_name, dataset_name, *flags):
        shutil.copytree(trained_run, tmp_path / f"{dataset_name}-small", dirs_exist_ok=True)
        common_flags = [*make_tiny_flags(scenes), "--systems=small", f"--workdir={tmp_path}"]
        main(["paper", table_name, *common_flags, *flags])
        return fake_runs.read_csv(tmp_path / table_name / "table.csv")

    return run_and_read_rows


@pytest.fixture
def references(scenes):
    images = json.loads(scenes.read_text())["images"]
    return {
        image["imgid"]: [sentence["raw"] for sentence in image["sentences"]] for image in images
    }


def read_row_captions(run_directory, row):
    stage, width, alpha = row["Stage"].lower().strip("†"), row["Width"], float(row["Alpha"])
    (directory,) = run_directory.glob(f"sweep/cells/*-{stage}-beam{width}-alpha{alpha}")
    return read_result_captions(directory)


@pytest.mark.parametrize("system", [*attention.SYSTEMS.values(), *coco.SYSTEMS.values()])
def test_every_system_has_a_valid_config(system):
    overrides = system.presets | {"data.annotations": "some.json"}
    assert configs.validate_config(override(configs.load(system.config_name), overrides)) is None


def test_bleu_matches_pycocoevalcap_with_and_without_brevity_penalty(
    run_paper_command, trained_run, references, tmp_path, monkeypatch
):
    def make_short_captions(image_ids):
        """Returns the start of a neighboring image's reference: a partial match, with a penalty."""
        return {
            image_id: " ".join(tokenize(references[image_id - image_id % 2][0])[:4])
            for image_id in image_ids
        }

    monkeypatch.setattr(
        "captioner.report.comparison.read_result_captions",
        lambda path: make_short_captions(read_result_captions(path)),
    )
    published_row, _, penalized_row, unpenalized_row, *_ = run_paper_command(
        "attention", "flickr8k"
    )
    scorer = BleuScorer()
    for image_id, text in make_short_captions(
        read_row_captions(trained_run, penalized_row)
    ).items():
        scorer += (text, [" ".join(tokenize(reference)) for reference in references[image_id]])
    bleu = 100 * np.array(scorer.compute_score(option="closest")[0][:2])
    penalty = np.exp(1 - scorer.reflen() / scorer.testlen())
    assert penalty < 0.9 and bleu.min() > 1
    for row, expected in ((penalized_row, bleu), (unpenalized_row, bleu / penalty)):
        actual = [float(row["BLEU-1"]), float(row["BLEU-2"])]
        np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert (published_row["BLEU-4"], penalized_row["Training images"]) == ("19.5", "48")
    markdown = (tmp_path / "attention/table.md").read_text("utf-8")
    assert "Not run: Soft attention" in markdown
    assert "Settings overridden by flags: precision" in markdown


def test_puret_comparison_is_paired_on_the_test_split(
    run_paper_command, trained_run, references, tmp_path
):
    puret_path = tmp_path / "puret.json"
    puret_captions = {
        image_id: texts[0] if image_id % 2 else "a square" for image_id, texts in references.items()
    }
    puret_path.write_text(json.dumps(puret_captions))
    puret_row, _, system_row, *_ = run_paper_command("coco", "coco", f"--puret={puret_path}")
    captions = read_row_captions(trained_run, system_row)
    puret_test_captions = {image_id: puret_captions[image_id] for image_id in captions}
    expected = metrics.compare(puret_test_captions, captions, references)["cider"]
    assert float(puret_row["CIDEr"]) == pytest.approx(expected["first"], abs=1e-3)
    difference = [float(system_row[f"CIDEr − PureT{suffix}"]) for suffix in ("", " low", " high")]
    assert difference == pytest.approx([expected["difference"], *expected["interval"]], abs=1e-3)

    puret_path.write_text(json.dumps(dict.fromkeys(list(captions)[1:], "a square")))
    with pytest.raises(SystemExit, match="has no caption for these images"):
        run_paper_command("coco", "coco", f"--puret={puret_path}")


def test_self_critical_beam_width_is_selected_on_validation(tmp_path):
    fake_runs.write_fake_run(
        tmp_path,
        lambda stage, width, alpha: {"cider": 100 + width},
        val=lambda stage, width, alpha: {"cider": {1: 120, 3: 110}.get(width, 100)},
    )
    (group,) = fake_runs.load_groups(tmp_path)
    table = self_critical.make_table([TrainedSystem("Tiny", group, 5)], configs.Config())
    for row in table.rows[-2:]:
        assert (row["Width"], row["Gain"].value) == ("3", pytest.approx(2))


def test_experts_table_has_measured_and_published_correlations(tmp_path):
    captions = {"a": "a red kite", "b": "a red boat", "c": "two cats"}
    annotations_path, ratings_path = tmp_path / "t.txt", tmp_path / "ratings"
    lines = [f"{name}.jpg#0\t{caption}\n" for name, caption in captions.items()]
    annotations_path.write_text("".join(lines))
    ratings_path.write_text("a.jpg\tb.jpg#0\t3\t2\na.jpg\tc.jpg#0\t1\t2\n")
    flags = [f"--config.data.annotations={annotations_path}", f"--ratings={ratings_path}"]
    flags += ["--config.sweep.metrics=unsupported", f"--out={tmp_path}/out"]
    main(["paper", "experts", *flags])
    rows = {row["Metric"]: row for row in fake_runs.read_csv(tmp_path / "out/table.csv")}
    assert (float(rows["ROUGE-L"]["Measured"]), rows["ROUGE-L"]["Published"]) == (75, "32.3")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "must be a table name"),
        ("attention --systems=firm", "subset of soft, hard"),
        ("attention --config=small", "--config is not supported"),
        ("attention", "--config.data.annotations is required"),
        ("coco --config.data.annotations=a.json", "--puret is required"),
        ("coco --config.data.annotations=a.json --puret=no.json", "not found: --puret=no.json"),
        ("self_critical --config.data.annotations=a.json --out=.", "table.md"),
    ],
)
def test_invalid_arguments_are_rejected_before_training(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "table.md").write_text("user content")
    assert message in get_cli_error("paper", *arguments.split())
    assert [path.name for path in tmp_path.iterdir()] == ["table.md"]
