"""Runs SmolVLM in `transformers`, as a standalone script that does not import captioner.

python benchmarks/peers/smolvlm.py MODEL PROMPT DTYPE PHOTO...

It prints the captions, and the seconds that `generate` took after the images were encoded.
"""

import json
import sys
import time

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

if __name__ == "__main__":
    model_name, prompt, dtype, *image_paths = sys.argv[1:]
    processor = AutoProcessor.from_pretrained(model_name)
    model = AutoModelForImageTextToText.from_pretrained(model_name, dtype=dtype)
    content = [{"type": "image"}, {"type": "text", "text": prompt}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    inputs = processor(
        text=[text] * len(image_paths),
        images=[[Image.open(path)] for path in image_paths],
        do_image_splitting=False,
        do_resize=False,
        return_tensors="pt",
    )
    with torch.inference_mode():
        input_ids, pixels = inputs["input_ids"], inputs["pixel_values"].to(model.dtype)
        embeddings = model.get_input_embeddings()(input_ids)
        image_features = torch.stack(list(model.get_image_features(pixels).pooler_output))
        embeddings[input_ids == model.config.image_token_id] = image_features.flatten(0, -2)
        start_time = time.perf_counter()
        sequences = model.generate(
            inputs_embeds=embeddings,
            attention_mask=inputs["attention_mask"],
            num_beams=5,
            length_penalty=0.0,
            max_new_tokens=48,
        )
        seconds = time.perf_counter() - start_time
    texts = processor.batch_decode(sequences, skip_special_tokens=True)
    captions = [caption.strip() for caption in texts]
    print(json.dumps({"seconds": seconds, "captions": captions}))
