import json
import shutil

import pytest
from PIL import Image
from tokenizers import Tokenizer

from captioner.cli.main import main
from tests.pretrained import tiny


def run_check(capsys, *flags):
    """Returns the report, and whether the command succeeded."""
    try:
        main(["eval", "check", *flags])
    except SystemExit:
        return json.loads(capsys.readouterr().out), False
    return json.loads(capsys.readouterr().out), True


CSV_TEXT = """\
image,caption,split
0.png,a red ring,train
0.png,"a red
box",train
1.png,a blue ring beside a box,train
2.png,a red star,val
3.png,a ring,val
4.png,a,test
5.png,star,test
"""


@pytest.fixture
def csv_path(scenes, tmp_path):
    for number in range(9):
        shutil.copy(scenes.parent / f"{number}.png", tmp_path)
    (tmp_path / "a.csv").write_text(CSV_TEXT)
    return tmp_path / "a.csv"


def test_report_matches_manual_counts(csv_path, capsys):
    report, passed = run_check(
        capsys, f"--annotations={csv_path}", "--min_word_count=2", "--max_length=6"
    )
    assert (report["images"], report["captions"], report["problems"], passed) == (6, 7, [], True)
    assert report["splits"]["train"] == {"images": 2, "captions": 3, "drawn": False}
    assert report["caption_lengths"] == {"min": 1, "median": 3, "mean": 2.71, "max": 6}
    assert report["captions_over_max_length"] == 1
    assert report["vocabulary"] == {
        "words": 4,  # a, red, ring, box
        "training_words": 6,
        "coverage": {"train": 83.33, "val": 80, "test": 50},
    }


def test_every_problem_is_listed_with_its_line(csv_path, capsys):
    Image.open(csv_path.parent / "0.png").resize((150, 150)).save(csv_path.parent / "copy.png")
    with (csv_path.parent / "huge.png").open("wb") as file:
        file.truncate(2**30 + 1)
    rows = {
        "gone\0.png,a,train": "bad_image",
        "huge.png,a,train": "bad_image",
        "6.png,a,train,extra cell": "bad_entry",
        "7.png,a,train\n7.png,a,test": "shared_image",
        "1.png,.,train": "empty_caption",
        "8.png,a,": "no_split",
        "copy.png,a,test": "copied_image",
    }
    csv_path.write_text(CSV_TEXT + "\n".join(rows))
    report, passed = run_check(capsys, f"--annotations={csv_path}", "--min_word_count=1")
    assert not passed
    assert [(p["file"], p["line"], p["kind"], p["fatal"]) for p in report["problems"]] == [
        (str(csv_path), line, kind, line < 15)
        for line, kind in zip([10, 11, 12, 14, 15, 16, 17], rows.values(), strict=True)
    ]
    assert "the limit is" in report["problems"][1]["message"]


def test_json_problem_has_an_entry_number(scenes, tmp_path, capsys):
    (tmp_path / "a.json").write_text(scenes.read_text().replace('"17.png"', '"gone.png"'))
    flags = [f"--annotations={tmp_path}/a.json", f"--images={scenes.parent}", "--skip_bad_images"]
    report, passed = run_check(capsys, *flags)
    (problem,) = report["problems"]
    assert (problem["entry"], problem["line"]) == (18, None)
    assert (passed, report["splits"]["train"]["images"]) == (True, 47)


def test_columns_and_plugin_encoder_settings_are_flags(csv_path, capsys):
    csv_path.write_text(CSV_TEXT.replace("image,caption", "source,title"))
    (code := csv_path.with_name("mine.py")).write_text(
        "from captioner.encoders import for_images\n"
        "def encoder(*, side=4): return for_images('mine', side, (1, 3), None)\n"
    )
    flags = ["--image_column=source", "--caption_column=title", "--min_word_count=1"]
    flags += [f"--annotations={csv_path}", f"--encoder={code}:encoder", "--side=2"]
    report, passed = run_check(capsys, *flags)
    assert (report["images"], report["captions"], passed) == (6, 7, True)


def test_pretrained_config_counts_subwords(csv_path, tmp_path, capsys):
    (base := tmp_path / "base").mkdir()
    tiny.write_model(base)
    (config_path := tmp_path / "config.py").write_text(
        "from captioner.config import Config, Model\n"
        f"config = Config(model=Model(kind='pretrained', base={str(base)!r}))\n"
    )
    caption = "zyxwvu" * 6 + " qjkzx"  # 2 words, and many subwords
    csv_path.write_text(f"{CSV_TEXT}6.png,{caption},train\n")
    tokenizer = Tokenizer.from_file(str(base / "tokenizer.json"))
    token_count = len(tokenizer.encode(f" {caption}", add_special_tokens=False)) + 1
    assert token_count > 10

    flags = [f"--annotations={csv_path}", f"--config={config_path}"]
    for max_length, expected_count in [(token_count, 0), (token_count - 1, 1)]:
        report, passed = run_check(capsys, *flags, f"--max_length={max_length}")
        assert (report["length_unit"], passed) == ("subwords", True)
        assert report["captions_over_max_length"] == expected_count
