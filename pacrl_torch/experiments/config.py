"""Turn nodes of the Hydra config into objects. A target's signature is its node's schema."""

import inspect
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf

# For each plain annotation, its name in messages and the types that it takes.
_PLAIN: dict[Any, tuple[str, tuple[type, ...]]] = {
    bool: ("true or false", (bool,)),
    int: ("a whole number", (int,)),
    float: ("a number", (int, float)),
    str: ("text", (str,)),
    Path: ("a path", (str,)),
    types.NoneType: ("null", (types.NoneType,)),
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
    try:
        parameters = inspect.signature(function, eval_str=True).parameters
    except NameError:  # Annotations that name a type-checking-only import accept anything.
        parameters = inspect.signature(function).parameters
    open_ended = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    for name, value in values.items():
        if name not in parameters and not open_ended:
            raise ValueError(f"{prefix}{name} is no option; --cfg job lists the options")
        if name in parameters and isinstance(value, int | float | str | list | dict | None):
            choices = dict(_alternatives(parameters[name].annotation, value))
            if not any(choices.values()):
                raise ValueError(f"{prefix}{name} must be {' or '.join(choices)}, not {value!r}")


def _alternatives(hint: Any, value: Any) -> Iterator[tuple[str, bool]]:
    """Each of an annotation's alternatives in words, and whether it takes ``value`` as it is."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        for part in parts:
            yield from _alternatives(part, value)
    elif origin is typing.Literal:
        yield f"one of {', '.join(map(str, parts))}", value in parts
    elif origin in (tuple, list, Sequence):
        listed = isinstance(value, list)
        item, *others = set(parts) - {...} or {Any}
        if item in _PLAIN and not others:
            words, kinds = _PLAIN[item]
            yield f"a list [{words}, ...]", listed and all(type(each) in kinds for each in value)
        else:
            yield "a list", listed
    elif origin in (dict, Mapping):
        yield "a mapping {key: value, ...}", isinstance(value, dict)
    elif hint in _PLAIN:
        yield _PLAIN[hint][0], type(value) in _PLAIN[hint][1]
    elif isinstance(hint, type) and hint not in (Any, object, inspect.Parameter.empty):
        # Numbers, lists and mappings may stand for another class, such as a tensor, but not text.
        yield f"a {hint.__name__}", not isinstance(value, str | None)
    else:
        yield "anything", True
