"""Seeded synthetic captions, features, images and weights, identical in every process."""

import json
from pathlib import Path

import numpy as np
from jaxtyping import Float, Float16
from PIL import Image

from benchmarks.interchange import Weights
from benchmarks.workload import (
    CAPTIONS_PER_IMAGE,
    FEATURE_SIZE,
    MAX_LENGTH,
    MEAN_LENGTH,
    REGION_COUNT,
    Caption,
    Workload,
)
from captioner.models.vocabulary import EOS, UNK


def make_vocabulary(vocab_size: int) -> list[str]:
    """Returns the word of each token id."""
    return ["<eos>", "<unk>", *(f"w{token}" for token in range(UNK + 1, vocab_size))]


def compute_zipf_probabilities(vocab_size: int) -> Float[np.ndarray, " vocab"]:
    """Returns the unigram distribution, which is zero for EOS and UNK."""
    weights = np.pad(1 / np.arange(1, vocab_size - UNK), (UNK + 1, 0))
    return weights / weights.sum()


def generate_captions(image_count: int, vocab_size: int, seed: int = 0) -> list[list[Caption]]:
    """Returns each image's captions, as token ids that end in EOS.

    Half of the tokens are copied from a per-image template that does not depend on `seed`, so that
    n-grams of every order have matches.
    """
    probabilities = compute_zipf_probabilities(vocab_size)
    template_shape = (image_count, 1, MAX_LENGTH)
    templates = np.random.default_rng(0).choice(vocab_size, template_shape, p=probabilities)
    rng, shape = np.random.default_rng([1, seed]), (image_count, CAPTIONS_PER_IMAGE, MAX_LENGTH)
    is_copied = rng.random(shape) < 0.5
    tokens = np.where(is_copied, templates, rng.choice(vocab_size, shape, p=probabilities))
    lengths = np.minimum(5 + rng.poisson(MEAN_LENGTH - 5, shape[:2]), MAX_LENGTH)
    return [
        [[*row[: length - 1], EOS] for row, length in zip(image_tokens, image_lengths, strict=True)]
        for image_tokens, image_lengths in zip(tokens.tolist(), lengths.tolist(), strict=True)
    ]


def generate_references(workload: Workload) -> list[list[Caption]]:
    return generate_captions(workload.training_images, workload.trainee_vocab)


def generate_samples(workload: Workload) -> list[list[Caption]]:
    """Returns candidate captions for the first batch of training images."""
    return generate_captions(workload.batch, workload.trainee_vocab, seed=1)


def pad_captions(captions_by_image: list[list[Caption]]) -> tuple[np.ndarray, np.ndarray]:
    """Returns tokens of shape `[images, captions, MAX_LENGTH]`, and their lengths."""
    tokens = [
        [caption + [EOS] * (MAX_LENGTH - len(caption)) for caption in captions]
        for captions in captions_by_image
    ]
    lengths = [list(map(len, captions)) for captions in captions_by_image]
    return np.array(tokens), np.array(lengths)


def generate_features(image_count: int) -> Float16[np.ndarray, "images regions features"]:
    rng = np.random.default_rng(0)
    features = np.empty((image_count, REGION_COUNT, FEATURE_SIZE), np.float16)
    for image_features in features:  # one image at a time, to bound peak memory
        image_features[:] = rng.standard_normal(image_features.shape, np.float32)
    return features


def generate_decoder_weights(workload: Workload) -> Weights:
    """Returns random decoder weights, without the feature projection."""
    size, hidden_size = workload.decoder.size, workload.decoder.feed_forward
    kernel_shapes, norm_names = {}, ["norm", "regions.summary_norm"]
    for layer in (f"layers.{index}" for index in range(workload.decoder.layers)):
        norm_names += [f"{layer}.{block}_norm" for block in ("self", "cross", "feed")]
        kernel_shapes[f"{layer}.feed_forward.expand"] = size, hidden_size
        kernel_shapes[f"{layer}.feed_forward.contract"] = hidden_size, size
        for projection in ("query", "key", "value", "output"):
            for block in ("self", "cross"):
                kernel_shapes[f"{layer}.{block}_attention.{projection}"] = size, size

    shapes = {
        "embedding": (workload.decoder_vocab, size),
        "bias": (workload.decoder_vocab,),
        "places": (workload.steps, size),
    }
    for name in norm_names:
        shapes |= {f"{name}.scale": (size,), f"{name}.bias": (size,)}
    for name, shape in kernel_shapes.items():
        shapes |= {f"{name}.kernel": shape, f"{name}.bias": shape[1:]}
    rng = np.random.default_rng(0)
    return {name: 0.03 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def calibrate_sample_lengths(
    embedding: np.ndarray,
    position_embedding: np.ndarray,
    output_bias: np.ndarray,
    residual_weights: list[np.ndarray],
) -> None:
    """Edits a random Transformer with tied embeddings in place, so that its samples have the
    references' unigram distribution and approximate length. Otherwise it would never emit EOS.

    Channel 0 of the residual stream is made to encode the position, and only the EOS logit reads
    it. `residual_weights` are the other weights whose last axis writes to the residual stream.
    """
    for weight in (embedding, *residual_weights):
        weight[..., 0] = 0
    output_bias[:] = np.log(compute_zipf_probabilities(len(output_bias)) + 1e-9)
    output_bias[EOS] = -1
    embedding[EOS] = 0
    embedding[EOS, 0] = 0.5
    position_embedding[:, 0] = np.arange(1, len(position_embedding) + 1) - MEAN_LENGTH
    position_embedding[0, 0] -= embedding[EOS, 0] * embedding.shape[1] ** 0.5  # EOS is also BOS


def write_jpeg_images(directory: Path, image_count: int) -> list[Path]:
    """Writes JPEGs that resemble COCO's: 640 by 480, multi-scale noise, and about 150 kB."""
    rng = np.random.default_rng(0)
    paths = [directory / f"{index}.jpg" for index in range(image_count)]
    for path in paths:
        shapes = [(3 * scale, 4 * scale, 3) for scale in (1, 4, 16, 64, 160)]
        octaves = [Image.fromarray(rng.integers(0, 256, shape, np.uint8)) for shape in shapes]
        pixels = np.mean([octave.resize((640, 480)) for octave in octaves], axis=0)
        Image.fromarray(pixels.astype(np.uint8)).save(path, quality=94)
    return paths


def write_coco_files(directory: Path, workload: Workload) -> tuple[Path, Path]:
    """Writes a results file and an annotations file in COCO's formats, and returns their paths."""
    vocabulary = make_vocabulary(workload.decoder_vocab)

    def detokenize(caption: Caption) -> str:
        return " ".join(vocabulary[token] for token in caption[:-1]).capitalize() + "."

    def make_entries(seed: int, caption_count: int) -> list[dict]:
        captions_by_image = generate_captions(workload.scored_images, len(vocabulary), seed)
        return [
            {"image_id": image_id, "caption": detokenize(caption)}
            for image_id, captions in enumerate(captions_by_image)
            for caption in captions[:caption_count]
        ]

    results_path, annotations_path = directory / "results.json", directory / "annotations.json"
    results_path.write_text(json.dumps(make_entries(seed=1, caption_count=1)))
    annotations = make_entries(seed=0, caption_count=CAPTIONS_PER_IMAGE)
    annotations_path.write_text(json.dumps({"annotations": annotations}))
    return results_path, annotations_path
