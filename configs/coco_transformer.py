"""A Transformer on COCO, from bottom-up regions, with the leave-one-out baseline (Luo, 2020).

    captioner train --config=coco_transformer --config.data.annotations=dataset_coco.json \\
        --config.data.images=FEATURE_DIRECTORY

ImageCaptioning.pytorch's test CIDEr: 112.6 after XE and 130.3 after SCST. Untested at full scale.
The sizes are the base Transformer's. The epoch counts and learning rates are not the paper's.
"""

from captioner.config import Config, CrossEntropy, Data, Model, SelfCritical

config = Config(
    data=Data(encoder="precomputed", regions=100, features=2048),
    model=Model(layers=6, encoder_layers=6, size=512, heads=8, feed_forward=2048),
    xe=CrossEntropy(
        epochs=15,
        learning_rate=3e-4,
        warmup=0.1,
        decay="inverse_sqrt",
        label_smoothing=0.0,
        dropout=0.1,
        feature_dropout=0.0,
    ),
    scst=SelfCritical(epochs=25, learning_rate=1e-5, decay="none"),
)
