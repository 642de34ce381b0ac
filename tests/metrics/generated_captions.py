"""Seeded captions with tokenizer edge cases, by category."""

import random

WORDS = "a A the dog Cat man's red T-shirt on 2 isn't café naïve Straße кошка γάτα कुत्ता 고양이 قطة"
EDGE_CASES = {
    "punctuation": ". , ; : ! ? ... !! ?! - -- --- ( ) [ ] { } ' \" / * ** _ % & + = | ~ ^ \\ #",
    "other scripts' punctuation": (
        "« » ‹ › „ “ ” ‚ ‘ ’ – — ― ‐ … ¡ ¿ · • ، ؛ ؟ ۔ । ॥ ։ ። ། 「 」 『 》 【 〜 ・ （ ） § ¶ †"
    ),
    "invisible characters": (
        "\u200b \u200c \u200d \u200e \u200f \u2060 \ufeff \xad \u202a \u202c \x00 \x07 \x7f \ufffd "
        "\ue000 \xa0 \u2009 \u202f \u3000 \t"
    ),
    "markup": "<unk> <UNK> <s> </s> <pad> <b> </b> <br/> <|end|> [UNK] [CLS] < > << >> <3 -LRB-",
    "entities": "&amp; &lt; &gt; &quot; &apos; &nbsp; &#39; &#x27; &eacute; &copy; &mdash; &AMP;",
    "emoji": "🐕 😀 👍🏽 👩\u200d🍳 🇫🇷 ❤\ufe0f ☀ ★ ✓ → ♥ © ® ™ :) :-) ;) :( :D ^_^",
    "money": "$ $5 US$5 £ £3.50 € 5€ ¢ ¥ ₹ ₩ ₽ ฿ $1,000.00",
    "numbers": "3.5 1,000 10:30 -5 +1 1st 1990s '90s 5x5 2.5-inch 12/25/2020 ½ ¾ ⅕ m² H₂O 5°C ٣ №",
    "addresses": "example.com www.example.org http://example.com/?b=1 me@example.com @me #a 1.jpg",
    "abbreviations": "Mr. St. etc. U.S. a.m. e.g. Ph.D. Penn. Wash. wash. No. ft. AT&T R&B C++",
    "apostrophes": (
        "ma'am o'clock O’Neil l'eau l’eau j'ai qu'il c'est 'em 'til rock'n'roll y'all dogs' dog’s "
        "don’t can't cannot gonna I'm we've"
    ),
}


def generate_captions(category, count, seed=0):
    """Each caption has two edge cases of `category`, either isolated or attached to a word."""
    rng, edge_cases = random.Random(seed), EDGE_CASES[category].split(" ")

    def generate_phrase():
        left, right = rng.choices(WORDS.split(), k=2)
        case = rng.choice(edge_cases)
        forms = [case, f"{case},", f"({case})"]
        if not any(map(str.isalnum, case)) or category in ("markup", "entities"):
            forms = [case, left + case, case + left, left + case + right]
        return f"{rng.choice(forms)} {rng.choice(WORDS.split())}"

    return [
        f"A {generate_phrase()} {generate_phrase()}{rng.choice(['', '.'])}" for _ in range(count)
    ]
