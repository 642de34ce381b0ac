"""The demo: synthetic scenes, with nothing to download.

    captioner train

Greedy test CIDEr is about 171 after XE, 180 after SCST and 179 after `polish`. At width 10, XE
falls to about 153.
"""

from captioner.config import Config, CrossEntropy, Data, Model, Ranking, SelfCritical, Sweep

config = Config(
    data=Data(scenes=6000, encoder="patches"),
    model=Model(layers=1, size=96, heads=4, feed_forward=256),
    xe=CrossEntropy(
        epochs=10,
        learning_rate=4e-3,
        warmup=0.05,
        dropout=0.0,
        feature_dropout=0.0,
        label_smoothing=0.0,
    ),
    scst=SelfCritical(epochs=2, learning_rate=3e-4),
    polish=Ranking(start_from="scst", epochs=1, samples=4),
    sweep=Sweep(beam_sizes=(1, 3, 5, 10)),
)
