"""Every decoding strategy, through the commands."""

import csv
import json
from collections import Counter
from pathlib import Path

import pytest

from captioner import checkpoints
from captioner.cli.main import main
from captioner.evaluation import attribution
from tests.tiny import get_cli_error


def read_csv(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture
def caption(trained_stage, scenes, capsys):
    def run_caption(*flags):
        main(
            [
                "eval",
                "caption",
                f"--checkpoint={trained_stage}",
                *flags,
                str(scenes.parent / "0.png"),
            ]
        )
        return [line.split("\t")[1] for line in capsys.readouterr().out.splitlines()]

    return run_caption


def test_degenerate_strategies_equal_greedy_search(caption, trained_stage):
    greedy = caption("--beam_size=1")
    assert len(greedy[0].split()) > 2
    assert caption("--strategy=sample", "--top_k=1") == greedy
    assert caption("--strategy=mbr", "--top_p=1e-6") == greedy
    assert caption("--strategy=diverse", "--beam_size=1", "--groups=1") == greedy
    assert caption("--prune_ratio=1") == greedy
    assert caption("--beam_size=1", "--ensemble", f"--checkpoint={trained_stage}/") == greedy


def test_samples_are_determined_by_the_seed(caption):
    first, repeated, reseeded = (
        caption("--strategy=sample", "--count=5", f"--seed={seed}") for seed in (1, 1, 2)
    )
    assert first == repeated != reseeded
    assert len(set(first)) > 1


@pytest.mark.parametrize("strategy", ["beam", "mbr_beam"])
def test_constraints_hold_for_every_caption(caption, strategy):
    flags = [
        "--prefix=There is",
        "--min_words=6",
        "--max_words=7",
        "--no_repeat=1",
        "--no_dangling",
    ]
    flags += ["--ban=red,Blue", "--length_rule=word_reward", "--coverage=0.1", "--rule=keep_live"]
    captions = [text.split() for text in caption(f"--strategy={strategy}", "--count=5", *flags)]
    assert len(captions) == 5
    for words in captions:
        assert words[:2] == ["there", "is"]
        assert len(words) == len(set(words)) in (6, 7)
        assert words[-1] not in ("a", "of", "the", "and", "on")
        assert not {"red", "blue", "<unk>"} & set(words)


def test_mbr_accepts_a_plugin_utility(caption, tmp_path):
    (tmp_path / "utility.py").write_text(
        "def signed_length(caption, references, *, sign=1): return sign * len(caption)"
    )
    beams = caption("--count=5")
    flags = ["--strategy=mbr_beam", f"--utility={tmp_path}/utility.py:signed_length"]
    assert len(set(map(len, beams))) > 1
    assert caption(*flags, "--mbr_samples=2") == [max(beams, key=len)]
    assert caption(*flags, "--mbr_samples=2", "--sign=-1") == [min(beams, key=len)]


def test_exact_sweep_row_has_higher_log_prob_than_greedy(trained_stage, tmp_path, capsys):
    flags = ["--beam_sizes=1,4", "--alphas=0", "--exact", "--budget=256", "--prune_children=1"]
    main(["eval", "sweep", f"--checkpoint={trained_stage}", *flags, f"--out={tmp_path}"])
    greedy, pruned, exact = read_csv(tmp_path / "sweep.csv")
    assert (exact["beam_size"], exact["strategy"], exact["certified"]) == ("inf", "exact", "60")
    assert float(exact["mean_log_prob"]) > float(greedy["mean_log_prob"])
    assert pruned["candidates"] == greedy["candidates"]  # one child per parent is greedy search
    assert float(pruned["candidates_saved"]) > float(greedy["candidates_saved"]) == 0
    assert "pruning saved" in capsys.readouterr().out


def test_errors_records_scores_and_reasons_for_each_verdict(
    trained_stage, write_edited_scenes, caption, tmp_path, capsys
):
    (greedy,), (best,) = (
        caption(flag, "--alpha=0", "--min_words=2")
        for flag in ("--beam_size=1", "--beam_size=1000")
    )
    too_long = "a " * checkpoints.load(trained_stage).max_length
    references_by_image = [
        [greedy],
        ["a zebra", best],
        ["of of of"],
        ["a zebra", too_long],
        ["a zebra"],
        ["of a"],
    ]

    def replace_validation_images(images):
        for index, (image, captions) in enumerate(
            zip(images[1::10], references_by_image, strict=True)
        ):
            copy = tmp_path / f"{index}.png"
            copy.write_bytes(Path(images[0]["filename"]).read_bytes())
            image.update(filename=str(copy), sentences=captions)

    flags = [
        f"--annotations={write_edited_scenes(replace_validation_images)}",
        "--alpha=0",
        "--beam_size=1,1000",
        "--budget=256",
    ]
    flags += ["--worse_than=inf", "--min_words=2", f"--out={tmp_path}/out"]
    main(["eval", "errors", f"--checkpoint={trained_stage}", *flags])
    rows = read_csv(tmp_path / "out/errors.csv")
    narrow, wide = rows[:6], rows[6:]
    assert [row["verdict"] for row in narrow[:4]] == ["correct", "search", "model", "unreachable"]
    assert [row["verdict"] for row in wide[:2]] == ["model", "correct"]
    assert narrow[3]["reason"] == "too long and unknown word"

    search_error = narrow[1]
    assert (search_error["output"], search_error["reference"], search_error["exact"]) == (
        greedy,
        best,
        best,
    )
    assert float(search_error["reference_score"]) > float(search_error["output_score"])
    assert sum(json.loads(search_error["output_log_probs"])) == pytest.approx(
        float(search_error["output_score"]), abs=0.01
    )
    pairs = zip([*greedy.split(), "."], [*best.split(), "."], strict=False)
    first_difference = next(position for position, (a, b) in enumerate(pairs, 1) if a != b)
    assert int(search_error["fell_off_at"]) == first_difference

    summaries = json.loads((tmp_path / "out/summary.json").read_text())["summaries"]
    assert [summary["true_search_errors"]["count"] for summary in summaries] == [6, 0]
    assert summaries[0]["model"]["count"] == Counter(row["verdict"] for row in narrow)["model"]
    assert summaries[0]["recommendation"] in capsys.readouterr().out


def test_image_with_hundreds_of_references_is_batched_separately(
    trained_stage, write_edited_scenes, tmp_path, monkeypatch
):
    shapes, judge = [], attribution.attribute_errors

    def record_shapes(decoder, features, tokens, *args, **kwargs):
        shapes.append(tokens.shape[:2])
        return judge(decoder.model.precision)(decoder, features, tokens, *args, **kwargs)

    def run_errors(name, edit):
        flags = [
            f"--checkpoint={trained_stage}",
            f"--annotations={write_edited_scenes(edit)}",
            "--noexact",
        ]
        main(["eval", "errors", *flags, "--worse_than=inf", f"--out={tmp_path / name}"])
        keys = ("image", "output", "reference", "verdict", "fell_off_at")
        return [[row[key] for key in keys] for row in read_csv(tmp_path / name / "errors.csv")]

    expected = run_errors("few", list)
    monkeypatch.setattr(attribution, "attribute_errors", lambda precision: record_shapes)
    actual = run_errors(
        "many", lambda images: images[21].update(sentences=images[21]["sentences"] * 40)
    )
    assert actual == expected
    assert {slots for _, slots in shapes} == {7, 202}
    assert all(images == 1 for images, slots in shapes if slots > 7)


def test_output_at_the_cider_threshold_is_correct(trained_stage, tmp_path):
    flags = [f"--checkpoint={trained_stage}", "--split=train", "--noexact", f"--out={tmp_path}"]
    main(["eval", "errors", *flags])
    rows = [
        row for row in read_csv(tmp_path / "errors.csv") if row["reason"] != "equals a reference"
    ]
    meets_threshold = [float(row["cider"]) >= float(row["cider_bar"]) for row in rows]
    assert [row["verdict"] == "correct" for row in rows] == meets_threshold
    assert 0 < sum(meets_threshold) < len(meets_threshold)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sweep --strategy=diverse --beam_sizes=4,5", "beam of 5 does not divide into --groups=2"),
        ("sweep --strategy=diverse --beam_sizes=4 --diversity=0", "would find the same captions"),
        ("sweep --min_words=9 --max_words=5", "--min_words=9 is above --max_words=5"),
        ("sweep --min_words=99", "--min_words is above this model's limit"),
        ("sweep --top_k=5", "--top_k has an effect only with --strategy=sample"),
        ("sweep --temperature=0", "--temperature must be from"),
        ("sweep --prefix=zebra", "'zebra', which is banned or not in the vocabulary"),
        ("errors --beam_size=0", "--beam_size must be from 1"),
        ("errors --worse_than=people", "--worse_than must be"),
        ("errors --strategy=sample", "judges a beam search"),
    ],
)
def test_invalid_flag_combination_is_rejected(trained_stage, tmp_path, arguments, message):
    flags = [f"--checkpoint={trained_stage}", f"--out={tmp_path}/out"]
    assert message in get_cli_error("eval", *arguments.split(), *flags)
    assert not (tmp_path / "out").exists()
