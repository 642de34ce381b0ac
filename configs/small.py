"""A Transformer trained from scratch, for about 1,000 to 10,000 images on a CPU.

    captioner train --config=configs/small.py --config.data.annotations=dataset.json

On coco10k, test CIDEr is 109.2 after XE, 116.1 after SCST and 118.4 after `polish`, which does
not improve on SCST in every run: see docs/recipe.md.
"""

from captioner.config import Config, CrossEntropy, Data, Model, Ranking, SelfCritical

config = Config(
    data=Data(encoder="siglip", min_word_count=5),
    model=Model(layers=2, size=256, heads=4, feed_forward=1024),
    xe=CrossEntropy(
        epochs=12,
        epochs_if_few=36,
        learning_rate=1.5e-3,
        warmup=0.05,
        weight_decay=0.3,
        dropout=0.3,
        feature_dropout=0.5,
    ),
    scst=SelfCritical(epochs=10, learning_rate=1.5e-4, samples=5, baseline="leave_one_out"),
    polish=Ranking(
        start_from="scst",
        epochs=2,
        learning_rate=2e-4,
        samples=8,
        dropout=0.1,
        feature_dropout=0.3,
        xe_weight=0.2,
        reward="unsupported",
        reward_weights=(0.3,),
    ),
)
