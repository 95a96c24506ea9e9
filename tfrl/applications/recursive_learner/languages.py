"""Languages of 13 symbols each: the digits, plus, minus and times."""

from collections.abc import Sequence
from typing import NamedTuple

import regex

from tfrl.errors import InputError

SYMBOLS = 13
PLUS, MINUS, TIMES = 10, 11, 12
_ENGLISH = "zero one two three four five six seven eight nine plus minus times"
_SPELLINGS = {
    "numerals": "0 1 2 3 4 5 6 7 8 9 + - *",
    "english": _ENGLISH,
    "pig_latin": "erozay oneway otway eethray ourfay ivefay ixsay evensay eightway inenay usplay"
    " inusmay imestay",
    "reversed": " ".join(word[::-1] for word in _ENGLISH.split()),
    "spanish": "cero uno dos tres cuatro cinco seis siete ocho nueve más menos por",
    "german": "null eins zwei drei vier fünf sechs sieben acht neun und weniger mal",
    "finnish": "nolla yksi kaksi kolme neljä viisi kuusi seitsemän kahdeksan yhdeksän ynnä miinus"
    " kertaa",
}
NAMES = tuple(_SPELLINGS)
WORDS = [word for words in _SPELLINGS.values() for word in words.split()]  # By token.
_TOKENS = {word: token for token, word in enumerate(WORDS)} | {
    "×": TIMES,
    "x": TIMES,
    "−": MINUS,
    "–": MINUS,
    "mas": WORDS.index("más"),
}
# Each language is held out once as a source, towards the next one here.
_HELD_OUT_CYCLE = ("spanish", "numerals", "english", "reversed", "pig_latin", "german", "finnish")


class Pair(NamedTuple):
    source: int
    target: int

    def __str__(self) -> str:
        return f"{NAMES[self.source]} to {NAMES[self.target]}"


def pairs_by_split(languages: int) -> dict[str, list[Pair]]:
    every = [Pair(source, target) for source in range(languages) for target in range(languages)]
    if languages == 1:
        return {"train": every, "valid": every, "test": every}
    cycle = [NAMES.index(name) for name in _HELD_OUT_CYCLE if name in NAMES[:languages]]
    held = [Pair(*both) for both in zip(cycle, cycle[1:] + cycle[:1], strict=True)]
    return {"train": [p for p in every if p not in held], "valid": held[:-2], "test": held[-2:]}


def parse(text: str) -> tuple[list[int], int]:
    """An expression's symbols, and its language."""
    words = regex.findall(r"\p{L}+|\d+|\S", text.lower())
    if unknown := [word for word in words if word not in _TOKENS]:
        raise InputError(f"{unknown[0][:20]!r} is no single digit, +, - or *. Write like 8+8*5-8.")
    tokens = [_TOKENS[word] for word in words]
    symbols = [token % SYMBOLS for token in tokens]
    if len(symbols) % 2 == 0 or any((s >= PLUS) != n % 2 for n, s in enumerate(symbols)):
        raise InputError("Digits and operators must alternate, as in 8+8*5-8.")
    if len({token // SYMBOLS for token in tokens}) > 1:
        raise InputError("The expression mixes languages. Write it in one.")
    return symbols, tokens[0] // SYMBOLS


def spelt(tokens: Sequence[int]) -> str:
    return " ".join(WORDS[token] for token in tokens)
