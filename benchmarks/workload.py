"""The problem sizes of the benchmark jobs."""

import dataclasses

from captioner.config import Model

REGION_COUNT, FEATURE_SIZE = 50, 768
"""The shape of one image's SigLIP features."""
CAPTIONS_PER_IMAGE = 5
"""The number of references per image, and of SCST samples."""
MEAN_LENGTH, MAX_LENGTH = 11, 20
"""Caption lengths in tokens, including EOS."""
LEARNING_RATE = 1e-8
"""Small enough that sample lengths stay constant, however many steps are timed."""
STAGES = ("xe", "scst")
"""The stages of a trained run whose searches are timed together."""

Caption = list[int]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload:
    """Field names are keys of the benchmark's JSON."""

    device: str = "cpu"
    """The peers' device: "cuda" if JAX has a GPU."""
    precisions: tuple[str, ...] = ("bfloat16", "float32")
    """The matmul precisions that the hardware supports natively."""
    checkpoint: str = ""
    """A trained run's workdir, for the `real_` jobs."""
    batch: int = 32
    search_images: int = 32
    steps: int = 16
    """Decoding steps per caption."""
    decoder: Model = Model(layers=3, size=512, heads=8, feed_forward=2048)  # noqa: RUF009
    """The model of the decoding jobs."""
    decoder_vocab: int = 10_000
    widths: tuple[int, ...] = (1, 2, 3, 5, 10, 20, 50)
    alphas: tuple[float, ...] = (0.0, 0.6, 0.7)
    sweep_images: int = 1000
    trainee: Model = Model(layers=2, size=256, heads=4, feed_forward=1024)  # noqa: RUF009
    """The model of the training jobs."""
    trainee_vocab: int = 3000
    training_images: int = 2048
    timed_steps: int = 1
    """Training steps between two device synchronizations, in every implementation."""
    scored_images: int = 5000
    photos: int = 32
    matrix_side: int = 2048


_TINY_MODEL = Model(layers=1, size=64, heads=2, feed_forward=64)
QUICK = Workload(
    batch=8,
    search_images=8,
    decoder=_TINY_MODEL,
    decoder_vocab=200,
    widths=(1, 3),
    sweep_images=32,
    trainee=_TINY_MODEL,
    trainee_vocab=200,
    training_images=32,
    scored_images=50,
    photos=2,
    matrix_side=256,
)
