"""Att2in on COCO (Rennie et al., 2017).

    captioner train --config=coco_att2in --config.data.annotations=dataset_coco.json

Published test CIDEr, greedy: 99.0 after XE and 111.3 after SCST. Untested at full scale.
The paper uses ResNet-101 on uncropped images. Epochs, batch size and dropout are not the paper's.
"""

from captioner.config import Config, CrossEntropy, Data, Model, SelfCritical

config = Config(
    data=Data(encoder="resnet"),
    model=Model(kind="att2in", size=512),
    xe=CrossEntropy(
        epochs=30,
        learning_rate=5e-4,
        decay="step",
        decay_rate=0.8,
        decay_every=3,
        sampling_step=0.05,
        sampling_every=5,
        sampling_max=0.25,
        label_smoothing=0.0,
        dropout=0.5,
        feature_dropout=0.0,
    ),
    scst=SelfCritical(epochs=20, learning_rate=5e-5, decay="none", baseline="greedy"),
)
