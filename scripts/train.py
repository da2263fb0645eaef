"""Run an experiment from the checkout, such as ``python scripts/train.py domain=epilepsy``."""

import sys
from pathlib import Path

# The checkout goes first, so that an installed copy cannot hide edits to conf/.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from pacrl_torch.experiments.cli import main

if __name__ == "__main__":
    main()
