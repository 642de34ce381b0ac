"""Show, Attend and Tell on Flickr8k (Xu et al., 2015), sized for a CPU.

    captioner train --config=flickr8k_show_attend_tell

It downloads 1.1 GB, and needs the tfds extra. --config.model.kind=show_attend_tell_hard selects
hard attention. docs/papers.md has the scores, and the differences from the paper.
"""

from captioner.config import Config, CrossEntropy, Data, Model, SelfCritical

config = Config(
    data=Data(annotations="tfds:flickr8k", encoder="resnet"),
    model=Model(kind="show_attend_tell", size=256),
    xe=CrossEntropy(
        select_by="bleu4",
        epochs=10,
        learning_rate=6e-3,
        warmup=0.05,
        weight_decay=0.1,
        dropout=0.3,
        feature_dropout=0.3,
        label_smoothing=0.0,
    ),
    scst=SelfCritical(epochs=0),
)
