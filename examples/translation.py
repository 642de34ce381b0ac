"""Search errors and model errors in French-to-English translation.

Trains a small attention RNN (Bahdanau et al., 2015) on Multi30k (Elliott et al., 2016), then prints
BLEU and the error attribution for each beam width. It imports `decoding`, but not `captioner`.

    pip install ".[examples]"
    python examples/translation.py --data=multi30k    # train.fr, train.en, val.fr and val.en
"""

import math
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import sacrebleu
from absl import app, flags
from flax import nnx
from jax import Array
from tqdm import tqdm

import decoding

DATA = flags.DEFINE_string("data", None, "Directory of the Multi30k files.", required=True)
EPOCHS = flags.DEFINE_integer("epochs", 6, "Number of training epochs.", lower_bound=1)
HIDDEN_SIZE = flags.DEFINE_integer("hidden_size", 256, "Embedding and GRU size.", lower_bound=2)
WIDTHS = flags.DEFINE_multi_integer("width", [1, 2, 5, 10, 20], "Beam widths.", lower_bound=1)
ALPHA = flags.DEFINE_float("alpha", 0.6, "Exponent of the GNMT length penalty.")
flags.register_validator(HIDDEN_SIZE, lambda size: size % 2 == 0, "It must be even.")

EOS, UNK = 0, 1  # EOS is also the BOS and padding token
TRAIN_BATCH_SIZE, EVAL_BATCH_SIZE, MAX_LENGTH = 64, 32, 40
LENGTH_BUCKETS = (12, 15, 18, 24, MAX_LENGTH)
MIN_WORD_COUNT = 3

Sentences = list[list[int]]


class LanguageData(NamedTuple):
    vocabulary: list[str]
    train_ids: Sentences
    validation_ids: Sentences
    validation_texts: list[str]


class EncodedSource(NamedTuple):
    """The encoder output, common to all hypotheses of a sentence."""

    values: Array
    keys: Array
    token_mask: Array


class Translator(nnx.Module):
    """A bidirectional GRU encoder, and a GRU decoder with attention and tied embeddings."""

    def __init__(self, french_vocab_size: int, english_vocab_size: int, size: int, rngs: nnx.Rngs):
        self.french_embedding = nnx.Embed(french_vocab_size, size, rngs=rngs)
        self.english_embedding = nnx.Embed(english_vocab_size, size, rngs=rngs)
        self.forward_gru = nnx.GRUCell(size, size // 2, rngs=rngs)
        self.backward_gru = nnx.GRUCell(size, size // 2, rngs=rngs)
        self.decoder_gru = nnx.GRUCell(size, size, rngs=rngs)
        self.key_projection = nnx.Linear(size, size, rngs=rngs)
        self.output_projection = nnx.Linear(3 * size, size, rngs=rngs)

    def encode_source(self, tokens: Array) -> tuple[EncodedSource, Array]:
        """Returns the encoded source and the decoder's initial hidden state."""
        embeddings, token_mask = embed_tokens(self.french_embedding, tokens), get_token_mask(tokens)
        zeros = jnp.zeros((len(tokens), self.forward_gru.hidden_features))
        forward_states = scan_gru(self.forward_gru, zeros, embeddings, token_mask)
        backward_states = scan_gru(self.backward_gru, zeros, embeddings, token_mask, reverse=True)
        states = jnp.concatenate([forward_states, backward_states], axis=-1)
        source = EncodedSource(states, self.key_projection(states), token_mask)
        return source, states.mean(axis=1, where=token_mask[..., None])

    def compute_logits(self, source: EncodedSource, hidden: Array, embeddings: Array) -> Array:
        """`hidden` is `[batch, n, size]`: `n` positions in training, `n` hypotheses in search."""
        scores = jnp.einsum("bnf,bsf->bns", hidden, source.keys)
        context = jax.nn.softmax(scores, where=source.token_mask[:, None]) @ source.values
        features = jnp.concatenate([hidden, context, embeddings], axis=-1)
        return self.english_embedding.attend(jnp.tanh(self.output_projection(features)))

    def decode_step(
        self, source: EncodedSource, hidden: Array, tokens: Array, position: Array
    ) -> tuple[Array, Array]:
        """A `decoding.Step` once `source` is bound. Its state is the GRU's hidden state."""
        embeddings = embed_tokens(self.english_embedding, tokens)
        hidden, _ = self.decoder_gru(hidden, embeddings)
        return self.compute_logits(source, hidden, embeddings), hidden


def embed_tokens(embedding: nnx.Embed, tokens: Array) -> Array:
    return embedding(tokens) * embedding.features**0.5


def get_token_mask(tokens: Array) -> Array:
    """Masks padding. Position 0 is always kept: it is BOS, or the only token of an empty source."""
    return (tokens != EOS).at[:, 0].set(True)


def scan_gru(
    cell: nnx.GRUCell, initial_state: Array, inputs: Array, token_mask: Array, reverse: bool = False
) -> Array:
    """Returns the hidden state at every position. Padding leaves the state unchanged."""

    def update_state(state: Array, step_inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        embeddings, mask = step_inputs
        state = jnp.where(mask[:, None], cell(state, embeddings)[0], state)
        return state, state

    time_major_inputs = inputs.swapaxes(0, 1), token_mask.T
    _, states = jax.lax.scan(update_state, initial_state, time_major_inputs, reverse=reverse)
    return states.swapaxes(0, 1)


def compute_loss(model: Translator, french: Array, english: Array) -> Array:
    """Returns the mean token cross-entropy under teacher forcing."""
    inputs = jnp.roll(english, 1, axis=1)  # every row ends in EOS, which becomes its BOS
    token_mask = get_token_mask(inputs)
    source, initial_state = model.encode_source(french)
    embeddings = embed_tokens(model.english_embedding, inputs)
    hidden = scan_gru(model.decoder_gru, initial_state, embeddings, token_mask)
    logits = model.compute_logits(source, hidden, embeddings)
    return optax.softmax_cross_entropy_with_integer_labels(logits, english).mean(where=token_mask)


def train_model(model: Translator, french: Sentences, english: Sentences) -> Translator:
    rng, steps_per_epoch = np.random.default_rng(0), math.ceil(len(french) / TRAIN_BATCH_SIZE)
    total_steps = max(EPOCHS.value * steps_per_epoch, 20)
    schedule = optax.cosine_onecycle_schedule(total_steps, peak_value=4e-3, pct_start=0.1)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule, weight_decay=0.3))

    @jax.jit
    def train_step(model: Translator, opt_state: optax.OptState, *batch: Array) -> tuple:
        loss, gradients = jax.value_and_grad(compute_loss)(model, *batch)
        updates, opt_state = optimizer.update(gradients, opt_state, model)
        return optax.apply_updates(model, updates), opt_state, loss

    opt_state = optimizer.init(model)
    lengths = np.array([max(map(len, pair)) for pair in zip(french, english, strict=True)])
    for epoch in range(EPOCHS.value):
        # Length bucketing: sort by length with random ties, then shuffle the batches.
        order = np.argsort(lengths + rng.random(len(lengths)))
        batches = rng.permutation(np.resize(order, (steps_per_epoch, TRAIN_BATCH_SIZE)))
        for indices in (progress_bar := tqdm(batches, f"Epoch {epoch + 1}", mininterval=5)):
            length = min(bucket for bucket in LENGTH_BUCKETS if bucket > lengths[indices].max())
            sources = pad_sentences([french[index] for index in indices], length)
            targets = pad_sentences([english[index] for index in indices], length)
            model, opt_state, loss = train_step(model, opt_state, sources, targets)
            progress_bar.set_postfix(loss=float(loss), refresh=False)
    return model


@jax.jit(static_argnames="width")
def translate_and_attribute(
    model: Translator, french: Array, english: Array, english_lengths: Array, width: int
) -> tuple[Array, Array]:
    """Returns each sentence's translation and its `decoding.Verdict`."""
    source, initial_state = model.encode_source(french)
    search_arguments = {
        "step": jax.tree_util.Partial(model.decode_step, source),
        "state": initial_state,
        "max_length": MAX_LENGTH,
        "bos": EOS,
        "eos": EOS,
        "length_penalty": decoding.gnmt(ALPHA.value),
        "constraint": decoding.ban([UNK]),
    }
    hypotheses = decoding.beam_search(**search_arguments, width=width)
    references, _ = decoding.rescore(
        **search_arguments, tokens=english[:, None], lengths=english_lengths[:, None]
    )
    verdicts, _ = decoding.attribute(hypotheses, references)
    return hypotheses.tokens[:, 0], verdicts


def pad_sentences(sentences: Sentences, length: int) -> np.ndarray:
    return np.array([(sentence + [EOS] * length)[:length] for sentence in sentences])


def load_language(language: str) -> LanguageData:
    paths = [Path(DATA.value, f"{split}.{language}") for split in ("train", "val")]
    if missing := [str(path) for path in paths if not path.is_file()]:
        raise SystemExit(f"error: file not found: {', '.join(missing)}.")
    splits = (path.read_text("utf-8-sig").lower().splitlines() for path in paths)
    train, validation = ([re.findall(r"\w+|\S", line) for line in lines] for lines in splits)
    counts = Counter(word for words in train for word in words)
    vocabulary = ["<eos>", "<unk>", *(word for word in counts if counts[word] >= MIN_WORD_COUNT)]
    ids = {word: token for token, word in enumerate(vocabulary)}
    return LanguageData(
        vocabulary=vocabulary,
        train_ids=[[ids.get(word, UNK) for word in words[: MAX_LENGTH - 1]] for words in train],
        validation_ids=[[ids.get(word, UNK) for word in words] for words in validation],
        validation_texts=[" ".join(words) for words in validation],
    )


def evaluate_width(
    model: Translator, french: LanguageData, english: LanguageData, width: int
) -> tuple[float, np.ndarray]:
    """Returns the validation BLEU at beam `width`, and the verdict on every sentence."""
    inputs = (
        pad_sentences(french.validation_ids, MAX_LENGTH),
        pad_sentences(english.validation_ids, MAX_LENGTH),
        np.array([len(ids) + 1 for ids in english.validation_ids]),
    )
    outputs = []
    for start in range(0, len(french.validation_ids), EVAL_BATCH_SIZE):
        batch = (array[start : start + EVAL_BATCH_SIZE] for array in inputs)
        outputs.append(translate_and_attribute(model, *batch, width))
    tokens, verdicts = map(np.concatenate, zip(*outputs, strict=True))
    texts = [" ".join(english.vocabulary[token] for token in row[row != EOS]) for row in tokens]
    bleu = sacrebleu.corpus_bleu(texts, [english.validation_texts], tokenize="none", force=True)
    return bleu.score, verdicts


def main(_: list[str]) -> None:
    french, english = load_language("fr"), load_language("en")
    french_counts = len(french.train_ids), len(french.validation_ids)
    english_counts = len(english.train_ids), len(english.validation_ids)
    if french_counts != english_counts:
        raise SystemExit(
            f"error: the (train, val) line counts differ: {french_counts} in French, "
            f"{english_counts} in English."
        )
    vocab_sizes = len(french.vocabulary), len(english.vocabulary)
    model = Translator(*vocab_sizes, HIDDEN_SIZE.value, nnx.Rngs(0))
    model = train_model(model, french.train_ids, english.train_ids)

    print("width   BLEU" + "".join(f"{verdict.name.lower():>13}" for verdict in decoding.Verdict))
    for width in WIDTHS.value:
        bleu, verdicts = evaluate_width(model, french, english, width)
        counts = "".join(f"{(verdicts == verdict).sum():13}" for verdict in decoding.Verdict)
        print(f"{width:5} {bleu:6.1f}{counts}")


if __name__ == "__main__":
    app.run(main)
