"""Turn nodes of the Hydra config into objects. A target's signature is its node's schema."""

import inspect
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import make_dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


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
    try:
        parameters = inspect.signature(function, eval_str=True).parameters
    except NameError:  # Annotations that name a type-checking-only import accept anything.
        parameters = inspect.signature(function).parameters
    open_ended = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    for name, value in values.items():
        if name not in parameters and not open_ended:
            raise ValueError(f"{prefix}{name} is no option; --cfg job lists the options")
        if name in parameters and isinstance(value, int | float | str | list | dict | None):
            choices = _field_types(parameters[name].annotation)
            if not any(_validates(value, kind) for _, kind in choices):
                wanted = " or ".join(dict.fromkeys(words for words, _ in choices))
                raise ValueError(f"{prefix}{name} must be {wanted}, not {value!r}")


def _validates(value: Any, kind: Any) -> bool:
    """Whether a structured config's field takes ``value`` as it is, without converting it."""
    if kind is types.NoneType:
        return value is None
    schema = make_dataclass("Schema", [("field", kind)])
    try:
        node = OmegaConf.structured(schema(value), flags={"allow_objects": True})
    except OmegaConfBaseException:
        return False
    return kind is Any or node.field == value or value != value  # NaN is the target's to judge


def _field_types(hint: Any) -> list[tuple[str, Any]]:
    """An annotation's alternatives, each in words and as a type that OmegaConf supports."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return [choice for part in parts for choice in _field_types(part)]
    if origin is typing.Literal and all(isinstance(part, str) for part in parts):
        return [(f"one of {', '.join(parts)}", StrEnum("Choice", {part: part for part in parts}))]
    if origin in (tuple, list, Sequence):
        item, *others = set(parts) - {...} or {Any}
        if item in _WORDS and not others:
            return [(f"a list [{_WORDS[item]}, ...]", types.GenericAlias(list, item))]
        return [("a list", list[Any])]
    if hint is types.NoneType:
        return [("null", hint)]
    if hint is Path or hint in _WORDS:
        return [("a path", str) if hint is Path else (_WORDS[hint], hint)]
    if isinstance(hint, type) and hint not in (Any, object, inspect.Parameter.empty):
        # Numbers, lists and mappings may stand for another class, such as a tensor, but not text.
        return [(f"a {hint.__name__}", kind) for kind in (float, list[Any], dict[Any, Any])]
    return [("anything", Any)]
