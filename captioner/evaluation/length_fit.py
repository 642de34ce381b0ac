"""One length limit for analyses that rescore outputs and references in fixed-shape arrays."""

from collections.abc import Sequence

from captioner.evaluation.decoder import Decoder
from captioner.evaluation.predict import predict
from captioner.models.caption_lengths import get_length_schedule
from captioner.models.interface import LazyFeatures


def fit_max_length(
    decoder: Decoder,
    features: LazyFeatures,
    widths: Sequence[int],
    alpha: float,
    references: Sequence[Sequence[str]],
) -> Decoder:
    """Returns a decoder whose fixed `max_length` fits the `references`, and every finished output
    of `predict` at `widths`. A model whose limit is already fixed is returned as it is."""
    model = decoder.model
    if not model.can_exceed_max_length:
        return decoder
    lengths = [len(model.tokenizer.encode(text)) for captions in references for text in captions]
    for width in set(widths):
        (hypotheses,) = predict(decoder, features, width, [alpha])
        lengths += hypotheses.lengths[hypotheses.finished].tolist()
    ceiling = get_length_schedule(model)[-1]
    return decoder.with_max_length(max(n for n in [model.max_length, *lengths] if n <= ceiling))
