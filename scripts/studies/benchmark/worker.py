"""Run one job in a process of its own: ``python worker.py FILE JOB OPTIONS_AS_JSON wall|cpu``.

It needs only the standard library, so the peers' interpreter can run it. A job is a function
``job(timed, **options) -> dict`` that wraps the work to be measured in ``timed(lambda: ...)``.
"""

import json
import runpy
import sys
import time
from collections.abc import Callable
from typing import Any

MOST_REPEATS = 200
SECONDS_OF_REPEATS = 1.0
ONCE_IS_ENOUGH = 10.0  # seconds; a shorter job runs at least twice, since its first call is cold


def main(file: str, job: str, options: str, clock: str = "wall") -> None:
    """Print the job's figures, with its best time, as the last line."""
    now = time.process_time if clock == "cpu" else time.perf_counter
    times: list[float] = []

    def timed(work: Callable[[], Any]) -> Any:
        while True:
            start = now()
            result = work()
            times.append(now() - start)
            enough = ONCE_IS_ENOUGH if len(times) == 1 else SECONDS_OF_REPEATS
            if len(times) == MOST_REPEATS or sum(times) > enough:
                return result
            del result  # or two results would count toward the peak memory

    figures = runpy.run_path(file)[job](timed, **json.loads(options)) or {}
    print(f"\n{json.dumps({'seconds': min(times, default=0.0), **figures})}")


if __name__ == "__main__":
    main(*sys.argv[1:])
