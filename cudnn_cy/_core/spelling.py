"""The error for a name that does not exist."""

import difflib
from collections.abc import Iterable


def missing(owner: str, name: str, known: Iterable[str]) -> AttributeError:
    """It suggests the nearest of the public names among `known`."""
    nearest = difflib.get_close_matches(name, [each for each in known if not each.startswith("_")], n=1)
    hint = f". Did you mean {nearest[0]!r}?" if nearest else ""
    return AttributeError(f"{owner} has no attribute {name!r}{hint}", name=None)  # so Python adds no second hint
