"""UCM-Captions: 2,100 aerial images. It suits every `--config.model.kind`.

    captioner train --config=ucm --config.data.annotations=ucm/dataset.json

The Transformer's test CIDEr at width 5 and alpha 0.7 is 379.8 after XE and 375.2 after SCST.
"""

from captioner.config import Config, CrossEntropy, Data, SelfCritical, Sweep

config = Config(
    data=Data(min_word_count=1),
    xe=CrossEntropy(epochs=15, learning_rate=2e-3, warmup=0.05, weight_decay=0.1),
    scst=SelfCritical(epochs=10, learning_rate=2e-4),
    sweep=Sweep(beam_sizes=(1, 2, 3, 5, 10, 20)),
)
