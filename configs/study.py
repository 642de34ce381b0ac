"""The study's six objectives, on the model of configs/small.py. The last five start from the same
XE checkpoint, and take about equally long.

    captioner study --config=study --config.data.annotations=karpathy.json

The encoder is ResNet-50, so that the model shares no features with the SigLIP-based `image_text`
metric. docs/study.md has the results, and how these settings were chosen.
"""

from dataclasses import replace

from captioner.config import Config, MinimumRisk, Preference, Ranking, load

small = load("small")
scst = replace(small.scst, epochs=5)
config = Config(
    data=replace(small.data, encoder="resnet"),
    model=small.model,
    xe=small.xe,
    scst=scst,
    regularised=replace(scst, kl_weight=0.1),
    mrt=MinimumRisk(epochs=3, samples=8, xe_weight=0.1),
    rank=Ranking(epochs=3, samples=8, xe_weight=0.1),
    dpo=Preference(epochs=3, samples=8, xe_weight=0.1),
)
