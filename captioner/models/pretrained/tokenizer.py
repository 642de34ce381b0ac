"""A pretrained model's BPE tokenizer and chat template."""

import functools
from collections.abc import Iterable
from typing import Self

from tokenizers import Tokenizer, decoders

from captioner.encoders.repository import Repository
from captioner.errors import InputError

GENERATION_CONFIG_FILE = "generation_config.json"
_TURN_START, _TURN_END, _ASSISTANT_ROLE = "<|im_start|>", "<end_of_utterance>", "\nAssistant:"
_IMAGE_DELIMITER, _GLOBAL_IMAGE = "<fake_token_around_image>", "<global-img>"


class BpeTokenizer:
    """Implements `interface.Tokenizer`. A special token's text in a caption is encoded as text.

    Unless `keep_whitespace` is set, `encode` replaces each run of whitespace with one space.
    """

    def __init__(self, repository: Repository, keep_whitespace: bool):
        path = repository.fetch_file("tokenizer.json")
        try:
            self._template_tokenizer = Tokenizer.from_file(str(path))
            self._text_tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # the library has no narrower exception type
            raise InputError(f"{path} is corrupt: {error}") from error
        self._text_tokenizer.encode_special_tokens = True
        self._keep_whitespace = keep_whitespace

        required_tokens = (_TURN_START, _IMAGE_DELIMITER, _TURN_END)
        is_byte_level = isinstance(self._text_tokenizer.decoder, decoders.ByteLevel)
        if not is_byte_level or None in map(self._template_tokenizer.token_to_id, required_tokens):
            raise InputError(
                f"The tokenizer of {repository.name} is not supported: expected byte-level BPE "
                f"with the tokens {', '.join(required_tokens)}."
            )

        self.bos = self._encode_template(_ASSISTANT_ROLE)[-1]
        self.eos = self._encode_template(_TURN_END)[0]
        eos_ids = repository.read_json(GENERATION_CONFIG_FILE, optional=True).get("eos_token_id")
        eos_ids = eos_ids if isinstance(eos_ids, list) else [eos_ids]
        self.extra_eos_tokens = tuple(
            token for token in eos_ids if isinstance(token, int) and token != self.eos
        )
        added_tokens = self._template_tokenizer.get_added_tokens_decoder()
        special_tokens = {token for token, added in added_tokens.items() if added.special}
        self.barred = tuple(sorted(special_tokens - {self.eos}))

    def encode_prompt(self, prompt: str) -> tuple[list[int], list[int]]:
        """Returns the tokens before the image, and those after it up to but excluding BOS.

        This is SmolVLM's chat template. The repository's copy is Jinja code, so it is not run.
        """
        prefix = self._encode_template(f"{_TURN_START}User:{_IMAGE_DELIMITER}{_GLOBAL_IMAGE}")
        suffix = [
            *self._encode_template(_IMAGE_DELIMITER),
            *self._encode_text(prompt),
            *self._encode_template(_TURN_END + _ASSISTANT_ROLE),
        ]
        return prefix, suffix[:-1]

    def encode(self, text: str) -> list[int]:
        if self._keep_whitespace:
            text = text.strip().replace("\r\n", "\n")
        else:
            text = " ".join(text.split())
        # The template puts a space between the role and the reply.
        return [*self._encode_text(f" {text}" if text else ""), self.eos]

    def decode(self, tokens: Iterable[int]) -> str:
        return self._text_tokenizer.decode(list(tokens)).strip()

    def format_token(self, token: int) -> str:
        return "<eos>" if token == self.eos else self.decode([token])

    def extend_vocabulary(self, texts: Iterable[str]) -> Self:
        return self

    @functools.cached_property
    def token_bytes(self) -> list[bytes]:
        """Byte-level BPE writes printable bytes as is, and others as code points from 256."""
        printable_bytes = [*range(33, 127), *range(161, 173), *range(174, 256)]
        unprintable_bytes = sorted({*range(256)} - {*printable_bytes})
        byte_by_character = {chr(byte): byte for byte in printable_bytes}
        byte_by_character |= {chr(256 + i): byte for i, byte in enumerate(unprintable_bytes)}
        special_tokens = {self.eos, *self.barred}

        def get_bytes(token: int) -> bytes:
            if token in special_tokens:
                return b" "
            characters = self._text_tokenizer.id_to_token(token) or ""
            return bytes(byte_by_character.get(character, ord(" ")) for character in characters)

        return list(map(get_bytes, range(self._text_tokenizer.get_vocab_size())))

    def _encode_text(self, text: str) -> list[int]:
        valid_text = text.encode(errors="replace").decode()  # the library rejects lone surrogates
        return self._text_tokenizer.encode(valid_text, add_special_tokens=False).ids

    def _encode_template(self, text: str) -> list[int]:
        return self._template_tokenizer.encode(text, add_special_tokens=False).ids


get_tokenizer = functools.cache(BpeTokenizer)
"""One instance per repository, so that models with one base share their compiled programs."""
