"""Names of entities and relations, and their ids."""

import difflib
import hashlib
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from tfrl.errors import InputError
from tfrl.rules.data.graph import Ints

_SUGGESTIONS = 5


def clean(name: str) -> str:
    """Spellings that look the same are one name."""
    return unicodedata.normalize("NFC", name.strip())


class Names(list[str]):
    """Listed names in their order, then the others sorted."""

    def __init__(self, kind: str, listed: Iterable[str], others: Iterable[str] = ()) -> None:
        first = dict.fromkeys(listed)
        super().__init__([*first, *sorted(set(others) - first.keys())])
        self._kind = kind
        self.ids = {name: number for number, name in enumerate(self)}

    def encode(self, names: Sequence[str]) -> Ints:
        return np.fromiter(map(self.ids.__getitem__, names), np.int64, len(names))

    def hashes(self, salt: int) -> Ints:
        """Return 64 bits for each name, which are the same on every machine."""
        digests = (hashlib.blake2b(f"{salt} {name}".encode(), digest_size=8) for name in self)
        return np.frombuffer(b"".join(digest.digest() for digest in digests), "<i8")

    def find(self, name: str, place: str, suggest: bool = True) -> int:
        """Return a name's id. The error for an unknown one may suggest others, which is slow."""
        if (name := clean(name)) in self.ids:
            return self.ids[name]
        if not suggest:
            raise InputError(f"{place}: no {self._kind} is named {name!r}.")
        folded, wanted = {known.casefold(): known for known in self}, name.casefold()
        endings = [known for known in folded if known.endswith(wanted)]  # Of an IRI, say.
        near = difflib.get_close_matches(wanted, folded, _SUGGESTIONS) + sorted(endings, key=len)
        shown = [folded[known] for known in dict.fromkeys(near)] or self
        listing = ", ".join(map(repr, shown[:_SUGGESTIONS]))
        remedy = f"Did you mean {listing}?" if near else f"Names look like {listing}."
        raise InputError(f"{place}: no {self._kind} is named {name!r}. {remedy}")
