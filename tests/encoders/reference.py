"""Records the outputs of `transformers` for a test image and texts, for `test_pretrained.py`.

It needs torch, transformers, sentencepiece and protobuf: python tests/encoders/reference.py
"""

from pathlib import Path

import numpy as np
from huggingface_hub import try_to_load_from_cache
from PIL import Image

REFERENCE_DIRECTORY = Path(__file__).parent
TEXTS = [
    "a dog runs on a beach",
    "  A child's black/white T-shirt (torn),\tat 10:30!",
    "Un café « crème » 一只猫 🐕",
    "",
    "a very " * 40 + "long caption",
]


def skip_unless_cached(module, file_name="model.safetensors"):
    import pytest

    if not try_to_load_from_cache(module.REPOSITORY, file_name, revision=module.REVISION):
        pytest.skip(f"{module.REPOSITORY} is not in the Hugging Face cache")


def draw_test_image():
    y, x = np.mgrid[:180, :300]
    return Image.fromarray(
        np.uint8(np.stack([x * y // 64, x + 2 * y, (x // 20 ^ y // 30) * 40], -1) % 256)
    )


if __name__ == "__main__":
    import torch
    from transformers import (
        ConvNextImageProcessorPil,
        ResNetModel,
        SiglipImageProcessorPil,
        SiglipTextModel,
        SiglipTokenizer,
        SiglipVisionModel,
    )

    name = "google/siglip-base-patch16-224"
    inputs = SiglipImageProcessorPil.from_pretrained(name)(
        images=draw_test_image(), return_tensors="pt"
    )
    with torch.no_grad():
        output = SiglipVisionModel.from_pretrained(name)(**inputs)
    grid = torch.nn.functional.avg_pool2d(output.last_hidden_state[0].T.reshape(-1, 14, 14), 2)
    np.save(
        REFERENCE_DIRECTORY / "siglip.npy",
        torch.cat([output.pooler_output, grid.flatten(1).T])[:, ::8].numpy(),
    )

    tokens = SiglipTokenizer.from_pretrained(name)(
        TEXTS, padding="max_length", truncation=True, return_tensors="pt"
    )
    with torch.no_grad():
        output = SiglipTextModel.from_pretrained(name)(tokens.input_ids)
    np.save(
        REFERENCE_DIRECTORY / "siglip_text.npy",
        torch.nn.functional.normalize(output.pooler_output).numpy(),
    )

    name, resized = (
        "microsoft/resnet-50",
        draw_test_image().resize((224, 224), Image.Resampling.BICUBIC),
    )
    inputs = ConvNextImageProcessorPil.from_pretrained(name)(
        resized, do_resize=False, return_tensors="pt"
    )
    with torch.no_grad():
        output = ResNetModel.from_pretrained(name)(**inputs)
    maps = [output.pooler_output[0].flatten(1).T, output.last_hidden_state[0].flatten(1).T]
    np.save(REFERENCE_DIRECTORY / "resnet.npy", torch.cat(maps)[:, ::8].numpy())
