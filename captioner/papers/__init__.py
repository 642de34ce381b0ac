"""Reproduces papers' tables, with captioner's results next to the published ones.

Each table module defines `DATASET_NAME`, the `SYSTEMS` to train, and `make_table`. The `systems`
module trains and scores them.
"""
