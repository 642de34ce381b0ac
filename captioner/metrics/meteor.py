"""METEOR 1.5 (Denkowski & Lavie, 2014) for English, with the options of pycocoevalcap.

The official jar computes the alignment statistics. The score formula is applied here, so that
stored statistics can be resampled without Java.
"""

import atexit
import contextlib
import functools
import importlib.util
import re
import shutil
import threading
from collections.abc import Sequence
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen
from typing import Any

import numpy as np

from captioner.errors import InputError
from captioner.metrics.interface import (
    Corpus,
    Metric,
    MetricUnavailableError,
    PerImageStatistics,
    safe_divide,
    tokenize_captions,
)
from captioner.metrics.tokenizer import Words

ALPHA, BETA, GAMMA, DELTA = 0.85, 0.2, 0.6, 0.75
MATCHER_WEIGHTS = np.array([1.0, 0.6, 0.8, 0.6])
"""The weights of exact, stem, synonym and paraphrase matches."""

# The layout of the jar's statistics. All but `CHUNKS` are (caption, reference) pairs.
STATISTIC_COUNT = 23
LENGTHS, FUNCTION_WORDS, MATCHES, CHUNKS, MATCHED_WORDS = np.s_[:2, 2:4, 4:20, 20, 21:]


def compute_corpus_meteor(totals: np.ndarray) -> np.ndarray:
    """Returns METEOR from summed statistics on the last axis:

        P R / (ALPHA P + (1 - ALPHA) R) * (1 - GAMMA * (chunks / m) ** BETA)

    Precision `P` and recall `R` weight content words by `DELTA` and function words by `1 - DELTA`.
    `m` is the number of matched words, averaged over caption and reference.
    """
    # Axes: matcher, word class (content or function), side (caption or reference).
    matches = totals[..., MATCHES].reshape(*totals.shape[:-1], len(MATCHER_WEIGHTS), 2, 2)
    weighted_matches = np.einsum("...mks,m,k->...s", matches, MATCHER_WEIGHTS, [DELTA, 1 - DELTA])
    weighted_lengths = DELTA * totals[..., LENGTHS] + (1 - 2 * DELTA) * totals[..., FUNCTION_WORDS]
    precision, recall = np.moveaxis(safe_divide(weighted_matches, weighted_lengths), -1, 0)
    fragmentation = safe_divide(totals[..., CHUNKS], totals[..., MATCHED_WORDS].mean(axis=-1))
    f_mean = safe_divide(precision * recall, ALPHA * precision + (1 - ALPHA) * recall)
    return f_mean * (1 - GAMMA * fragmentation**BETA)


class Meteor(Metric):
    columns = ("meteor",)
    scale = 100

    def __init__(self, corpus: Corpus):
        super().__init__(corpus)
        package = importlib.util.find_spec("pycocoevalcap")
        if not package or not package.submodule_search_locations:
            raise MetricUnavailableError(
                'METEOR is unavailable: run `pip install "captioner[meteor]"`.'
            )
        if not (java := shutil.which("java")):
            raise MetricUnavailableError("METEOR is unavailable: `java` was not found on the PATH.")
        package_directory = next(iter(package.submodule_search_locations))
        aligner = _get_aligner(java, Path(package_directory, "meteor", "meteor-1.5.jar"))
        # Cached because the cells of a sweep have mostly identical captions.
        self._compute_statistics = functools.lru_cache(2**16)(
            lambda image, words: aligner(words, corpus.words[image])
        )

    def __call__(self, images: Sequence[int], captions: Sequence[str]) -> PerImageStatistics:
        rows = list(map(self._compute_statistics, images, map(tuple, tokenize_captions(captions))))
        return {"meteor": np.array(rows).reshape(-1, STATISTIC_COUNT)}

    def each(self, images: Sequence[int], captions: Sequence[str], column: str) -> np.ndarray:
        return 100 * compute_corpus_meteor(self(images, captions)["meteor"])


class _AlignerProcess:
    """The jar as a subprocess. Starting it takes seconds, so all metrics use one instance."""

    def __init__(self, java: str, jar: Path):
        self._command = [java, "-Xmx2G", "-Dfile.encoding=UTF-8", "-jar", jar, "-", "-", "-stdio"]
        self._command += ["-l", "en", "-norm"]
        self._process: Any = None
        self._lock = threading.Lock()
        atexit.register(self._stop_process)
        try:
            self(["ready"], [["ready"]])
        except InputError as error:
            raise MetricUnavailableError(f"METEOR is unavailable. {error}") from error

    def __call__(self, caption: Words, references: Sequence[Words]) -> np.ndarray:
        """Returns the alignment statistics against the highest-scoring reference."""
        fields = (" ".join(words).replace("|||", " ") for words in (*references, caption))
        with self._lock:
            try:
                statistics = self._send_request(" ||| ".join(["SCORE", *fields]))
            except BaseException:  # after Ctrl-C, the next request would read this response
                self._stop_process()
                raise
        if statistics[CHUNKS] == 1 and (statistics[MATCHED_WORDS] == statistics[LENGTHS]).all():
            statistics[CHUNKS] = 0  # a complete match has no fragmentation penalty
        return statistics

    def _send_request(self, request: str) -> np.ndarray:
        if not self._process or self._process.poll() is not None:
            self._stop_process()
            self._process = Popen(self._command, stdin=PIPE, stdout=PIPE, stderr=STDOUT)
        process: Any = self._process
        with contextlib.suppress(BrokenPipeError):  # the process's output is the better diagnostic
            process.stdin.write(f"{request}\n".encode(errors="replace"))
            process.stdin.flush()
        diagnostics = b""
        for line in process.stdout:
            if re.fullmatch(rb"(?:[\d.]+\s+){%d}" % STATISTIC_COUNT, line):
                return np.array(line.split(), float)
            diagnostics += line
        output = diagnostics.decode(errors="replace").strip()
        raise InputError(f"The Java process exited without a result: {output:.300}")

    def _stop_process(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.communicate()


_get_aligner = functools.cache(_AlignerProcess)
