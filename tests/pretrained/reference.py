"""Records the outputs of `transformers` for a test image, with the tiny model and the real one.

It needs torch and transformers: python -m tests.pretrained.reference
"""

import tempfile
from pathlib import Path

import numpy as np

from tests.encoders.reference import draw_test_image
from tests.pretrained import tiny

REFERENCE_DIRECTORY, REAL_MODEL = Path(__file__).parent, "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPT, CAPTION = "Describe the image in one short sentence.", "a red circle,\nand a café"
MAX_LENGTH, BEAM_WIDTH = 16, 3
GRID_SIDES = (6, 16, 19, 20, 25, 27)


def record_outputs(name, model, image_processor, tokenizer, prompt):
    import torch

    one_tile = {"do_resize": False, "do_image_splitting": False, "return_tensors": "pt"}
    pixels = image_processor(draw_test_image(), **one_tile).pixel_values
    prompt_ids, caption_ids = (tokenizer.encode(text).ids for text in (prompt, f" {CAPTION}"))
    eos = tokenizer.token_to_id("<end_of_utterance>")
    with torch.no_grad():
        output = model(input_ids=torch.tensor([prompt_ids + caption_ids]), pixel_values=pixels)
        beams = model.generate(
            input_ids=torch.tensor([prompt_ids]),
            pixel_values=pixels,
            num_beams=BEAM_WIDTH,
            length_penalty=0.0,
            early_stopping="never",
            max_new_tokens=MAX_LENGTH,
            suppress_tokens=list(tokenizer.get_added_tokens_decoder().keys() - {eos}),
            pad_token_id=eos,
        )
    np.savez_compressed(
        REFERENCE_DIRECTORY / f"{name}.npz",
        prompt=prompt_ids,
        features=output.image_outputs.pooler_output[0].flatten(0, -2)[:, ::8].numpy(),
        logits=output.logits[0, len(prompt_ids) - 1 :, :: 1 if name == "tiny" else 64].numpy(),
        beam=beams[0, len(prompt_ids) :].numpy(),
    )


def compute_position_ids(grid_side, table_side):
    """Returns the row of a position table that `transformers` gives each patch of a grid."""
    import torch
    from transformers import Idefics3VisionConfig
    from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionEmbeddings

    config = Idefics3VisionConfig(hidden_size=1, image_size=table_side, patch_size=1)
    embeddings = Idefics3VisionEmbeddings(config).requires_grad_(False)
    embeddings.patch_embedding.bias.zero_()
    embeddings.position_embedding.weight[:, 0] = torch.arange(table_side**2)
    mask = torch.ones(1, grid_side, grid_side, dtype=torch.bool)
    return embeddings(torch.zeros(1, 3, grid_side, grid_side), mask).flatten().short().numpy()


if __name__ == "__main__":
    from transformers import AutoModelForImageTextToText, AutoProcessor, Idefics3ImageProcessorPil

    position_ids = {
        f"{side}_of_{stride * side}": compute_position_ids(side, stride * side)
        for side in GRID_SIDES
        for stride in (1, 2)
    }
    np.savez_compressed(REFERENCE_DIRECTORY / "position_ids.npz", **position_ids)

    processor = AutoProcessor.from_pretrained(REAL_MODEL)
    content = [{"type": "image"}, {"type": "text", "text": PROMPT}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    inputs = processor(text=text, images=[draw_test_image()], do_image_splitting=False)
    prompt = processor.tokenizer.decode(inputs["input_ids"][0])
    model = AutoModelForImageTextToText.from_pretrained(REAL_MODEL, dtype="float32")
    image_processor = Idefics3ImageProcessorPil.from_pretrained(REAL_MODEL)
    record_outputs("real", model, image_processor, processor.tokenizer.backend_tokenizer, prompt)

    with tempfile.TemporaryDirectory() as directory:
        model = AutoModelForImageTextToText.from_pretrained(tiny.write_model(Path(directory)))
        image_processor = Idefics3ImageProcessorPil.from_pretrained(directory)
    tiny_prompt = prompt.replace("<image>" * 64, "<image>" * 9)
    record_outputs("tiny", model, image_processor, tiny.build_tokenizer(), tiny_prompt)
