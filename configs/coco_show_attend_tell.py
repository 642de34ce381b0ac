"""Show, Attend and Tell on COCO, with soft attention (Xu et al., 2015).

    captioner train --config=coco_show_attend_tell --config.data.annotations=dataset_coco.json

Published test BLEU-4: 24.3. Untested at full scale.
The paper uses VGG on a 14 x 14 grid, and has no SCST. The model size and learning rates are not the
paper's.
"""

from captioner.config import Config, CrossEntropy, Data, Model, SelfCritical

config = Config(
    data=Data(encoder="resnet"),
    model=Model(kind="show_attend_tell", size=512),
    xe=CrossEntropy(
        epochs=20,
        batch_size=64,
        learning_rate=5e-4,
        decay="step",
        label_smoothing=0.0,
        dropout=0.5,
        feature_dropout=0.0,
    ),
    scst=SelfCritical(epochs=0, learning_rate=5e-5),
)
