"""Image captioning in JAX: any objective, metric or model, and beam-width sweeps over them."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from captioner.api import Trained


def load(
    path: str | Path,
    code: Sequence[str | Path] | str | Path = (),
    precision: str | None = None,
    **inference_settings: Any,
) -> "Trained":
    """Loads a model for inference.

    Args:
        path: A checkpoint, a stage directory (its best checkpoint), a workdir (its best stage and
            beam size), or a pretrained model's hub name or directory.
        code: Plugin files that the checkpoint's model or encoder needs. No other file is executed.
        precision: Overrides the training precision, and may be "int8".
        **inference_settings: For a pretrained model: `prompt`, `tile` or `max_length`.
    """
    from captioner import api  # deferred, so that importing the package does not import JAX

    return api.load(path, code, precision, **inference_settings)
