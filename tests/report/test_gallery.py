"""The gallery of trained runs."""

import shutil
from collections import Counter
from pathlib import Path

import pytest

from captioner import checkpoints
from captioner.cli.main import main
from captioner.cli.report import generate_report
from captioner.config import Sweep
from captioner.evaluation.attribution import iterate_error_analyses
from captioner.evaluation.decoder import Decoder
from captioner.report import gallery
from captioner.report.gallery_inputs import load_swept_split
from captioner.report.recommendation import select_searches
from captioner.storage.runs import find_runs
from tests.report import fake_runs
from tests.report.fake_runs import read_csv
from tests.tiny import make_tiny_flags

EXAMPLES = Path(__file__).parents[2] / "examples"


def assert_gallery_matches_errors_command(workdir, output_directory):
    """Checks every card against the `errors` command and the sweep, and returns the verdicts."""
    (group,) = fake_runs.load_groups(workdir)
    cards, totals, labels = gallery.build_gallery(group)
    verdicts = set()
    for stage_index, (stage, selector) in enumerate(select_searches(group).items()):
        flags = [f"--checkpoint={workdir / stage}", "--split=test", "--noexact"]
        flags += [f"--beam_size={selector.beam_size}", f"--alpha={selector.alpha}"]
        main(["eval", "errors", *flags, f"--out={output_directory / stage}"])
        rows = {row["image"]: row for row in read_csv(output_directory / stage / "errors.csv")}
        aliases = {"equals a reference": "equal", "good enough": "threshold"}
        expected = {
            image: aliases.get(row["reason"], row["verdict"]) for image, row in rows.items()
        }
        actual_counts = Counter()
        for row in totals.rows:
            actual_counts[row["Verdict"].partition(":")[0]] += row[group.format_stage_title(stage)]
        assert actual_counts == Counter(labels[verdict].title for verdict in expected.values())

        for card in cards:
            row, stage_card = rows[str(card.image_id)], card.stages[stage_index]
            assert stage_card.verdict == expected[row["image"]]
            verdicts.add(stage_card.verdict)
            (line,) = (line for line in stage_card.captions if line.is_analyzed)
            assert str(selector.beam_size) in line.widths
            path = [node.token for node in stage_card.tree if node.is_output]
            assert " ".join(path).removesuffix("<eos>").strip() == line.caption == row["output"]
            assert line.cider == pytest.approx(float(row["cider"]), abs=1e-3)
            if stage_card.verdict != "equal":
                assert stage_card.explanation.startswith(f"CIDEr {line.cider:.0f};")
            if row["reference_score"]:
                pruned = [str(n.position + 1) for n in stage_card.tree if n.status != "kept"]
                assert "".join(pruned) == row["fell_off_at"]
    for card in cards:
        lines = [line for stage_card in card.stages for line in stage_card.captions]
        scored_captions = {(line.caption, round(line.cider, 6)) for line in lines}
        assert len(scored_captions) == len({line.caption for line in lines})
    return verdicts


def test_the_gallery_of_two_stages_matches_the_errors_command(trained_run, tmp_path):
    assert assert_gallery_matches_errors_command(trained_run, tmp_path)


def test_a_gallery_with_fewer_cards_than_images_matches_the_errors_command(trained_stage, tmp_path):
    (group,) = fake_runs.load_groups(trained_stage.parent)
    assert group.image_count > gallery.CARD_COUNT
    assert len(assert_gallery_matches_errors_command(trained_stage.parent, tmp_path)) > 1


def test_an_analysis_of_some_images_has_the_scores_and_verdicts_of_the_full_analysis(trained_stage):
    (workdir_run,), checkpoint = find_runs(trained_stage.parent), checkpoints.load(trained_stage)
    split, grid = load_swept_split(workdir_run, checkpoint), Sweep(beam_sizes=(3,), alphas=(0.7,))
    indices = range(1, len(split.ids), 4)
    (full,) = iterate_error_analyses(Decoder.of(checkpoint), split, grid)
    (partial,) = iterate_error_analyses(Decoder.of(checkpoint), split, grid, image_indices=indices)
    for column in ("image", "output", "verdict", "cider", "cider_bar"):
        assert [row[column] for row in partial.rows] == [full.rows[i][column] for i in indices]


@pytest.mark.slow
def test_the_gallery_finds_moved_data_and_runs_a_plugin_only_with_code_flag(scenes, tmp_path):
    data, network = shutil.copytree(scenes.parent, tmp_path / "data"), EXAMPLES / "network.py"
    settings = {"model.kind": f"{network}:Model", "scst.epochs": 0, "xe.epochs": 1}
    settings |= {"sweep.beam_sizes": 1, "sweep.alphas": 0.7}
    flags = [f"--config.{name}={value}" for name, value in settings.items()]
    flags.append(f"--workdir={tmp_path}/run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("captioner.cli.train.generate_report", lambda *_: "")
        main(["train", *make_tiny_flags(data / scenes.name), *flags])
        main(["train", *make_tiny_flags(data.rename(tmp_path / "moved") / scenes.name), *flags])
    page = generate_report([tmp_path / "run"], tmp_path / "out").read_text("utf-8")
    assert "There is no gallery" in page and "--code=network.py" in page and "Use XE" in page
    (group,) = fake_runs.load_groups(tmp_path / "run")
    assert len(gallery.build_gallery(group, [str(network)]).cards) == 6


def test_the_cards_include_every_verdict_of_every_stage():
    first, second = ["model"] * 1000, ["threshold"] * 1000
    first[501], second[13], second[998] = "search", "search", "unreachable"
    indices = gallery.select_card_indices([first, second], 48)
    assert len(set(indices)) == 48 and {13, 501, 998} <= set(indices)
