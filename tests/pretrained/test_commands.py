import csv
import json
import re
import shutil

import numpy as np
import pytest
from pycocoevalcap.cider.cider import Cider

import captioner
from captioner import checkpoints
from captioner.cli.main import main
from captioner.config import SelfCritical
from captioner.metrics.tokenizer import tokenize
from captioner.training.reward import make_host_reward
from tests.tiny import get_cli_error, make_stage_context, read_log_rows

pytestmark = pytest.mark.slow
RANK_FLAGS = "--config.rank.epochs=1", "--config.rank.samples=2", "--config.rank.select_beam_size=2"


def fine_tune(base, scenes, workdir, *extra_flags):
    settings = {"model.base": base, "model.lora_rank": 4, "model.tile": 16, "precision": "float32"}
    settings |= {"data.annotations": scenes, "data.max_length": 20, "xe.epochs": 2}
    settings |= {"xe.learning_rate": 0.02, "sweep.beam_sizes": 2, "sweep.alphas": 0.7}
    flags = [f"--config.{name}={value}" for name, value in settings.items()]
    main(["train", *flags, f"--workdir={workdir}", *extra_flags])


@pytest.fixture(scope="module")
def fine_tuned_run(base, scenes, tmp_path_factory):
    fine_tune(base, scenes, workdir := tmp_path_factory.mktemp("fine_tuned"), *RANK_FLAGS)
    return workdir


@pytest.fixture(scope="module")
def image_paths(scenes):
    return sorted(scenes.parent.rglob("*.png"))[:2]


def test_fine_tuning_stores_adapters_base_revision_and_report(base, fine_tuned_run):
    xe_rows = [row for row in read_log_rows(fine_tuned_run) if row["stage"] == "xe"]
    losses = [row["loss"] for row in xe_rows if "loss" in row]
    assert losses[-1] < losses[0] - 0.2
    checkpoint = checkpoints.load(fine_tuned_run / "rank")
    assert {name.split(".")[-2] for name in checkpoint.weights} == {"up", "down"}
    assert checkpoint.config.model.revision == checkpoints.load(base).config.model.revision != ""
    assert checkpoint.config.model.preprocessing.startswith("bilinear mean=0.48")
    assert "data:image/jpeg" in (fine_tuned_run / "report/index.html").read_text()


def test_resume_reproduces_weights(base, scenes, fine_tuned_run, tmp_path, no_report, no_sweep):
    workdir = shutil.copytree(fine_tuned_run, tmp_path / "run")
    for deleted in ("rank", "xe/12"):
        shutil.rmtree(workdir / deleted)
    fine_tune(base, scenes, workdir)
    expected = checkpoints.load(fine_tuned_run / "xe/12").digest
    assert checkpoints.load(workdir / "xe/12").digest == expected


def test_full_fine_tuning_updates_every_language_model_weight(
    base, scenes, tmp_path, no_report, no_sweep
):
    fine_tune(base, scenes, tmp_path, "--config.model.lora_rank=0")
    initial = checkpoints.load(base).model.base_weights
    trained = checkpoints.load(tmp_path / "xe/12").weights
    assert initial.keys() == trained.keys()
    assert all((initial[name] != trained[name]).any() for name in initial)


def test_export_preserves_log_probabilities_and_history(fine_tuned_run, image_paths, tmp_path):
    checkpoint_flag = f"--checkpoint={fine_tuned_run}/xe/12"
    main(["eval", "export", checkpoint_flag, f"--out={tmp_path / 'export'}"])
    trained, exported = map(captioner.load, [fine_tuned_run / "xe/12", tmp_path / "export"])
    expected = trained.log_prob(image_paths[0], "a red circle")
    assert exported.log_prob(image_paths[0], "a red circle") == pytest.approx(expected, rel=0.02)
    histories = trained.checkpoint.history, exported.checkpoint.history
    np.testing.assert_array_equal(*(history.images for history in histories))
    assert "exists" in get_cli_error("eval", "export", checkpoint_flag, f"--out={tmp_path}")


def test_moved_base_model_is_found_by_flag_or_from_the_workdir(
    base_copy, scenes, image_paths, tmp_path, no_report, no_sweep, capsys
):
    workdir, moved_base = tmp_path / "run", tmp_path / "moved"
    fine_tune(base_copy, scenes, workdir)
    base_copy.rename(moved_base)
    caption = [
        "eval",
        "caption",
        f"--checkpoint={workdir}/xe",
        "--beam_size=1",
        str(image_paths[0]),
    ]
    export = ["eval", "export", f"--checkpoint={workdir}/xe"]
    assert "pass its new path as --base" in get_cli_error(*caption)

    main([*caption, f"--base={moved_base}"])
    main([*export, f"--base={moved_base}", f"--out={tmp_path / 'by_flag'}"])
    fine_tune(moved_base, scenes, tmp_path / "child", f"--init_from={workdir}/xe")

    fine_tune(moved_base, scenes, workdir)  # resuming records the new path
    main(caption)
    main([*export, f"--out={tmp_path / 'by_workdir'}"])
    by_flag, by_workdir = re.findall(r".*\.png\t.*", capsys.readouterr().out)
    assert by_flag == by_workdir

    (moved_base / "config.json").write_text((moved_base / "config.json").read_text() + "\n")
    assert "Revision mismatch" in get_cli_error(*caption)


def test_constraints_apply_to_words(fine_tuned_run, image_paths):
    options = {"min_words": 3, "max_words": 4, "no_repeat": 1, "ban": "the", "prefix": "a circle"}
    model = captioner.load(fine_tuned_run / "xe/12")
    for (caption,) in model.caption(image_paths, beam_size=2, **options):
        words = re.findall(rb"[a-z0-9\x80-\xff]+", caption.text.encode().lower())
        assert words[:2] == [b"a", b"circle"]
        assert 3 <= len(set(words)) == len(words) <= 4
        assert b"the" not in words


def test_truncated_caption_is_reported_and_printed_on_one_line(base, image_paths, capsys):
    options = {"beam_size": 1, "prefix": "a\nred", "min_words": 7}
    (caption,) = captioner.load(base, max_length=8).caption(image_paths[0], **options)
    assert caption.text.startswith("a\nred")
    assert not caption.finished

    flags = [f"--{name}={value}" for name, value in options.items()]
    main(["eval", "caption", f"--checkpoint={base}", "--max_length=8", *flags, str(image_paths[0])])
    output = capsys.readouterr()
    assert output.out.startswith(f"{image_paths[0]}\ta\\nred")
    assert f"max_length=8 tokens, before EOS: 1.\n  {image_paths[0]}" in output.err


def test_sweep_and_errors_accept_a_zero_shot_model(base, scenes, tmp_path):
    model_flags = [f"--checkpoint={base}", f"--annotations={scenes}", "--max_length=8"]
    search_flags = ["--strategy=mbr", "--mbr_samples=2", "--beam_sizes=2", "--alphas=0"]
    sweep = ["eval", "sweep", *model_flags, *search_flags, f"--out={tmp_path / 'sweep'}"]
    main(sweep)
    (row,) = csv.DictReader((tmp_path / "sweep/sweep.csv").read_text().splitlines())
    assert (row["stage"], row["images"]) == ("pretrained", "6")
    assert "other settings" in get_cli_error(*sweep, "--prompt=What?")
    assert "--annotations" in get_cli_error("eval", "sweep", model_flags[0])

    output_directory = tmp_path / "errors"
    main(
        ["eval", "errors", *model_flags, "--budget=4", "--beam_size=2", f"--out={output_directory}"]
    )
    assert len(json.loads((output_directory / "summary.json").read_text())["summaries"]) == 1


def test_reward_is_cider_of_the_text_for_any_tokenization(base):
    model = checkpoints.load(base).model
    references = [["A red circle.", "the circle is red"], ["a blue square"], ["a green triangle"]]
    reward = make_host_reward(
        make_stage_context(SelfCritical(reward_eos=False), model, None, references)
    )
    tokenizer, texts = model.tokenizer, ["A RED circle, zebra yak", "a blue square", "a triangle."]

    def encode_bytewise(text):
        return [tokenizer.token_bytes.index(bytes([byte])) for byte in text.encode()]

    def pad_tokens(tokens):
        return tokens + [tokenizer.eos] * (30 - len(tokens))

    def format_for_coco(captions_by_image):
        return {
            image: [" ".join(tokenize(text)) for text in captions]
            for image, captions in enumerate(captions_by_image)
        }

    encoders = tokenizer.encode, encode_bytewise
    tokens = np.array([[pad_tokens(encode(text)) for encode in encoders] for text in texts])
    candidates = format_for_coco([[text] for text in texts])
    _, expected = Cider().compute_score(format_for_coco(references), candidates)
    actual = reward(np.arange(3), tokens)
    np.testing.assert_allclose(actual, np.stack([expected] * 2, axis=1), rtol=1e-5)
    assert expected.min() > 0


def test_settings_of_another_model_kind_are_rejected(scenes):
    train = ["train", f"--config.data.annotations={scenes}"]
    assert "needs --config=pretrained" in get_cli_error(
        *train, "--config=small", "--config.model.tile=8"
    )
    message = get_cli_error(*train, "--config=pretrained", "--config.model.size=8")
    assert "has no --config.model.size" in message
