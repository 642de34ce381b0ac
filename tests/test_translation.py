import itertools
import subprocess
import sys
from pathlib import Path

import pytest

DICTIONARY = {"un": "one", "deux": "two", "trois": "three"}


@pytest.mark.slow
def test_translation_example_learns_a_toy_language_and_attributes_errors(tmp_path):
    sentences = list(itertools.product(DICTIONARY, repeat=4))
    splits = {"train": sentences * 8, "val": [*sentences[:31], ("un", "inconnu")]}
    for split, french in splits.items():
        english = ([DICTIONARY.get(word, "unknown") for word in words] for words in french)
        (tmp_path / f"{split}.fr").write_text("\n".join(map(" ".join, french)))
        (tmp_path / f"{split}.en").write_text("\n".join(map(" ".join, english)))
    script = Path(__file__).parents[1] / "examples/translation.py"
    flags = [f"--data={tmp_path}", "--epochs=16", "--hidden_size=48", "--width=2"]
    header, row = subprocess.check_output([sys.executable, script, *flags], text=True).splitlines()
    results = dict(zip(header.split(), map(float, row.split()), strict=True))
    assert results["BLEU"] > 90
    assert (results["correct"], results["unreachable"]) == (31, 1)
