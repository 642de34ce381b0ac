"""The study's XE, SCST and ranking on SmolVLM, scaled down for a CPU.

    captioner study --config=study_pretrained --config.data.annotations=karpathy.json \\
        --seeds=1 --others= --nocontrols --noexact --config.sweep.beam_sizes=1,2,3,5,10

Each stage trains for one epoch on 500 images. docs/study.md has the results.
"""

from dataclasses import replace

from captioner.config import Config, Data, Ranking, load

pretrained = load("pretrained")
config = Config(
    data=Data(first_train=500, first_val=200),
    model=pretrained.model,
    xe=pretrained.xe,
    scst=replace(pretrained.scst, epochs=1, save_every=10),
    rank=Ranking(epochs=1, batch_size=8, samples=5, learning_rate=1e-4, save_every=10),
)
