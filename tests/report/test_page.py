"""A report's files, and its HTML page in a browser."""

import json
import re
import shlex
import shutil

import pytest

from captioner.cli.main import main
from captioner.cli.report import generate_report
from captioner.report import gallery
from captioner.report import writer as report_writer
from captioner.report.drawing import render_chart
from captioner.report.table import Table
from captioner.report.tree import TreeNode
from tests.report import fake_runs
from tests.report.fake_runs import read_csv
from tests.report.test_latex import compile_in_article, compile_latex, requires_pdflatex
from tests.tiny import get_cli_error

DATASET_NAME = "=1+1 <script>50% & $_x^$|"
CAPTIONS = ["A man in a hat.", "that dog is asleep", "A dog, catching a Frisbee", "一只猫在睡觉"]


def read_markdown(report_directory):
    return (report_directory / "report.md").read_text("utf-8")


def test_a_runs_report_recommends_best_json_and_mentions_no_study_or_seeds(trained_run):
    best = json.loads((trained_run / "best.json").read_text())
    markdown = read_markdown(trained_run / "report")
    expected = "**Use {stage} at width {beam_size}, alpha {alpha:g}.".format(**best)
    assert markdown.splitlines()[2].lower().startswith(expected.lower())
    assert markdown.count("Not run") == 1
    assert not re.search(
        "seed|claim|control|study", markdown.replace(str(trained_run), ""), re.IGNORECASE
    )


def test_the_suggested_commands_add_the_missing_results(trained_run, tmp_path, monkeypatch):
    copy = shutil.copytree(
        trained_run, tmp_path / "my run", ignore=shutil.ignore_patterns("validation")
    )
    output = tmp_path / "report"
    (output / "tables").mkdir(parents=True)
    assert "tables" in get_cli_error("eval", "report", copy, f"--out={output}")
    (output / "tables").rmdir()
    monkeypatch.setattr(report_writer, "_build_gallery_context", lambda *_: {})
    generate_report([copy], output)
    commands = re.findall(r"^    captioner (eval .*)", read_markdown(output), re.MULTILINE)
    sweep_command, errors_command = map(shlex.split, commands)
    main(sweep_command)
    main([*errors_command, "--noexact"])
    (output / "tables/mine.csv").write_text("mine")
    generate_report([copy], output)
    assert "**Use " in read_markdown(output) and "Not run" not in read_markdown(output)
    assert len(read_csv(output / "tables/errors_val.csv")) == 2
    assert read_csv(output / "tables/width.csv") == read_csv(
        trained_run / "report/tables/width.csv"
    )
    assert (output / "tables/mine.csv").read_text() == "mine"


def test_a_directory_without_runs_is_rejected(tmp_path):
    assert "contains no finished run" in get_cli_error("eval", "report", tmp_path)


def make_gallery():
    tree = [TreeNode("<script>", 0, 0, 0, None, False, True, "pruned")]
    verdicts = ["threshold", "model", "search", "model"]
    cards = [
        gallery.Card("<script>", b"", [caption], [stage_card] * 2)
        for caption, verdict in zip(CAPTIONS, verdicts, strict=True)
        for stage_card in [gallery.StageCard("XE", "width 5", 0.7, verdict, "", [], tree)]
    ]
    return gallery.Gallery(cards, Table("verdicts", "", [{"Verdict": "any"}]))


@pytest.fixture(scope="module")
def report_directory(tmp_path_factory):
    """The report of two fake runs, whose data set's name has special characters."""
    directory = tmp_path_factory.mktemp("page")
    for name in ("a", "b"):
        fake_runs.write_fake_run(
            directory / name,
            lambda *_: {"slips": 1},
            fake_runs.get_no_effect,
            edit=name,
            steps={"scst": 0},
        )
        settings = json.loads((directory / name / "settings.json").read_text())["settings"]
        sources = {"data.annotations": f"{DATASET_NAME}.json"}
        fake_runs.write_record(directory / name, settings, sources)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gallery, "build_gallery", lambda *_: make_gallery())
        patch.setattr(report_writer, "render_chart", render_chart)
        return generate_report([directory], directory / "report").parent


@pytest.mark.slow
def test_user_text_is_escaped_in_every_format(report_directory):
    tables = report_directory / "tables"
    assert read_csv(tables / "width.csv")[0]["Data"] == f"'{DATASET_NAME}"
    assert list(read_csv(tables / "settings.csv")[0])[1].startswith(f"'{DATASET_NAME}")
    assert r"| =1+1 \<script\>50% \& \$\_x^\$\| |" in read_markdown(report_directory)
    assert r"50\% \& \$\_x" in (tables / "width.tex").read_text("utf-8")
    assert (report_directory / "index.html").read_text("utf-8").count("<script>") == 1


@pytest.mark.slow
@requires_pdflatex
def test_the_latex_report_and_tables_compile_without_overflow(report_directory, tmp_path):
    compile_latex(report_directory / "report.tex", tmp_path)
    compile_in_article(report_directory.glob("tables/*.tex"), tmp_path)


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=executable, args=["--disable-gpu"])


@pytest.fixture
def page(browser, report_directory):
    """The HTML page, in a phone's viewport."""
    with browser.new_context(viewport={"width": 390, "height": 800}, offline=True) as context:
        page = context.new_page()
        page.goto((report_directory / "index.html").as_uri())
        yield page


def get_visible_references(page):
    return page.locator("article:visible li").all_inner_texts()


@pytest.mark.slow
def test_the_filter_requires_every_query_word_in_full(page):
    for query, indices in [("hat", [0]), ("DOG", [1, 2]), ("frisbee  dog", [2]), ("睡觉", [3])]:
        page.fill("[name=words]", query)
        assert get_visible_references(page) == [CAPTIONS[index] for index in indices]
    page.fill("[name=words]", "dog hat")
    assert page.inner_text("output") == "0 of 4"


@pytest.mark.slow
def test_back_navigation_restores_the_filters_and_the_cards(page, report_directory):
    page.fill("[name=words]", "dog")
    page.select_option("select", "model")
    page.click("nav a")
    page.goto((report_directory / "figures/headline.png").as_uri())
    page.go_back()
    assert (page.input_value("[name=words]"), page.input_value("select")) == ("dog", "model")
    assert get_visible_references(page) == [CAPTIONS[1]]


@pytest.mark.slow
def test_every_table_can_be_downloaded_as_latex_and_csv(page, report_directory):
    tables = report_directory / "tables"
    names = page.eval_on_selector_all(".table a", "links => links.map(link => link.download)")
    assert sorted(names) == sorted(path.name for path in tables.iterdir())
    for name in ("scores.tex", "scores.csv"):
        with page.expect_download() as download:
            page.click(f"[download='{name}']")
        assert download.value.path().read_bytes() == (tables / name).read_bytes()


@pytest.mark.slow
def test_on_a_phone_the_main_scores_are_visible_and_panels_fill_the_width(page):
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    for table in ("scores", "width"):
        box = page.locator(f"#{table} td", has_text="±").first.bounding_box()
        assert box["x"] + box["width"] < 390
    widths = page.eval_on_selector_all(
        "figure img", "images => images.map(image => [image.width, image.naturalWidth])"
    )
    assert widths and all(shown > 340 and natural == 720 for shown, natural in widths)


@pytest.mark.slow
def test_on_a_phone_scrolled_tables_keep_unique_row_labels(page):
    page.eval_on_selector_all(".scroll", "boxes => boxes.forEach(box => box.scrollLeft = 9999)")
    assert page.eval_on_selector("#blandness .scroll", "box => box.scrollLeft") > 0
    blocks = page.eval_on_selector_all(
        ".table tbody",
        """blocks => blocks.map(block => [...block.querySelectorAll("[scope=row]")].map(
            label => [label.innerText, label.getBoundingClientRect().left,
                      label.getBoundingClientRect().right]))""",
    )
    for labels in blocks:
        assert len({text for text, _, _ in labels}) == len(labels) > 0
        assert all(left >= 0 and right < 200 for _, left, right in labels)


@pytest.mark.slow
def test_keyboard_focus_never_hides_under_the_filter_bar(page):
    page.set_viewport_size({"width": 700, "height": 300})
    summaries = page.locator("summary")
    summaries.last.focus()
    for _ in range(summaries.count() - 1):
        page.keyboard.press("Shift+Tab")
        form, focused = (page.locator(name).bounding_box() for name in ("form", ":focus"))
        assert focused["y"] >= form["y"] + form["height"]
