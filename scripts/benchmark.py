"""Time every feature beside its rivals: ``python scripts/benchmark.py --peers VENV``."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from studies.benchmark.report import main

if __name__ == "__main__":
    main()
