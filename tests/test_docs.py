"""The docs' examples run, and their links, Python names and benchmark tables are current."""

import pkgutil
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import captioner
import decoding
from benchmarks import tables
from captioner import config
from captioner.io.files import read_json
from captioner.models import kinds
from captioner.settings import flatten
from captioner.training.objective import Objective
from tests.tiny import make_random_model

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FILE_EXTENSIONS = "py|md|csv|json|jsonl|txt|png|jpg|npz|npy|tex|html|sh|tar|tsv|h5|toml|parquet"
MODULE_NAMES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for package in ("captioner", "decoding", "benchmarks")
    for path in ROOT.glob(f"{package}/**/*.py")
]


def read_examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S))


def run_examples(page):
    exec(read_examples(page), namespace := {})
    return namespace


@pytest.fixture
def photo_directory(scenes, tmp_path, monkeypatch):
    shutil.copy(scenes.parent / "0.png", tmp_path / "photo.jpg")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_every_page_with_python_examples_has_a_test():
    names = {page.stem for page in PAGES if read_examples(page)}
    tested_names = re.findall(r"^def test_(\w+)_examples", Path(__file__).read_text(), re.M)
    assert {name.lower() for name in names} <= set(tested_names)


def test_readme_examples(trained_run, photo_directory, monkeypatch, capsys):
    model = captioner.load(trained_run)
    monkeypatch.setattr(captioner, "load", lambda name: model)  # tests download nothing
    run_examples("README.md")
    assert capsys.readouterr().out == f"{model.caption('photo.jpg', beam_size=5)[0].text}\n"


@pytest.mark.slow
def test_models_examples(tmp_path, monkeypatch):
    (tmp_path / "simple.py").write_text(read_examples("docs/models.md"))
    monkeypatch.setattr(kinds, "__path__", [str(tmp_path)])
    model, features = make_random_model(kind="simple")
    hypotheses = decoding.beam_search(**model.build_search_space(features), width=3)
    assert np.isfinite(hypotheses.scores).all()


@pytest.mark.slow
def test_decoding_examples():
    namespace = run_examples("docs/decoding.md")
    hypotheses, best = namespace["hypotheses"], namespace["best"]
    assert hypotheses.tokens.shape == (2, 5, 10)
    assert best.certified.all()
    assert (best.scores >= hypotheses.scores[:, :1] - 1e-5).all()
    np.testing.assert_array_less(3, best.lengths)


def test_metrics_examples():
    namespace = run_examples("docs/metrics.md")
    assert namespace["test"]["cider"]["first"] == namespace["scores"]["cider"] > 0


def test_extending_examples():
    namespace = run_examples("docs/extending.md")
    assert isinstance(namespace["best_of"], Objective)
    assert namespace["letters"]("a cat", []) == 5


def test_training_examples(monkeypatch):
    monkeypatch.setattr("captioner.training.run.train", lambda *arguments: arguments)
    namespace = run_examples("docs/training.md")
    assert namespace["rows"][0].data.annotations == "dataset.json"
    assert namespace["brief"]("a cat", []) == pytest.approx(-0.1)


def test_evaluation_examples(trained_run, photo_directory):
    shutil.copytree(trained_run, photo_directory / "runs/a")
    model = run_examples("docs/evaluation.md")["model"]
    assert model.log_prob("photo.jpg", "a dog on a beach") < 0


def find_unresolved_names(text):
    """Returns each `module.name` in `text` that is neither a Python name nor a setting."""
    settings = flatten(config.load("study"))
    unresolved_names = []
    for name in re.findall(r"`(\w+(?:\.\w+)+)(?:\([^`]*\))?`", text):
        if name in settings or re.search(rf"\.({FILE_EXTENSIONS})$", name):
            continue
        first, _, rest = name.partition(".")
        modules = [module for module in MODULE_NAMES if module.split(".")[-1] == first]
        if modules and not any(can_resolve(f"{module}.{rest}") for module in modules):
            unresolved_names.append(name)
    return unresolved_names


def can_resolve(name):
    try:
        pkgutil.resolve_name(name)
    except AttributeError:
        return False
    return True


def test_cited_python_names_exist():
    assert find_unresolved_names("`results.find`, `runs.find_runs`") == ["results.find"]
    cited_text = "\n".join(page.read_text("utf-8") for page in PAGES)
    entry_point_groups = {"captioner.objectives"}
    assert set(find_unresolved_names(cited_text)) - entry_point_groups == set()


def test_performance_tables_match_the_benchmark_results():
    page = (ROOT / "docs/performance.md").read_text("utf-8")
    assert tables.format_scaling_table(read_json(ROOT / "results/benchmark-growth.json")) in page
    for name in ("benchmark", "benchmark-trained", "benchmark-beam5"):
        assert tables.format_peer_table(read_json(ROOT / f"results/{name}.json")) in page


def test_every_link_has_a_target():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, page
