"""COCO's Karpathy split, from download to sweep, on SigLIP features. It needs the tfds extra.

    captioner train --config=karpathy

It downloads 20 GB, and needs 70 GB of disk. Untested at full scale: the model size and learning
rates are untuned.
"""

from captioner.config import Config, CrossEntropy, Data, Model, SelfCritical

config = Config(
    data=Data(annotations="tfds:coco_karpathy"),
    model=Model(layers=3, size=512, heads=8, feed_forward=2048),
    xe=CrossEntropy(
        epochs=15,
        batch_size=64,
        learning_rate=5e-4,
        warmup=0.05,
        weight_decay=0.1,
        dropout=0.1,
        feature_dropout=0.2,
    ),
    scst=SelfCritical(epochs=15, batch_size=64, learning_rate=2e-5),
)
