"""Speed benchmarks against the fastest peer libraries: `python -m benchmarks --out=FILE`."""
