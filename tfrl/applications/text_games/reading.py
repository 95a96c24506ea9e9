"""Rules that read a game's text. On generated games they are exact; on others they may fail."""

import re
from typing import NamedTuple

UTENSILS = {"fry": "stove", "roast": "oven", "grill": "BBQ"} | dict.fromkeys(
    ("slice", "dice", "chop"), "knife"
)
_PARTICIPLES = "fried", "roasted", "grilled", "sliced", "diced", "chopped"
_DONE = dict(zip(UTENSILS, _PARTICIPLES, strict=True))
_COMPASS = "north", "south", "east", "west"


class Step(NamedTuple):
    verb: str
    ingredient: str

    @property
    def command(self) -> str:
        utensil = UTENSILS[self.verb]
        return f"{self.verb if utensil == 'knife' else 'cook'} {self.ingredient} with {utensil}"

    def is_done(self, entry: str) -> bool:
        """By the ingredient's entry in the inventory, like `sliced fried red potato`."""
        return mentions(entry.removesuffix(self.ingredient), _DONE[self.verb])


class Recipe(NamedTuple):
    ingredients: list[str]
    steps: list[Step]


def cleaned(reply: str) -> str:
    """Without the prompt and the status line, which looks like a room's heading."""
    return re.sub(r"(?:^|\n)>[^\n]*\s*\Z", "", reply).strip()


def room(text: str) -> tuple[str, str] | None:
    """Its name and its description, if the text has them."""
    found = re.search(r"^-= (.+?) =-$(.*)", text, re.MULTILINE | re.DOTALL)
    return (found[1].lower(), found[2].strip()) if found else None


def inventory(text: str) -> list[str] | None:
    if not (found := re.match(r"You are carrying(?: nothing|:(.*))", text, re.DOTALL)):
        return None
    entries = re.split(r",|\n|\band\b", (found[1] or "").strip().removesuffix("."))
    return [re.sub(r"^(?:an?|the|some) ", "", entry.strip()) for entry in entries if entry.strip()]


def recipe(text: str) -> Recipe | None:
    if not (found := re.search(r"Ingredients:(.*)Directions:(.*)", text, re.DOTALL)):
        return None
    steps = re.findall(rf"^\s*({'|'.join(UTENSILS)}) the (.+?)\s*$", found[2], re.MULTILINE)
    names = [line.strip() for line in found[1].splitlines() if line.strip()]
    return Recipe(names, [Step(*step) for step in steps])


def exits(description: str) -> list[str]:
    return [way for way in _COMPASS if mentions(description, way)]


def closed_doors(description: str) -> list[str]:
    return re.findall(rf"closed ([\w -]+?) leading (?:{'|'.join(_COMPASS)})", description)


def mentions(text: str, name: str) -> bool:
    return bool(re.search(rf"\b{re.escape(name)}\b", text))


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())
