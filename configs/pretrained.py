"""Fine-tunes SmolVLM with LoRA: for a few dozen to a few thousand photos.

    captioner train --config=pretrained --config.data.annotations=captions.csv

From 500 photos of coco10k, test CIDEr is 109.0: see docs/pretrained.md.
"""

from captioner.config import Config, CrossEntropy, Model, Ranking, SelfCritical, Sweep

config = Config(
    model=Model(kind="pretrained"),
    xe=CrossEntropy(
        epochs=1,
        epochs_if_few=3,
        few_images=200,
        batch_size=8,
        learning_rate=1e-3,
        warmup=0.1,
        dropout=0.0,
        feature_dropout=0.0,
        label_smoothing=0.0,
        save_every=50,
    ),
    scst=SelfCritical(epochs=0, batch_size=8, learning_rate=1e-4, save_every=50),
    polish=Ranking(
        start_from="scst", epochs=0, batch_size=8, samples=5, learning_rate=1e-4, save_every=50
    ),
    sweep=Sweep(beam_sizes=(1, 3, 5)),
)
