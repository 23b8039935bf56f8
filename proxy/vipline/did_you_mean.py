"""Finding the name that somebody meant to write."""

import unicodedata
from collections.abc import Collection
from difflib import get_close_matches

_MIN_SIMILARITY = 0.8
_MAX_NAME = 80


def letters_of(text: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", text))).lower()


def probably_meant(written: str, names: Collection[str]) -> str | None:
    """The name that `written` is, but for letter case, punctuation, a swap of letters or another small slip."""
    if len(written) > _MAX_NAME:
        return None
    letters = letters_of(written)
    by_letters = {letters_of(name): name for name in sorted(names)}
    swapped = [known for known in by_letters if sorted(known) == sorted(letters)]
    close = [letters] if letters in by_letters else swapped
    close = close or get_close_matches(letters, by_letters, 1, _MIN_SIMILARITY)
    return by_letters[close[0]] if close else None
