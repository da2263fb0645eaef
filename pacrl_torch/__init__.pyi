from .data.transitions import Transitions as Transitions
