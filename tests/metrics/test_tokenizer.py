import random
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

from captioner.data.readers import read_references
from captioner.metrics import treebank
from captioner.metrics.tokenizer import detokenize, tokenize
from tests.metrics.generated_captions import EDGE_CASES, WORDS, generate_captions

requires_java = pytest.mark.skipif(not shutil.which("java"), reason="PTBTokenizer requires Java")


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("A child's T-shirt (red) isn't dry.", "a child 's t-shirt -lrb- red -rrb- is n't dry"),
        (
            "She cannot pay $1,000 at St. Mary's -- wow!!",
            "she can not pay $ 1,000 at st. mary 's wow !!",
        ),
        ("A black/white dog, a café & 2 kids' toys...", "a black/white dog a café & 2 kids toys"),
        ("a\ndog\ron\u2028grass", "a dog on grass"),
        ("\ufeffA cafe\u0301’s “sign”", "a café 's sign"),
        ("An AT&T van at 10:30", "an at&t van at 10:30"),
        ("a <unk> wall, «stop»", "a <unk> wall stop"),
        ("Bus No. 5 says no. Plan B. The X. sign", "bus no. 5 says no plan b the x. sign"),
        ("a dog\x00", "a dog"),
        (" . ", ""),
        ("बिल्ली सो रही है", "बिल्ली सो रही है"),
        ("ಬೆಕ್ಕು ಮಲಗಿದೆ", "ಬೆಕ್ಕು ಮಲಗಿದೆ"),
        ("一只猫，在𠮷睡觉。", "一 只 猫 在 𠮷 睡 觉"),
        ("白いＴシャツ、「ケーキ」！", "白 い ｔ シ ャ ツ ケ ー キ"),
        ("แมวสีดำอยู่ ๑๒ ตัว", "แ ม ว สี ด ำ อ ยู่ ๑๒ ตั ว"),
        ("ແມວສີດຳ", "ແ ມ ວ ສີ ດ ຳ"),
        ("ឆ្មាដេក។", "ឆ្ មា ដេ ក"),
        ("ကြောင်အိပ်။", "ကြော င် အိ ပ်"),
    ],
)
def test_tokenize_returns_expected_tokens(caption, expected):
    assert tokenize(caption) == expected.split()


@pytest.mark.parametrize(
    "text",
    [
        *("白いテーブルの上に2匹の猫", "แมวสีดำนอนอยู่ 2 ตัว", "ឆ្មាដេក", "ကြောင်အိပ်", "고양이 두 마리"),
        *(
            "a dog ( brown ) on a <unk> :)",
            "john f. kennedy on st. mary 's st.",
            "a sign says 猫 on it",
        ),
    ],
)
def test_join_restores_the_original_text(text):
    assert detokenize(tokenize(text)) == text


FRAGMENTS = [*" ".join([*EDGE_CASES.values(), WORDS]).split(" ")]
FRAGMENTS += [*"bB5.,'’ 猫のー", "สี", "ั", "\u0301", "İ", "no", "n't", "'tis", "M'", "Σ", "Mass"]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=2), max_size=12).map("".join)


@pytest.mark.slow
@settings(max_examples=300)
@given(st.lists(TEXTS, min_size=1, max_size=5), st.randoms(use_true_random=False))
def test_tokenize_inverts_join_for_any_token_sequence(training_captions, rng):
    vocabulary = ["<unk>", *(word for caption in training_captions for word in tokenize(caption))]
    words = rng.choices(vocabulary, k=rng.randrange(12))
    assert tokenize(detokenize(words)) == words


def test_tokenize_inverts_join_for_every_pair_of_edge_cases():
    words = tokenize("(b.,) No. 5 AT&T US$ :) Mass. dog., <unk> 's n't y'all can not 猫 สี 2 1/2 £")
    for pair in ([first, second] for first in words for second in words):
        assert tokenize(detokenize(pair)) == pair


@settings(max_examples=200)
@given(
    st.lists(st.sampled_from([*"aB-.,", "St", "wash", "Wash", "cannot", "pro", "lrb"]), max_size=4)
)
def test_fast_path_matches_the_treebank_rules(fragments):
    chunk = "".join(fragments)
    if word := treebank.match_plain_word(chunk):
        assert [token for token in treebank.split_tokens(chunk) if token != "."] == [word]


def find_mismatches(captions):
    """Returns the captions that `tokenize` and pycocoevalcap's PTBTokenizer split differently."""
    expected = PTBTokenizer().tokenize({0: [{"caption": caption} for caption in captions]})[0]
    pairs = zip(captions, expected, strict=True)
    return [caption for caption, tokens in pairs if tokenize(caption) != tokens.split()]


@requires_java
@pytest.mark.slow
def test_tokenize_matches_corenlp_in_every_edge_case_category():
    by_category = {category: generate_captions(category, 500) for category in EDGE_CASES}
    mismatches = set(find_mismatches([text for texts in by_category.values() for text in texts]))
    for category, captions in by_category.items():
        assert len(mismatches.intersection(captions)) <= 4, category


@requires_java
def test_tokenize_keeps_the_same_symbols_as_corenlp():
    code_points = [*range(0x21, 0x7F), *range(0xA1, 0x100), *range(0x2010, 0x2028)]
    code_points += [*range(0x2030, 0x208F), *range(0x20A0, 0x20C0)]
    code_points += random.Random(0).sample(range(0x2100, 0x2C00), 300)
    assert find_mismatches([f"xx {chr(code_point)} yy" for code_point in code_points]) == []


@requires_java
@pytest.mark.slow
def test_tokenize_matches_corenlp_on_real_captions(real_data):
    files = {"coco_scoring": "captions_val2017.json", "flickr8k": "Flickr8k.token.txt"}
    files |= {"coco10k": "dataset.json", "ucm": "dataset.json"}
    captions = [
        " ".join(caption.split())
        for directory, name in files.items()
        for references in read_references(real_data(directory) / name).values()
        for caption in references
    ]
    assert len(find_mismatches(list(dict.fromkeys(captions)))) <= 2
