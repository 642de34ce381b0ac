"""Penn Treebank tokenization as in pycocoevalcap: lower-cased, without punctuation.

Unlike pycocoevalcap, it splits scripts that are written without spaces by character.
"""

import functools
import itertools
import re
import unicodedata
from collections.abc import Iterable, Sequence

import regex

from captioner.metrics import treebank

Words = Sequence[str]
VERSION = "ptb-2"

_CJK = r"\p{Han}\p{Hiragana}\p{Katakana}ー〆ｰﾞﾟ"
_UNSPACED = rf"[[{_CJK}\p{{Thai}}\p{{Lao}}\p{{Khmer}}\p{{Myanmar}}]&&\p{{L}}]"
_UNSPACED_CHARACTER = regex.compile(rf"(?V1){_UNSPACED}\p{{M}}*")
"""One letter with its combining vowel and tone marks."""
_REDUNDANT_SPACE = regex.compile(
    rf"(?V1)(?<={_UNSPACED}\p{{M}}*) (?={_UNSPACED})|(?<=\d) (?=[{_CJK}])|(?<=[{_CJK}]) (?=\d)"
)

# Periods that depend on the next word: a sentence end ("plan B. The") or an abbreviation ("no. 5").
_AMBIGUOUS_PERIOD = re.compile(
    r"""\.(?:
      (?<=(?<![\w.'’-])[A-Za-z]\.) (?=\s*$|\s+(?:A|An|The|This|There|It|He|She|They|One|In)\s)
    | (?i:(?<=\b(?:no|ca|op|pp)\.)|(?<=\b(?:nos|fig|art)\.)|(?<=\b(?:figs|prop)\.)) (?=\s?\d) ()
    )""",
    re.VERBOSE,
)
_BRACKETS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
_BRACKET_BY_ESCAPE = {escape: bracket for bracket, escape in _BRACKETS.items()}
_REPLACEMENTS = {
    **_BRACKETS,
    **{"&lt;": "<", "&gt;": ">", "£": "#", "¢": "cents"},
    **dict.fromkeys("€₠¤\x80", "$"),
    **{"¼": "1/4", "½": "1/2", "¾": "3/4", "⅓": "1/3", "⅔": "2/3"},
}
_CLITIC = re.compile("(n?)(?:[’\x92]|&apos;)([smdt]|re|ve|ll)")
_PUNCTUATION = re.compile(r"[?!，！？：；]|\.+|-{1,4}|''|&(apos|quot|nbsp|[mn]dash);")


def tokenize(caption: str) -> list[str]:
    """Returns the lower-cased tokens of `caption`, without punctuation.

    >>> tokenize("A child's T-shirt (red) isn't dry.")
    ['a', 'child', "'s", 't-shirt', '-lrb-', 'red', '-rrb-', 'is', "n't", 'dry']
    """
    return list(itertools.chain.from_iterable(map(_tokenize_chunk, _split_chunks(caption))))


def detokenize(words: Iterable[str]) -> str:
    """Detokenizes `words`, so that `tokenize(join(words)) == words` for tokens in any order.

    >>> detokenize(["a", "cat", "-lrb-", "at&t", "-rrb-"]), detokenize(["2", "匹", "の", "猫"])
    ('a cat ( AT&T )', '2匹の猫')
    """
    words = list(words)
    text = " ".join(map(_unescape_brackets, words))
    if tokenize(text) != words:
        text = " ".join(_find_surface_form(word) or word for word in words)
    return text if text.isascii() else _REDUNDANT_SPACE.sub("", text)


def get_signature(text: str) -> str:
    """Returns the tokenizer version, with `+char` if any of `text` is split by character."""
    has_unspaced_script = not text.isascii() and _UNSPACED_CHARACTER.search(text)
    return f"{VERSION}+char" if has_unspaced_script else VERSION


def _split_chunks(caption: str) -> list[str]:
    """Splits `caption` at whitespace into chunks that can be tokenized and cached separately."""
    if not caption.isascii():
        caption = unicodedata.normalize("NFC", caption.replace("\xad", ""))
        caption = _UNSPACED_CHARACTER.sub(r" \g<0> ", caption)
    if "." in caption:
        # A following comma makes the Treebank rules keep an abbreviation's period.
        caption = _AMBIGUOUS_PERIOD.sub(lambda match: "., " if match.lastindex else " ", caption)
    return caption.split()


@functools.lru_cache(2**16)
def _tokenize_chunk(chunk: str) -> list[str]:
    if word := treebank.match_plain_word(chunk):
        return [word.lower()]
    words = []
    for token in _apply_treebank_rules(chunk):
        if _find_surface_form(token):
            words.append(token)
        elif token != chunk:
            # This token occurs only in context. Splitting it again keeps `detokenize` invertible.
            words += _tokenize_chunk(token)
    return words


def _apply_treebank_rules(chunk: str) -> list[str]:
    """Splits `chunk`, normalises the tokens, and removes punctuation."""
    tokens = []
    for token in map(str.lower, treebank.split_tokens(chunk)):
        if clitic := _CLITIC.fullmatch(token):
            token = "'".join(clitic.groups())
        if not _PUNCTUATION.fullmatch(token):
            token = _REPLACEMENTS.get(token, token).replace("&amp;", "&")
            tokens.append(token.replace("(", "-lrb-").replace(")", "-rrb-"))
    return tokens


@functools.lru_cache(2**16)
def _find_surface_form(word: str) -> str | None:
    """Returns text that tokenizes to `word` in any context: `AT&T` for `at&t`, `b.,` for `b.`."""
    if treebank.match_plain_word(word) == word:
        return word
    unescaped = _unescape_brackets(word)
    for text in (unescaped, word, unescaped.upper(), f"{unescaped},", f"{unescaped.upper()},"):
        tokens = [token for chunk in _split_chunks(text) for token in _apply_treebank_rules(chunk)]
        if tokens == [word]:
            return text
    return None


def _unescape_brackets(word: str) -> str:
    return _BRACKET_BY_ESCAPE.get(word) or word.replace("-lrb-", "(").replace("-rrb-", ")")
