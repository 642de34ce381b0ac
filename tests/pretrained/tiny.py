"""A SmolVLM with random weights, in the Hugging Face layout. It does not import captioner."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL_TOKENS = [
    "<|im_start|>",
    "<|im_end|>",
    "<fake_token_around_image>",
    "<global-img>",
    "<image>",
    "<end_of_utterance>",
]
SUBWORDS = " a| the| and| is| of| red| green| blue| yellow| small| large"
SUBWORDS += "| cir|cle| squ|are| tri|angle"
TEXT_SIZE, MLP_SIZE, VISION_SIZE, LAYER_COUNT = 24, 40, 16, 2
PREPROCESSOR_CONFIG = {
    "image_processor_type": "Idefics3ImageProcessor",
    "resample": 2,
    "image_mean": [0.48, 0.45, 0.4],
    "image_std": [0.23, 0.3, 0.4],
    "max_image_size": {"longest_edge": 24},
}


def build_tokenizer():
    vocab, merges = sorted(pre_tokenizers.ByteLevel.alphabet()), []
    for subword in SUBWORDS.replace(" ", "Ġ").split("|"):
        for end in range(2, len(subword) + 1):
            if subword[:end] not in vocab:
                vocab.append(subword[:end])
                merges.append((subword[: end - 1], subword[end - 1]))
    tokenizer = Tokenizer(models.BPE({text: n for n, text in enumerate(vocab)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return tokenizer


def get_weight_shapes(vocab):
    text = {"embed_tokens": (vocab, TEXT_SIZE), "norm": (TEXT_SIZE,)}
    vision = {
        "embeddings.patch_embedding": (VISION_SIZE, 3, 4, 4),
        "post_layernorm": (VISION_SIZE,),
    }
    for n in range(LAYER_COUNT):
        layer = {"input_layernorm": (TEXT_SIZE,), "post_attention_layernorm": (TEXT_SIZE,)}
        layer |= {
            f"self_attn.{k}_proj": (TEXT_SIZE // (2 if k in "kv" else 1), TEXT_SIZE) for k in "qkvo"
        }
        layer |= {"mlp.gate_proj": (MLP_SIZE, TEXT_SIZE), "mlp.up_proj": (MLP_SIZE, TEXT_SIZE)}
        layer |= {"mlp.down_proj": (TEXT_SIZE, MLP_SIZE)}
        text |= {f"layers.{n}.{name}": shape for name, shape in layer.items()}
        layer = {f"self_attn.{k}_proj": (VISION_SIZE, VISION_SIZE) for k in ("q", "k", "v", "out")}
        layer |= {"layer_norm1": (VISION_SIZE,), "layer_norm2": (VISION_SIZE,)}
        layer |= {"mlp.fc1": (MLP_SIZE, VISION_SIZE), "mlp.fc2": (VISION_SIZE, MLP_SIZE)}
        vision |= {f"encoder.layers.{n}.{name}": shape for name, shape in layer.items()}
    return {
        **{f"model.text_model.{name}.weight": shape for name, shape in text.items()},
        **{f"model.vision_model.{name}.weight": shape for name, shape in vision.items()},
        **{f"model.vision_model.{name}.bias": shape[:1] for name, shape in vision.items()},
        "model.vision_model.embeddings.position_embedding.weight": (36, VISION_SIZE),
        "model.connector.modality_projection.proj.weight": (TEXT_SIZE, 4 * VISION_SIZE),
        "lm_head.weight": (vocab, TEXT_SIZE),
    }


def write_model(directory):
    directory.mkdir(exist_ok=True)
    (tokenizer := build_tokenizer()).save(str(directory / "tokenizer.json"))
    vocab, eos = tokenizer.get_vocab_size(), tokenizer.token_to_id("<end_of_utterance>")
    rng = np.random.RandomState(0)
    weights = {
        name: rng.normal(size=shape) * np.prod(shape[1:]) ** -0.5
        for name, shape in get_weight_shapes(vocab).items()
    }
    weights["lm_head.weight"] *= 3
    weights["lm_head.weight"][eos] *= 2
    weights = {name: weight.astype(np.float32) for name, weight in weights.items()}
    save_file(weights, directory / "model.safetensors", {"format": "pt"})

    shared = {"num_hidden_layers": LAYER_COUNT, "intermediate_size": MLP_SIZE}
    text = shared | {"model_type": "llama", "hidden_size": TEXT_SIZE, "vocab_size": vocab}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rope_theta": 100.0}
    vision = shared | {"hidden_size": VISION_SIZE, "num_attention_heads": 2}
    vision |= {"image_size": 24, "patch_size": 4}
    config = {"model_type": "idefics3", "text_config": text, "vision_config": vision}
    config |= {"image_token_id": tokenizer.token_to_id("<image>"), "pad_token_id": eos - 4}
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "generation_config.json").write_text(json.dumps({"eos_token_id": eos}))
    (directory / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR_CONFIG))
    return directory


def shard_weights(directory):
    """Replaces model.safetensors with two shards and their index."""
    weights = load_file(directory / "model.safetensors")
    weight_map = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(weights)}
    for file_name in set(weight_map.values()):
        shard = {name: weights[name] for name in weights if weight_map[name] == file_name}
        save_file(shard, directory / file_name)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (directory / "model.safetensors").unlink()


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
