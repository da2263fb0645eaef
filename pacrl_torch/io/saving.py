"""One safetensors file, with a JSON tree in its header, for results, priors and features.

Loading builds only the classes named here or registered as `Saveable`, and runs no code from the
file. A user's callables are not stored, and are passed again on loading.
"""

import json
import os
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ..certificates.certificate import Certificate
from ..data.ranges import ReturnRange
from ..data.vocabulary import Vocabulary
from ..features import automatic, discrete, smooth, tiles  # noqa: F401 (they register their names)
from ..features.base import CallableFeatures, FeatureMap, evaluation_copy
from ..features.saveable import Saveable
from ..models.prior import GaussianPrior

VERSION = 1
_HEADER = "pacrl_torch"
_RECORDS: dict[str, Callable[..., Any]] = {
    "range": ReturnRange,
    "certificate": Certificate,
    "vocabulary": Vocabulary,
}
FilePath = str | os.PathLike[str]


def save(thing: Any, path: FilePath) -> None:
    """Write a result, prior or feature map. ``path`` is replaced in one step, or left as it was."""
    tensors: dict[str, Tensor] = {}
    header = json.dumps({"version": VERSION, "content": _encode(thing, tensors, "content")})
    target = Path(path)
    if target.is_dir():
        raise ValueError(f"{target} is a folder. Name a file, such as result.safetensors.")
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("xb") as file:
            file.write(safetensors.torch.save(tensors, {_HEADER: header}))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def load(path: FilePath, callables: Mapping[str, Any]) -> Any:
    """Read what `save` wrote. ``callables`` holds the user's, by the name of their argument."""
    if not Path(path).is_file():
        raise ValueError(f"There is no file at {path}. Pass the path that was given to save.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[_HEADER])
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if header["version"] > VERSION:
            raise ValueError(
                f"{path} has format version {header['version']}, and this release reads up to "
                f"{VERSION}. Upgrade pacrl_torch."
            )
        return _decode(header["content"], tensors, callables)
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(
            f"{path} is damaged, or was not saved by pacrl_torch ({error}). Save it again."
        ) from None


def _encode(thing: Any, tensors: dict[str, Tensor], role: str) -> Any:
    def node(kind: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
        encoded = {name: _encode(part, tensors, name) for name, part in arguments.items()}
        return {"kind": kind, "arguments": encoded}

    if thing is None or isinstance(thing, str | int | float):
        return thing
    if isinstance(thing, Tensor):
        tensors[key := str(len(tensors))] = thing.detach().cpu().contiguous().clone()
        return {"kind": "tensor", "key": key}
    if isinstance(thing, list | tuple):
        return [_encode(part, tensors, role) for part in thing]
    if isinstance(thing, dict):
        return node("mapping", thing)
    if isinstance(thing, GaussianPrior):
        spread = {"std": thing.scale()} if thing.is_diagonal else {"covariance": thing.covariance()}
        return node("prior", {"mean": thing.mean, **spread, "features": thing.features})
    for name, kind in Saveable.named.items():
        if type(thing) is kind:
            return node(name, thing.arguments())
    for name, record in _RECORDS.items():
        if type(thing) is record:
            return node(name, vars(thing))
    if not callable(thing) or role == "content":
        raise ValueError(
            f"A {type(thing).__name__} cannot be saved. Save a result, a prior or a feature map."
        )
    size = thing.size if isinstance(thing, FeatureMap) else None
    return {"kind": "callable", "role": role, "size": size}


def _decode(node: Any, tensors: Mapping[str, Tensor], callables: Mapping[str, Any]) -> Any:
    if isinstance(node, list):
        return tuple(_decode(part, tensors, callables) for part in node)
    if not isinstance(node, dict):
        return node
    if node["kind"] == "tensor":
        return tensors[node["key"]]
    if node["kind"] == "callable":
        return _given(node["role"], node["size"], callables)
    builders: dict[str, Any] = {**_RECORDS, **Saveable.named}
    builders.update(mapping=dict, prior=GaussianPrior)
    arguments = node["arguments"].items()
    with torch.no_grad():
        return builders[node["kind"]](**{k: _decode(v, tensors, callables) for k, v in arguments})


def _given(role: str, size: int | None, callables: Mapping[str, Any]) -> Any:
    given = callables.get(role)
    if given is None:
        raise ValueError(
            f"This file was saved with your own {role} callable, which a file cannot hold. "
            f"Pass the same one again, as {role}=..., when you load it."
        )
    given = evaluation_copy(given)
    if size is None:
        return given
    if isinstance(given, FeatureMap) and given.size != size:
        raise ValueError(f"features has size {given.size}, not {size}. Pass the original features.")
    return given if isinstance(given, FeatureMap) else CallableFeatures(given, size)
