"""The rule by which the tables of plans and scripts forget."""

from collections import OrderedDict
from typing import Any


def remember(table: OrderedDict[Any, Any], key: Any, value: Any, most: int) -> None:
    """Add an entry, and drop the oldest if that makes more than `most`.

    Python collects garbage once enough more objects were made than freed. A full table that frees
    an entry for each that it gains never gets there; one that is emptied and refilled does, often.
    """
    table[key] = value
    if len(table) > most:
        table.popitem(last=False)
