"""Lexer rules that reproduce the PTBTokenizer of Stanford CoreNLP 3.4.1 on whitespace-free text.

At each position the longest match wins, and the earlier rule breaks a tie. If a rule has a capture
group, the group is the token and the rest is lookahead. Characters that match no rule are dropped.
"""

import functools
import re
from collections.abc import Iterator

import regex

_ABBREVIATIONS = """
    jan feb mar apr jun jul aug sep sept oct nov dec mon tue tues wed thu thurs fri
    ala ariz calif colo conn ct dak fla ga ind kan kans ky md mich minn mo mont neb nev okla penn
    tenn va vt wis wisc wyo assn bancorp bhd bldg blvd bros co corp cos esq est etc ext inc intl jr
    ltd plc pte pty ptys rd rt seq sq sr sys tel univ al ed.d ph.d
"""
_CASE_SENSITIVE_STATES = "Ark Az Del Ill La Mass Miss Ore Pa Tex Wash"
"""US state abbreviations that are ordinary words in lower case."""
_TITLES = """
    adj adm adv alex assoc asst atty attys ave brig capt cf cie cmdr col comdr cpl dept det dr drs
    elec ens ft gen gov govs hon insp invt jos lieut lt maj messrs mfg mlle mme mr mrs ms msgr mt
    mtg natl pfc ph pres prof profs pvt rep reps rev sen sens sfc sgt spc st ste supt supts treas
    vs wm
"""
_APOSTROPHE = "(?:['’\x92]|&apos;)"
_ANY_APOSTROPHE = "(?:['’\x92`‘‛\x91]|&apos;)"
_ELISIONS = """
    'n' 'em 'til 'till 'cause ol' dunkin' somethin' c'mon c'est cap'n cont'd e'er ev'ry li'l nat'l
    nor'easter s'mores d' j' l' y'
"""

# Includes all combining marks. CoreNLP supports only some scripts' marks, and splits at the others.
_LETTER = (
    r"(?:[\p{L}\u02c2-\u02ff\u0384\u0385\u055a-\u055f]|&[aeiouAEIOU](?:acute|grave|uml);)"
    r"[[\p{Mn}\p{Mc}]--\p{Variation_Selector}]*"
)
_WORD = rf"{_LETTER}(?:{_LETTER}|\d)*"
_DOTTED_WORD = rf"{_WORD}(?:[.!?]{_WORD})*"
_COMPOUND_PART = rf"(?:[dDlLoO]{_ANY_APOSTROPHE}(?=[\p{{L}}\d]{{2}}))?[\p{{L}}\d]+"
_COMPOUND = rf"{_COMPOUND_PART}(?:[-_\u058a\u2010\u2011]{_COMPOUND_PART})*"
_INITIALS = r"[A-Za-z](?:\.[A-Za-z])+"
_HYPHENATED = rf"[A-Za-z0-9][A-Za-z0-9.,]{{,99}}(?:-(?:{_INITIALS}\.|[A-Za-z0-9]+))+"
_SLASHED = r"[A-Za-z0-9]+(?:-[A-Za-z]+){,2}"
_COMPANY = r"[A-Z]+(?:(?:&amp;|[+&])[A-Z]+)+"
_CLITIC = rf"{_APOSTROPHE}(?i:[smd]|re|ve|ll)"
_NEGATION = rf"[nN]{_ANY_APOSTROPHE}[tT]"
_URL_PATH = r"""[^"<>|()]+[^"<>|(){}.!?,-]"""
_EMOTICON_EYE = r"[-^x=~<>']"
_SYMBOLS = (
    r"$%&+/<=>\\^|~¡-©¬®-´¶-¹¼-¿×÷\x80\u037e\u0387\u0589\u05be\u05c0\u05c3\u05c6\u05f3\u05f4"
    r"\u0600-\u0603\u0606-\u060c\u061b\u061e\u061f\u066a\u066d\u06d4\u0700-\u070d\u0964\u0965฿๏"
    r"\u2016\u2017‚„-‣‰-‸※‾-⁂⁄⁺-⁾₊-₎₠₤€\u2100-\u214f⅓-⅞\u2190-\u2bff〒・"
    r"\uff01-\uff0f\uff1a-\uff20\uff3b-\uff40\uff5b-\uff65￠￡￥￦"
)


def _build_alternation(words: str) -> str:
    return "|".join(sorted(map(regex.escape, words.split()), key=len, reverse=True))


_STATE = "|".join(f"{state[0]}(?i:{state[1:]})" for state in _CASE_SENSITIVE_STATES.split())
_RULES = (
    r"(?i)(?|(can)not|(gon|wan)na|(got)ta|(lem|gim)me|('t)(?:is|was))",
    r"<(?:/?[A-Za-z][A-Za-z0-9_:.-]*/?|[!?][A-Za-z-][^>]*)>",  # <unk>
    r"(?i)&(?:amp|lt|gt|apos|quot|nbsp|[mn]dash|#\d+);",
    rf"({_DOTTED_WORD}){_CLITIC}",  # child 's
    rf"([A-Za-z]*[A-MO-Za-mo-z]){_NEGATION}",  # is n't
    _DOTTED_WORD,  # example.com
    "(?i)" + _build_alternation(_ELISIONS).replace("'", _APOSTROPHE),
    rf"{_APOSTROPHE}(?:[nN]$|[2-9]0[sS]|\d\d$)",  # '90s
    rf"[A-HJ-XZn]{_ANY_APOSTROPHE}\p{{L}}{{2,}}",  # M'Baku
    rf"\p{{L}}+[aeiouyAEIOUY]{_ANY_APOSTROPHE}[aeiouA-Z]\p{{L}}*",  # ma'am
    rf"(?i)https?://{_URL_PATH}",
    rf"""(?:www\.(?:[^"<>|(){{}}.!?,]+\.)+[A-Za-z]{{2,4}}"""
    rf"""|(?:[^"`'|(){{}}!$,-_]{{1,63}}\.)+(?i:com|net|org|edu))(?:/{_URL_PATH})?""",
    r"""<?[A-Za-z0-9][^"<>|(){}]{,63}@(?:[^"<>|(){}.]+\.)*[^"<>|(){}.]+>?""",
    r"[A-Za-z0-9]+\.(?i:jpe?g|png|gif|pdf|txt|html?|mp3|docx?)(?=[.!?,]|$)",  # 1.jpg
    rf"@[A-Za-z_][A-Za-z0-9_]*|\#(?:{_LETTER})+|(?i:c\+\+|[cf]\#)",
    rf"({_CLITIC})(?:[^A-Za-z]|$)",
    r"(?:[’\x92]|&apos;)(?i:[smdn]|re|ve|ll)",
    _NEGATION,
    r"[-+]?(?:\d*(?:[.:,\u066b\u066c]\d+)+|\d+)",  # 1,000 and 10:30
    r"\d{1,2}[-/]\d{1,2}[-/]\d{2,4}",
    r"(?:\d{1,4}-)?\d{1,4}(?:\\?/|⁄)\d{1,4}",
    r"[⁺⁻₊₋]?(?:[⁰¹²³⁴-⁹]+|[₀-₉]+)",
    r"(?i)-[lr][rsc]b-|pro-|anti-",
    rf"{_SLASHED}(?:\\?/{_SLASHED}){{1,2}}",  # black/white
    r"[A-Z]*\$",
    rf"((?:(?i:{_build_alternation(_ABBREVIATIONS)})|{_STATE})\.).?",
    rf"(?:(?i:{_build_alternation(_TITLES)})|{_INITIALS}|[A-Za-z])\.",
    _HYPHENATED,  # 2.5-inch
    _COMPOUND,  # t-shirt
    _COMPANY,  # AT&T
    # A sentence cannot end before a comma, so this period ends an abbreviation.
    rf"((?:{_DOTTED_WORD}|{_HYPHENATED}|{_COMPOUND}|{_COMPANY})\.)[,;:]",
    r"([<>]?[:;=][-o*']?[()\[\]{@|\\DOPdp])(?:[^A-Za-z0-9]|$)|(:3)$",  # :-)
    rf"{_EMOTICON_EYE}_{_EMOTICON_EYE}|\({_EMOTICON_EYE}[_.]?{_EMOTICON_EYE}\)",  # ^_^
    rf"[!?]+|\.{{3,5}}|-+|\*+|@+|\#+|_+|<<|>>|''|[()\[\]{{}}{_SYMBOLS}]",
)


_IRREGULAR_WORDS = {"cannot", "gonna", "wanna", "gotta", "lemme", "gimme"}
_IRREGULAR_WORDS |= {
    f"{word}." for word in f"{_ABBREVIATIONS} {_CASE_SENSITIVE_STATES} {_TITLES}".lower().split()
}
_PLAIN_WORD = re.compile(r"([A-Za-z]+(?:-[A-Za-z]+)*)(?:,|(?<=[A-Za-z]{2})\.)?")


def match_plain_word(chunk: str) -> str | None:
    """The fast path: returns the only token of `chunk` if it needs no rule, otherwise None."""
    match = _PLAIN_WORD.fullmatch(chunk)
    if match and _IRREGULAR_WORDS.isdisjoint((chunk.lower(), match[1].lower())):
        return match[1]
    return None


def split_tokens(chunk: str) -> Iterator[str]:
    """Yields the unnormalised tokens of `chunk`, including some punctuation.

    >>> list(split_tokens("(isn't/wasn't)"))
    ['(', 'is', "n't", '/', 'was', "n't", ')']
    """
    start = 0
    while start < len(chunk):
        matches = (match for rule in _compile_rules() if (match := rule.match(chunk, start)))
        if longest_match := max(matches, key=regex.Match.end, default=None):
            token = longest_match[longest_match.lastindex or 0]
            yield token
            start += len(token)
        else:
            start += 1


@functools.cache
def _compile_rules() -> list:
    """Compiles lazily, because the fast path needs no rule."""
    return [regex.compile(rule, regex.VERSION1) for rule in _RULES]
