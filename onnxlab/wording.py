"""The small phrases that messages are made of. Text from a model goes through `plain` before it is shown."""

import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches

# Control characters, lone surrogates, and the invisible marks that reorder or break text.
_INVISIBLE = re.compile(
    "[\x00-\x1f\x7f-\x9f\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufeff\ufffe\uffff]"
)


def plain(text: object) -> str:
    """`text` on one line, with its control and escape characters spelled out."""
    text = text.decode(errors="backslashreplace") if isinstance(text, bytes) else str(text)
    return _INVISIBLE.sub(lambda found: ascii(found[0])[1:-1], text)


def shorten(text: str, width: int) -> str:
    """At most `width` characters. The middle goes, since names differ at both ends."""
    if len(text) <= width:
        return text
    head = (width - 1) // 2
    return f"{text[:head]}…{text[head + 1 - width :]}"


def quote(name: object) -> str:
    """A name as it is, in quotes: `repr` would double its backslashes."""
    return f"'{plain(name)}'"


def quoted(names: Sequence[object], most: int = 8) -> str:
    """The first `most` names in quotes, and how many more there are."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(quote, names[:most])) + more or "none"


def count(number: int, one: str, many: str | None = None) -> str:
    """Such as "1 node" or "1,200 nodes". Give `many` where the plural is more than an added s."""
    return f"{number:,} {one if number == 1 else many or one + 's'}"


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing."""
    spellings = {name.lower(): name for name in known}
    close = get_close_matches(word.lower(), spellings, n=1)
    return f" Did you mean {spellings[close[0]]!r}?" if close else ""
