"""Turn nodes of the Hydra config into objects, checking values against type annotations."""

import inspect
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf

_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Path: "a path",
    type(None): "null",
}


def build(config: DictConfig, key: str, *args: Any, omit: Sequence[str] = (), **extra: Any) -> Any:
    """Call the ``_target_`` of ``config.<key>`` with that node's other entries as keywords.

    ``args`` and ``extra`` are passed as they are, and entries named in ``omit`` are left out.
    """
    entries = {name: value for name, value in plain(config, key).items() if name not in omit}
    if "_target_" not in entries:
        raise ValueError(f"{key} must name a file of conf/{key}/; --help lists them")
    target = instantiate(entries, _partial_=True, _convert_="all")
    check_values(target.func, target.keywords, prefix=f"{key}.")
    return target(*args, **extra)


def plain(config: DictConfig, key: str = "") -> dict[str, Any]:
    """The config, or its node ``key``, as plain Python values with interpolations resolved."""
    node = OmegaConf.select(config, key)
    if not isinstance(node, DictConfig):
        raise ValueError(f"{key} must hold several keys, not {node!r}; --cfg job shows them")
    return typing.cast(dict[str, Any], OmegaConf.to_container(node, resolve=True))


def check_values(function: Callable[..., Any], values: Mapping[str, Any], *, prefix: str) -> None:
    """Raise a ``ValueError`` that names the config key if ``function`` cannot take a value."""
    parameters = inspect.signature(function).parameters
    open_ended = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    for name, value in values.items():
        if name not in parameters:
            if not open_ended:
                raise ValueError(f"{prefix}{name} is no option; --cfg job lists the options")
            continue
        hint = _resolve(parameters[name].annotation, function)
        if not _fits(value, hint):
            raise ValueError(f"{prefix}{name} must be {_describe(hint)}, not {value!r}")


def _resolve(hint: Any, function: Callable[..., Any]) -> Any:
    """An annotation as a type. One that names a type-checking-only import accepts anything."""
    holder = types.SimpleNamespace(__annotations__={"hint": hint})
    try:
        return typing.get_type_hints(holder, vars(inspect.getmodule(function)))["hint"]
    except NameError:
        return Any


def _fits(value: Any, hint: Any) -> bool:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, part) for part in parts)
    if origin is typing.Literal:
        return value in parts
    if origin in (tuple, list, Sequence):
        if not isinstance(value, list):
            return False
        if origin is tuple and Ellipsis not in parts:
            return len(value) == len(parts) and all(map(_fits, value, parts))
        return all(_fits(item, parts[0]) for item in value)
    if hint in _KINDS:
        return type(value) in {float: (int, float), Path: (str,)}.get(hint, (hint,))
    # A list may stand for a tensor and a dict for a mapping, but text for no other class.
    is_class = isinstance(hint, type) and hint not in (Any, object, inspect.Parameter.empty)
    return not (is_class and isinstance(value, str))


def _describe(hint: Any) -> str:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(_describe, parts))
    if origin is typing.Literal:
        return "one of " + ", ".join(map(str, parts))
    if origin is tuple and Ellipsis not in parts:
        return f"a list [{', '.join(map(_describe, parts))}]"
    if origin in (tuple, list, Sequence):
        return f"a list [{_describe(parts[0])}, ...]"
    return _KINDS.get(hint, f"a {getattr(hint, '__name__', hint)}")
