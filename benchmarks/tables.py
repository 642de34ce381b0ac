"""Prints a benchmark's JSON as the Markdown tables of docs/performance.md.

python -m benchmarks.tables results/benchmark.json
"""

import sys
from pathlib import Path

from benchmarks.harness import (
    CAPTIONER,
    CAPTIONER_FLOAT32,
    CAPTIONER_INT8,
    Record,
    get_best_medians,
)
from captioner.io.files import read_json


def format_peer_table(report: Record) -> str:
    """Returns the table of captioner's and each peer's milliseconds, and their ratio."""
    has_float32_column = report["hardware"]["default_precision"] != "float32"
    time_headers = ["Roofline", "captioner"]
    if has_float32_column:
        time_headers.append("captioner in float32")
    lines = [
        f"| Job | {' | '.join(time_headers)} | Peer | Peer time | Ratio |",
        f"|---|{'--:|' * len(time_headers)}---|--:|--:|",
    ]
    peak_flops_per_second = 1e9 * max(report["peak_gflops"].values(), default=0)
    for ratio_name, ratio in report["ratios"].items():
        name, peer = ratio_name.split("_vs_")
        job_record = report["jobs"][name.removesuffix("_int8")]
        medians, flops = get_best_medians(job_record), job_record["flops"]
        roofline = flops / peak_flops_per_second if flops and peak_flops_per_second else None
        seconds = [roofline, medians[CAPTIONER_INT8 if name.endswith("_int8") else CAPTIONER]]
        if has_float32_column:
            seconds.append(medians.get(CAPTIONER_FLOAT32))
        times = " | ".join(map(_format_milliseconds, seconds))
        peer_time = _format_milliseconds(medians[peer])
        lines.append(f"| {name} | {times} | {peer} | {peer_time} | {ratio:.2f} |")
    return "\n".join(lines)


def format_scaling_table(report: Record) -> str:
    """Returns the table of decoding time and memory by width, vocabulary size and image count."""
    lines = [
        "| Width | Vocabulary size | Images | Milliseconds | Peak MB |",
        "|--:|--:|--:|--:|--:|",
    ]
    for record in report["jobs"].get("growth", {}).get("contestants", []):
        sizes = "{width} | {vocab:,} | {images}".format(**record["settings"])
        milliseconds = _format_milliseconds(record["median"])
        lines.append(f"| {sizes} | {milliseconds} | {record['peak_host_megabytes']:,} |")
    return "\n".join(lines)


def _format_milliseconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    decimals = 1 if seconds < 0.01 else 0
    return f"{1000 * seconds:,.{decimals}f}"


if __name__ == "__main__":
    benchmark_report = read_json(Path(sys.argv[1]))
    print(format_peer_table(benchmark_report), format_scaling_table(benchmark_report), sep="\n\n")
