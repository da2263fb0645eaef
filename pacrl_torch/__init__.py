"""Certified policy evaluation and Q-function selection from logged data.

The public names are listed in ``__init__.pyi`` and load on first use, so that the command line
can answer ``--help`` without importing torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
