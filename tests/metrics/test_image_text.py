import numpy as np
import pytest
from PIL import Image, ImageDraw

from captioner.encoders import siglip, siglip_text
from captioner.encoders.cache import FeatureCache
from captioner.errors import InputError
from captioner.metrics import Corpus
from captioner.metrics.scorer import Scorer
from captioner.runtime import precision
from tests.encoders.reference import skip_unless_cached

COLOURS = ["red", "blue", "green", "red"]
CAPTIONS = ["A red circle.", "a blue circle", "a blue circle", "a red circle"]
REFERENCES = [[f"a {colour} dot", "a round shape"] for colour in COLOURS]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    skip_unless_cached(siglip, "tokenizer.json")
    paths = [tmp_path_factory.mktemp("circle") / f"{colour}.png" for colour in COLOURS]
    for path, colour in zip(paths, COLOURS, strict=True):
        image = Image.new("RGB", (224, 224), "white")
        ImageDraw.Draw(image).ellipse((40, 40, 184, 184), colour)
        image.save(path)
    return Corpus(range(4), REFERENCES, paths)


@pytest.fixture
def embedded_texts(monkeypatch):
    """Records the texts that the text encoder receives."""
    texts, embed = [], siglip_text.TextEmbedder._embed

    def record_and_embed(self, batch, size):
        texts.extend(batch)
        return embed(self, batch, size)

    monkeypatch.setattr(siglip_text.TextEmbedder, "_embed", record_and_embed)
    return texts


@pytest.mark.slow
def test_reward_embeds_distinct_captions_once_and_no_references(corpus, embedded_texts):
    scorer = Scorer(corpus, ["image_text", "retrieval"])
    similarities, retrieved = scorer.score_sentences(
        [0, 1, 2], ["A red disc!", "a red disc", "a red disc"]
    )
    assert embedded_texts == ["a red disc"]
    assert (similarities.argmax(), retrieved.tolist()) == (0, [1, 0, 0])


@pytest.mark.slow
def test_scores_match_reference_formulas(corpus):
    scores = Scorer(corpus, ["image_text"])(CAPTIONS).per_image
    dtype = precision.resolve_precision("auto")
    images = FeatureCache(siglip.ENCODER, dtype).load_features(corpus.paths)[:][:, 0].astype(float)
    for index, (image, reference_texts) in enumerate(zip(images, REFERENCES, strict=True)):
        text, *references = siglip_text.get_text_embedder(dtype)(
            [CAPTIONS[index], *reference_texts]
        )
        image_score = (text @ image / np.linalg.norm(image) + 0.2) / 0.4
        harmonic_mean = 2 / (
            1 / image_score + 1 / max(text @ reference for reference in references)
        )
        assert scores["image_text"][index] == pytest.approx(100 * image_score, abs=1e-3)
        assert scores["ref_image_text"][index] == pytest.approx(100 * harmonic_mean, abs=1e-3)
    assert scores["image_text"].argmin() == 2
    assert scores["retrieval"].tolist() == [100, 100, 0, 100]  # a tie with a duplicate counts


@pytest.mark.slow
def test_new_process_reads_text_embeddings_from_the_disk_cache(corpus, embedded_texts, monkeypatch):
    scorer = Scorer(corpus, ["image_text"])
    scorer.score_sentences([1], ["a sample that is scored later"])
    captions = [*CAPTIONS[:3], "a sample that is scored later"]
    expected = scorer(captions).corpus
    embedded_texts.clear()
    monkeypatch.setattr(siglip_text, "get_text_embedder", siglip_text.TextEmbedder)
    assert Scorer(corpus, ["image_text"])(captions).corpus == expected
    assert embedded_texts == []


def test_unreadable_image_error_names_the_file(tmp_path):
    (tmp_path / "a.jpg").write_text("text")
    with pytest.raises(InputError, match=r"cannot read these images:\n.*a\.jpg"):
        Scorer(Corpus([0], [["a"]], [tmp_path / "a.jpg"]), ["image_text"])
