"""From dates and times in text to seconds."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np

DAYS = (
    *("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y"),
    *("%d %b %Y", "%d %b %y", "%b %d %Y", "%d %B %Y", "%B %d %Y"),
)
HOURS = ("", "%H:%M", "%H:%M:%S", "%H:%M:%S %f", "%I:%M %p", "%I:%M:%S %p")
DATE = re.compile(r".*\d:\d.*|.*\d{4}-\d\d.*|\w+([-/. ]),? ?\w+(\1|, )\d.*")
ADVICE = (
    "Write it as ISO 8601, or pass its format for strptime, as in time_format='%d/%m/%Y %H:%M'."
)


def readings(cells: np.ndarray, time_format: str | None) -> list[np.ndarray]:
    """The cells as seconds, (n,), for each usual format that fits them all, or for the given one.

    01/02/2024 has two readings.
    """
    distinct, found = dict.fromkeys(cells.tolist()), []
    for parse in _parsers(time_format):
        with suppress(ValueError):
            times = {cell: parse(str(cell)) for cell in distinct}
            seconds = {
                cell: t.replace(tzinfo=t.tzinfo or UTC).timestamp() for cell, t in times.items()
            }
            found.append(np.fromiter(map(seconds.get, cells.tolist()), np.float64, len(cells)))
            if parse == datetime.fromisoformat:
                break
    return found


def _parsers(time_format: str | None) -> Iterator[Callable[[str], datetime]]:
    def parser(pattern: str) -> Callable[[str], datetime]:
        return lambda cell: datetime.strptime(re.sub(r"[-/., ]+", " ", cell), pattern.strip())

    if time_format:
        yield lambda cell: datetime.strptime(cell, time_format)
    else:
        yield datetime.fromisoformat
        yield from (parser(f"{day} {hour}") for day in (*DAYS, "") for hour in HOURS)
