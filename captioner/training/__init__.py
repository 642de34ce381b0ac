"""The training loop, its objectives, and the multi-stage run that calls it."""
