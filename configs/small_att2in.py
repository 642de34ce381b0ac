"""Att2in with the recipe of Rennie et al. (2017), scaled to 10,000 images and a CPU.

    captioner train --config=small_att2in --config.data.annotations=karpathy.json

docs/papers.md has the scores. configs/coco_att2in.py has the paper's sizes and learning rates.
"""

from captioner.config import Config, CrossEntropy, Data, Model, SelfCritical

config = Config(
    data=Data(encoder="resnet"),
    model=Model(kind="att2in", size=256),
    xe=CrossEntropy(
        epochs=10,
        learning_rate=8e-3,
        decay="step",
        decay_rate=0.8,
        decay_every=1,
        sampling_step=0.05,
        sampling_every=2,
        sampling_max=0.25,
        weight_decay=0.1,
        dropout=0.3,
        feature_dropout=0.4,
        label_smoothing=0.0,
    ),
    scst=SelfCritical(epochs=6, learning_rate=8e-4, baseline="greedy"),
)
