import functools
import pkgutil
import re
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

import decoding
from benchmarks import accelerator, agreement, harness, interchange, jobs, trials
from benchmarks.harness import Implementation, Job, Trial
from benchmarks.peers import cider
from benchmarks.workload import QUICK


def make_constant_implementation(name, output, **requirements):
    """Returns an implementation whose trial returns `output`."""
    settings = {"run": functools.partial(float, output)}
    return Implementation(name, "benchmarks.harness:Trial", settings, **requirements)


def make_job(*peers):
    return Job(description="", implementations=[make_constant_implementation("ours", 16), *peers])


def test_ratio_divides_fastest_peer_variant_by_default_precision():
    medians = [("ours", 2), ("ours_float32", 1), ("peer", 9), ("peer", 6), ("peer", 7)]
    job_record = {"contestants": [{"side": name, "median": median} for name, median in medians]}
    assert harness.compute_ratios({"beam": job_record}) == {"beam_vs_peer": 3}


@pytest.mark.slow
def test_missing_and_failing_peers_are_reported_and_have_no_ratio():
    job = make_job(
        make_constant_implementation("absent", 16, required_modules=["no_such_module"]),
        Implementation("broken", "math:sqrt"),
        make_constant_implementation("peer", 16),
    )
    job_record = harness.measure_job(job, round_count=2)
    assert job_record["missing"] == {"absent": ["no_such_module"]}
    assert "TypeError" in job_record["failed"]["broken"]
    assert [len(record["seconds"]) for record in job_record["contestants"]] == [2, 2]
    assert list(harness.compute_ratios({"job": job_record})) == ["job_vs_peer"]


@pytest.mark.slow
def test_mismatched_outputs_raise():
    with pytest.raises(AssertionError, match="Output mismatch"):
        harness.measure_job(make_job(make_constant_implementation("peer", 15)), round_count=1)


@pytest.mark.parametrize(("is_cold_start", "expected"), [(False, 10 * 5), (True, 5 + 9 * 2)])
def test_scaled_trial_counts_compilation_once(monkeypatch, is_cold_start, expected):
    clock = iter([0, 5, 5, 7])
    implementation = Implementation("ours", "", is_cold_start=is_cold_start)
    worker_state = implementation, Trial(lambda: 1, scale=10), None
    monkeypatch.setattr(harness, "_worker_state", worker_state, raising=False)
    monkeypatch.setattr(time, "perf_counter", lambda: next(clock))
    assert harness._measure_round().seconds == expected


@pytest.mark.parametrize("job_name", jobs.JOBS)
def test_every_trial_factory_exists(monkeypatch, tmp_path, job_name):
    """Reads the source, since importing a peer's module requires the peer."""

    def fake_export(function_name, workload, *arguments):
        assert callable(pkgutil.resolve_name(f"benchmarks.trained_run:{function_name}"))
        return 1 if arguments else workload

    monkeypatch.setattr(jobs, "_call_in_subprocess", fake_export)
    for implementation in jobs.JOBS[job_name](QUICK, tmp_path).implementations:
        module_name, function_name = implementation.trial_factory.split(":")
        path = Path(__file__).parents[1] / f"{module_name.replace('.', '/')}.py"
        assert re.search(rf"^def {function_name}\(", path.read_text("utf-8"), re.MULTILINE)


@pytest.mark.slow
def test_compiled_reward_matches_plain_python_cider(monkeypatch):
    monkeypatch.setattr(trials.runtime, "tune", lambda: None)
    expected = cider.make_reward_trial(QUICK).run()
    assert np.min(expected) > 0
    np.testing.assert_allclose(trials.make_reward_trial(QUICK).run(), expected, rtol=1e-4)


def test_mismatch_fraction_compares_the_common_prefix_of_images():
    output, expected = np.array([[1, 9], [4, 5]]), np.array([[1, 2, 3], [4, 5, 6]])
    assert harness._compute_mismatch_fraction(output, expected) == 0.25


def test_peer_hypotheses_are_ranked_by_gnmt_score():
    hypotheses = [([2] * 2, -3.0), ([2] * 9, -4.0), ([2] * 14, -5.2)]
    alphas = [0.0, 0.7, 1.5]
    scores = [
        [decoding.gnmt(alpha)(log_prob, len(tokens) + 1) for tokens, log_prob in hypotheses]
        for alpha in alphas
    ]
    assert np.argmax(scores, axis=1).tolist() == [0, 1, 2]
    expected = [[interchange.hash_caption(tokens)] for tokens, _ in hypotheses]
    assert interchange.hash_best_captions([hypotheses], alphas) == expected


@pytest.mark.parametrize(
    ("edited_filename", "old", "new"),
    [
        ("", "", ""),
        ("metrics.jsonl", '"reward": ', '"reward": 1'),
        ("captions.json", '": "', '": "x'),
    ],
)
def test_agreement_detects_changed_curves_and_captions(
    trained_run, tmp_path, edited_filename, old, new
):
    for name in ("cpu", "device"):
        shutil.copytree(trained_run / "sweep", tmp_path / name / "searched")
        shutil.copy(trained_run / "metrics.jsonl", tmp_path / name)
    for path in (tmp_path / "device").rglob(edited_filename) if edited_filename else ():
        path.write_text(path.read_text().replace(old, new))
    report = agreement.compare_runs(tmp_path / "cpu", tmp_path / "device")
    assert report["agree"] == (not edited_filename)


@pytest.mark.parametrize(
    ("last_statement", "status"),
    [
        ("", "finished"),
        ("1 / 0", "failed"),
        pytest.param("time.sleep(60)", "timed out", marks=pytest.mark.slow),
    ],
)
def test_accelerator_step_returns_partial_results_for_any_status(last_statement, status):
    script = "import sys, time; print('{\"ratio\": 2}', file=open(sys.argv[1][6:], 'w'))\n"
    timeout_seconds = 2 if status == "timed out" else 60
    step = accelerator.run_step(["-c", script + last_statement], timeout_seconds)
    assert (step["status"], step["ratio"]) == (status, 2)
