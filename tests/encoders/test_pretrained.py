import numpy as np
import pytest

from captioner.encoders import resnet, siglip, siglip_text
from tests.encoders import reference

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("module", "precision", "tolerance"),
    [(siglip, "float32", 1e-4), (siglip, "bfloat16", 0.05), (resnet, "float32", 1e-4)],
)
def test_features_match_transformers(tmp_path, module, precision, tolerance):
    reference.skip_unless_cached(module)
    reference.draw_test_image().save(tmp_path / "image.png")
    (features,) = np.asarray(
        module.ENCODER.load(precision)(module.ENCODER.read(tmp_path / "image.png")[None])
    )
    expected = np.load(reference.REFERENCE_DIRECTORY / f"{module.__name__.rpartition('.')[2]}.npy")
    assert features.shape == module.ENCODER.shape
    for regions in (slice(1), slice(1, None)):
        error = np.linalg.norm(features[regions, ::8] - expected[regions])
        assert error < tolerance * np.linalg.norm(expected[regions])


def test_text_embeddings_match_transformers():
    reference.skip_unless_cached(siglip, "tokenizer.json")
    embeddings = siglip_text.get_text_embedder("float32")(reference.TEXTS)
    errors = np.linalg.norm(
        embeddings - np.load(reference.REFERENCE_DIRECTORY / "siglip_text.npy"), axis=-1
    )
    assert errors.max() < 5e-4  # unit vectors, stored in float16
