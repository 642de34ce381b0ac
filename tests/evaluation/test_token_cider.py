import jax
import numpy as np

from captioner.evaluation.token_cider import build_training_cider, compute_pairwise_cider
from captioner.metrics import ngrams
from captioner.models.vocabulary import Vocabulary
from decoding import Hypotheses


def test_mean_pairwise_cider_equals_cider_with_the_samples_as_references():
    rng, vocabulary = np.random.default_rng(0), Vocabulary(("<eos>", "<unk>", *"abcd"))

    def make_hypotheses(width):
        lengths = rng.integers(1, 9, (6, width))
        tokens = rng.integers(2, 6, (6, width, 8)) * (np.arange(8) < lengths[..., None] - 1)
        return Hypotheses(tokens, lengths, *[None] * 5)

    candidates, samples = make_hypotheses(3), make_hypotheses(4)
    references = [list(map(vocabulary.decode, image_tokens)) for image_tokens in samples.tokens]
    cider = build_training_cider(vocabulary, references)
    matches = ngrams.match_ngrams(
        cider.references, np.arange(6), candidates.tokens, candidates.lengths
    )
    expected = cider(np.arange(6), matches, candidates.lengths)
    assert expected.max() > 1
    actual = jax.jit(compute_pairwise_cider)(cider, candidates, samples).mean(axis=-1)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
