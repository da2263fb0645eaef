"""How every task ends: the answer, then what was read, then where the files are."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..certificates.certificate import paragraphs
from ..domains.logs import Declared
from .directory import write_result


def describe_data(domain: Any, data: Any) -> str:
    """What was read or collected, and what the command lacks. A simulator's sample needs none."""
    if not isinstance(domain, Declared):
        return ""
    lines = [f"Data: {domain.describe(data)}"]
    if domain.reward_range is None and domain.return_range is None:
        lines.append("To declare a range on the command line: 'domain.reward_range=[LOW,HIGH]'.")
    return "\n".join(lines)


def finish(directory: Path, summary: str, record: Mapping[str, Any]) -> None:
    """Write ``result.json`` and print the summary, which is the first thing that a run prints."""
    write_result(directory, record)
    look = f"To look: tensorboard --logdir {shlex.quote(str(directory))}"
    print(paragraphs(summary, f"Saved in {directory}\n{look}"))
