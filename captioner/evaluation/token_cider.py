"""CIDEr-D on the model's token ids, with the training split's document frequencies."""

from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, Float

from captioner.metrics import ngrams
from captioner.metrics.cider import Cider
from captioner.models.interface import Tokenizer
from decoding import Hypotheses


def build_training_cider(
    tokenizer: Tokenizer, references: Sequence[Sequence[str]], eos: bool = True
) -> Cider:
    """Returns CIDEr-D over the training `references`. With `eos`, EOS counts as a word.

    Without EOS, a fragment such as "a boy with a" can outscore every complete sentence.
    Out-of-vocabulary words get distinct ids, so a sampled UNK token matches none of them.
    """
    extended_tokenizer = tokenizer.extend_vocabulary(text for texts in references for text in texts)
    end = None if eos else -1
    token_ids = [[extended_tokenizer.encode(text)[:end] for text in texts] for texts in references]
    return Cider.from_references(ngrams.build_ngram_index(token_ids))


def compute_pairwise_cider(
    cider: Cider, candidates: Hypotheses, samples: Hypotheses
) -> Float[Array, "batch candidates samples"]:
    """Returns each candidate's CIDEr-D with each sample as its only reference."""
    # Only the IDF weights of these matches are used, so any training image's index will do.
    image_indices = jnp.zeros(len(samples.tokens), int)
    candidate_matches, sample_matches = (
        ngrams.match_ngrams(cider.references, image_indices, hypotheses.tokens, hypotheses.lengths)
        for hypotheses in (candidates, samples)
    )
    counts_by_order = ngrams.count_pairwise_ngrams(
        candidates.tokens, candidates.lengths, samples.tokens, samples.lengths
    )
    pairwise_matches = [
        matches._replace(reference_counts=counts)
        for matches, counts in zip(candidate_matches, counts_by_order, strict=True)
    ]
    sample_norms = cider.compute_norms(sample_matches)
    return cider.compute_similarity(
        pairwise_matches, candidates.lengths, sample_norms, samples.lengths
    )
