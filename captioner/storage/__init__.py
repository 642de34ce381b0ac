"""What a run stores beside its checkpoints: manifests, logs and results, with migrations."""
