"""Records the output of `generate` in `transformers` on small Markov chains, for `test_rules.py`.

Requires torch and transformers: python tests/decoding/transformers_reference.py
"""

import json
import random
from pathlib import Path

import numpy as np

RECORDING_PATH = Path(__file__).with_name("generate.json")
VOCAB_SIZE, MAX_LENGTH, EOS, BOS = 9, 8, 0, 1
CASES = [(seed, width, alpha) for seed in range(6) for width in (2, 4) for alpha in (0.0, 1.0)]


def make_transition_logits(seed):
    """Returns logits as `[position, last_token, next_token]`. The last position forces EOS."""
    rng = random.Random(seed)
    logits = np.float32([4 * rng.random() for _ in range(MAX_LENGTH * VOCAB_SIZE**2)])
    logits = logits.reshape(MAX_LENGTH, VOCAB_SIZE, VOCAB_SIZE)
    logits[-1, :, EOS] = 100
    return logits


if __name__ == "__main__":
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=VOCAB_SIZE, n_embd=4, n_layer=1, n_head=1, bos_token_id=BOS, eos_token_id=EOS
    )
    model, records = GPT2LMHeadModel(config).eval(), []
    for seed, width, alpha in CASES:
        table = torch.tensor(make_transition_logits(seed)).log_softmax(-1)
        output = model.generate(
            torch.tensor([[BOS]]),
            logits_processor=[lambda ids, _, table=table: table[ids.shape[1] - 1, ids[:, -1]]],
            num_beams=width,
            num_return_sequences=width,
            length_penalty=alpha,
            early_stopping="never",
            max_new_tokens=MAX_LENGTH,
            pad_token_id=EOS,
            output_scores=True,
            return_dict_in_generate=True,
        )
        tokens = [row[1 : row.index(EOS) + 1] for row in output.sequences.tolist()]
        records.append([tokens, [round(score, 5) for score in output.sequences_scores.tolist()]])
    RECORDING_PATH.write_text("[\n" + ",\n".join(map(json.dumps, records)) + "\n]\n")
