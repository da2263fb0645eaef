"""The probabilities with which the logging policy chose its actions."""

import torch
from torch import Tensor

ROUNDING = 1e-6  # how far single precision may carry a probability above 1
SUM_TOLERANCE = 0.02  # a file may hold three thirds as 0.33 each
TWO_DECIMALS = 0.005  # how far rounding may have moved one probability
ATOM_SHARE, ATOM_ROWS = 0.01, 4  # see `has_atoms`


def check_probabilities(
    probabilities: Tensor, actions: Tensor | None, file_rows: Tensor | None = None
) -> Tensor:
    """Return (n,) or (n, actions) float64 probabilities, or raise for the first impossible row.

    Rounding is undone where the numbers show it: rows are scaled to add up to 1, and a column
    that is just under 1/k throughout is that of a uniform choice among k actions.
    """
    if actions is None:
        raise ValueError("action_probabilities are given without actions. Give the actions too.")

    def refuse(where: Tensor, values: Tensor, problem: str) -> None:
        if where.any():
            index = int(where.nonzero()[0, 0])
            row = index if file_rows is None else int(file_rows[index])
            raise ValueError(problem.format(f"{float(values[index]):g} in row {row}"))

    table = probabilities.double()
    table = table[:, 0] if table.shape[1:] == (1,) else table
    discrete = not actions.is_floating_point() or bool((actions == actions.round()).all())
    if table.ndim > 2 or (table.ndim == 2 and not (discrete and actions[0].numel() == 1)):
        raise ValueError(
            f"action_probabilities has shape {tuple(table.shape)}. Unless actions are numbered 0, "
            "1, 2 and so on, give one number a row: the whole action's probability or density."
        )
    if table.ndim == 2:
        codes, least, total = actions.flatten().long(), table.amin(1), table.sum(1)
        refuse(
            (codes < 0) | (codes >= table.shape[1]),
            codes,
            f"actions is {{}}, but action_probabilities has {table.shape[1]} columns. Give one "
            "for each action, numbered from 0.",
        )
        refuse(least < 0, least, "action_probabilities holds {}. Give probabilities, not logits.")
        refuse(
            (total - 1).abs() > SUM_TOLERANCE,
            total,
            "action_probabilities add up to {}. Give the probability of every action, or of the "
            "logged one alone.",
        )
    chosen = of_logged_actions(table, actions)
    refuse(
        chosen <= 0,
        chosen,
        "action_probabilities is {} for the logged action. An action that was taken had a "
        "probability above 0: give it unrounded, and not as a logarithm.",
    )
    if discrete:
        refuse(
            chosen > 1 + ROUNDING,
            chosen,
            "action_probabilities is {}, but the actions are discrete. Give a probability of at "
            "most 1, not a percentage or an inverse.",
        )
    if table.ndim == 2:
        return table / table.sum(1, keepdim=True)
    if discrete and len(table) > 1 and (table == table[0]).all():
        uniform = 1 / max(round(1 / float(table[0])), 2)
        if 0 < uniform - table[0] <= TWO_DECIMALS:
            return torch.full_like(table, uniform)
    return table


def has_atoms(actions: Tensor) -> bool:
    """Whether a coordinate of these actions takes some value too often to have a density.

    Fine rounding repeats values too, but each seldom, and about as often as the next ones.
    """
    for column in actions.reshape(len(actions), -1).double().T:
        values, counts = column.unique(return_counts=True)
        padded = torch.nn.functional.pad(counts, (1, 1))
        usual = ATOM_ROWS * (torch.maximum(padded[:-2], padded[2:]) + 1)
        often = counts > ATOM_ROWS + usual.clamp(max=int(ATOM_SHARE * len(column)))
        if often.any() or torch.equal(values, values.round()):
            return True
    return False


def of_logged_actions(probabilities: Tensor, actions: Tensor) -> Tensor:
    """(n,) the probability or density of each row's own action."""
    if probabilities.ndim == 1:
        return probabilities
    return torch.gather(probabilities, 1, actions.reshape(-1, 1).long())[:, 0]
