"""The Meshed-Memory Transformer on COCO, from bottom-up regions (Cornia et al., 2020).

    captioner train --config=coco_m2 --config.data.annotations=dataset_coco.json \\
        --config.data.images=coco_detections.hdf5

Published test CIDEr, beam 5: 131.2 after SCST. Untested at full scale.
As in the paper, SCST trains on beam hypotheses with their mean as the baseline, and the reward
excludes EOS. That can reward incomplete endings, so monitor `dangling` in the log. The epoch counts
are not the paper's.
"""

from captioner.config import Config, CrossEntropy, Data, Model, Options, SelfCritical

config = Config(
    data=Data(encoder="precomputed", regions=50, cut_regions=True, features=2048),
    model=Model(kind="m2", layers=3, size=512, heads=8, feed_forward=2048, memory_slots=40),
    xe=CrossEntropy(
        epochs=20,
        batch_size=10,  # images with five captions each: the paper's batch is 50 captions
        learning_rate=4.4e-4,
        warmup=0.2,
        decay="inverse_sqrt",
        label_smoothing=0.0,
        dropout=0.1,
        feature_dropout=0.0,
    ),
    scst=SelfCritical(
        epochs=20,
        batch_size=10,
        learning_rate=5e-6,
        decay="none",
        candidates="beams",
        baseline="mean",
        reward_eos=False,
    ),
    validation=Options(beam_size=5, alpha=0.0),
)
