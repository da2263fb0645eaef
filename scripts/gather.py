"""Gather a sweep into a table: ``python scripts/gather.py outputs/DATE/TIME-sweep``."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from pacrl_torch.experiments.gather import main

if __name__ == "__main__":
    main()
