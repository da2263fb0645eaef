"""Which columns of a log hold which field."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import chain
from typing import NamedTuple

ColumnMap = Mapping[str, str | Sequence[str] | None]
Fields = dict[str, list[str]]  # the columns of each field that is present

_STATES = ("observations", "observation", "obs", "states", "state", "s")
_IDS = ("s", "", "id", "index", "idx")
_LOGGERS = ("action", "act", "behavior", "behaviour", "logging", "infosaction")
_PROBABILITIES = ("prob", "probs", "probability", "probabilities")
# Names are compared in lower case without punctuation. One letter yields to any longer name.
NAMES: dict[str, tuple[str, ...]] = {
    "next_observations": (
        *(f"{prefix}{state}" for prefix in ("next", "new") for state in _STATES),
        *(f"{state}{suffix}" for suffix in ("next", "prime", "tp1", "after") for state in _STATES),
        *("sp", "st1", "statet1", "obst1", "nextstatefeatures"),
    ),
    "observations": (
        *_STATES,
        *("currentstate", "statebefore", "obsbefore", "statet", "obst", "statefeatures"),
    ),
    "actions": ("actions", "action", "acts", "act", "a"),
    "rewards": ("rewards", "reward", "rews", "rew", "r"),
    "terminations": (
        *("terminations", "termination", "terminated", "terminateds"),
        *("terminals", "terminal", "isterminal", "isterminated"),
    ),
    "truncations": (
        *("truncations", "truncation", "truncated", "truncateds", "istruncated"),
        *("timeouts", "timeout", "timelimittruncated"),
    ),
    "dones": ("dones", "done", "isdone"),
    "episode_ids": (
        *("episodeids", "episodeid", "episodes", "episode", "episodeindex", "episodeidx"),
        *("episodenumber", "ep", "epid", "epsid", "trajectory", "trajectoryid", "traj", "trajid"),
        "mdpid",
    ),
    "cluster_ids": (
        *("clusterids", "clusterid"),
        *(f"{who}{end}" for who in ("patient", "subject", "participant", "user") for end in _IDS),
    ),
    "runs": tuple(f"{run}{end}" for run in ("run", "env", "worker", "session") for end in _IDS),
    "files": ("files", "sourcefile"),
    "reset_rows": ("resetrows",),
    "run_rows": ("runrows",),
    "episode_starts": ("episodestarts", "episodestart", "isfirst"),
    "final_rows": ("finalrows", "islast"),
    "group_ids": ("groupids", "groupid", "groups", "group"),
    "steps": (
        *("steps", "step", "stepid", "stepindex", "stepidx", "timesteps", "timestep", "t"),
        *("frameindex", "sequencenumber"),
    ),
    "times": ("times", "time", "timestamp"),
    "action_probabilities": (
        *(f"{whose}{what}" for whose in _LOGGERS for what in _PROBABILITIES),
        *("propensity", "propensities", "propensityscore", "propensityscores", "pscore", "pscores"),
    ),
    "action_log_probabilities": tuple(
        f"{whose}log{what}" for whose in ("", *_LOGGERS) for what in ("p", *_PROBABILITIES)
    ),
}
FIELD_OF = {name: field for field, names in NAMES.items() for name in names}
PROBABILITIES = ("action_probabilities", "action_log_probabilities")
VECTORS = ("next_observations", "observations", "actions")
IDS = ("episode_ids", "group_ids", "cluster_ids", "runs")
FLAGS = ("terminations", "truncations", "dones")
DATES = ("date", "datetime")
WORD = re.compile(r"\d+|[^\W\d_]+")
_PRIME = re.compile(r"(?<=\w)['′’](?!\w)")


class _Name(NamedTuple):
    """A column's `key`. Coordinates such as `obs[3]` or `state.speed` have a stem and a label."""

    key: str
    stem: str = ""
    label: str = ""


def key(name: str) -> str:
    """A column's name without case, padding or punctuation; a prime stands for "next"."""
    name = name.removeprefix("_meta.")  # the group in which Tianshou keeps its arrays
    return "".join(WORD.findall(_PRIME.sub("next", name.casefold())))


def called(names: Iterable[str], usual: Collection[str]) -> list[str]:
    """The columns that have one of the usual names."""
    return [name for name in names if key(name) in usual]


def natural(name: str) -> tuple[str, str]:
    """A sorting key that puts s2 before s10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name


def count_known(cells: Sequence[str], mapping: ColumnMap) -> int:
    """How many cells of a line are usual names or mapped ones."""
    wanted = {name for names in mapping.values() for name in _as_list(names)}
    known = (FIELD_OF.keys() | map(key, wanted)) - {""}
    patterns = [name.lower() for name in wanted if "*" in name]
    return sum(
        (name := _parse(cell)).key in known
        or bool(name.stem)
        or any(fnmatchcase(cell.lower(), pattern) for pattern in patterns)
        for cell in cells
        if not cell.lstrip("-")[:1].isdigit() or cell in wanted
    )


def match_columns(names: Sequence[str], mapping: ColumnMap) -> Fields:
    """Give each field that is present its columns, in the order of its coordinates.

    `mapping` goes from a field to a column, a pattern such as "lab_*", a list, or None to leave
    the field out. Fields that it does not mention are recognised by name.
    """
    counts = Counter(names)
    fields = {
        field_called(field): [*chain(*find(_as_list(columns), counts).values())]
        for field, columns in mapping.items()
    }
    mapped, parsed = set(fields), {name: _parse(name) for name in counts}
    taken = {name for columns in fields.values() for name in columns}
    free = parsed
    for field in (field for field in NAMES if field not in mapped):
        free = {name: parts for name, parts in free.items() if name not in taken}
        if field == "cluster_ids":  # a patient may also be a run, or a part of the episode's id
            ids = fields["episode_ids"] if len(fields["episode_ids"]) > 1 else []
            free |= {name: parsed[name] for name in (*ids, *fields.get("runs", ()))}
        # Probabilities are recognised later, once the actions are known.
        later = field in PROBABILITIES or (field == "runs" and fields["episode_ids"])
        fields[field] = [] if later else _recognise(field, free)
        taken.update(fields[field])
    for field in ("observations", "rewards"):
        if not fields[field]:
            raise ValueError(
                f"No column holds the {field}: the columns are {_listed(names)}. Name one "
                f"{NAMES[field][1]!r}, or pass columns={{{field!r}: 'its name'}}"
                + (", or a list of names if there are several." if field == "observations" else ".")
            )
    unused = [name for name in free if name not in taken]
    if "next_observations" not in mapped:
        fields["next_observations"] = _successors(fields, unused, parsed)
    for name in () if fields["next_observations"] or "observations" in mapped else unused:
        if re.fullmatch(rf"(prev|previous|old)({'|'.join(_STATES)})\d*", parsed[name].key):
            raise ValueError(
                f"Either {name!r} or {fields['observations'][0]!r} could be the state before "
                "each step. Map 'observations', and 'next_observations' if there are any."
            )
    for field, columns in fields.items():
        if len(columns) > 1 and field not in (*VECTORS, *IDS, *PROBABILITIES, "terminations"):
            raise ValueError(f"{field} takes one column, not {_listed(columns)}: choose one.")
        if twice := [name for name in columns if counts[name] > 1]:
            raise ValueError(f"Two columns are called {twice[0]!r}: rename or remove one.")
    return {field: fields[field] for field in ("observations", *NAMES) if fields[field]}


def find(wanted: Iterable[str], names: Iterable[str]) -> Fields:
    """The columns that each of a user's names or patterns stands for."""
    found, columns = {name: [name] for name in wanted}, dict.fromkeys(names)
    inexact, records, keys = found.keys() - columns, defaultdict(list), defaultdict(list)
    for name in columns if inexact else ():
        keys[key(name)].append(name)
        for dot in re.finditer(r"\.", name):
            records[name[: dot.start()]].append(name)
    for given in filter(inexact.__contains__, found):
        pattern = given.lower() if "*" in given else ""
        matches = [n for n in columns if fnmatchcase(n.lower(), pattern)] if pattern else []
        found[given] = records[given] or matches or (keys[key(given)] if key(given) else [])
        if not found[given]:
            raise ValueError(f"There is no column {given!r}: choose among {_listed([*columns])}.")
    return found


def field_called(name: str) -> str:
    """The field that a key of the user's mapping stands for."""
    if field := (FIELD_OF | {"cluster": "cluster_ids"}).get(key(name)):
        return field
    raise ValueError(
        f"{name!r} is not a field. `columns` goes from field to column, as in "
        f"columns={{'rewards': 'profit'}}; the fields are {', '.join(NAMES)}."
    )


def _parse(name: str) -> _Name:
    spaced = name.casefold().replace("'", " next ").replace("′", " next ").replace("’", " next ")
    words = WORD.findall(spaced)
    own = "".join(words) if name.isidentifier() else key(name)  # the same, but quicker
    if len(words) > 2 and words[-1] == "next":
        words = [words[-1], *words[:-1]]
    for length in range(min(len(words) - 1, 3), 0, -1):
        stem, label = "".join(words[:length]), "_".join(words[length:])
        if FIELD_OF.get(stem) in VECTORS and (label.isdigit() or len(stem) > 1):
            return _Name(own, stem, label)
    return _Name(own)


def _recognise(field: str, names: Mapping[str, _Name]) -> list[str]:
    """The columns whose names are usual for `field`: one, or one for each coordinate."""
    whole = [name for name, parts in names.items() if FIELD_OF.get(parts.key) == field]
    if field in ("rewards", *FLAGS):  # LeRobot and TorchRL keep a step's outcome under `next`
        nested = (name for name in names if name.lower().startswith("next."))
        whole = [name for name in nested if key(name[5:]) in NAMES[field]] or whole
    numbered: Fields = {}
    labelled: Fields = {}
    for name, (_, stem, label) in names.items() if field in VECTORS else ():
        if FIELD_OF.get(stem) == field and name not in whole:
            (numbered if label.isdigit() else labelled).setdefault(stem, []).append(name)
    for columns in numbered.values():
        columns.sort(key=lambda name: int(names[name].label))
    rivals = [(names[name].key, [name]) for name in whole] + list(numbered.items())
    # `state_value` beside `state` or `state_0` is no coordinate, nor is `action_probability`.
    if not rivals and field != "actions":
        rivals = list(labelled.items())
    chosen = [columns for stem, columns in rivals if len(stem) > 1] or [c for _, c in rivals]
    if len(chosen) > 1:
        raise ValueError(
            f"Both {_listed(chosen[0])} and {_listed(chosen[1])} could hold the {field}. Say "
            f"which, as in columns={{{field!r}: {chosen[0][0]!r}}}."
        )
    return chosen[0] if chosen else []


def _successors(fields: Fields, unused: Sequence[str], parsed: Mapping[str, _Name]) -> list[str]:
    """The columns of the next observation, in the order of those of the observation."""
    current, following = fields["observations"], fields["next_observations"]
    if len(current) == 1 == len(following) or not (following or unused):
        return following
    by_key, by_label = {}, {}
    for name in reversed([*following, *unused]):
        by_key[parsed[name].key] = name
        if FIELD_OF.get(parsed[name].stem) == "next_observations":
            by_label[parsed[name].label] = name
    matches = (
        by_label.get(label or own) or by_key.get(f"next{own}") or by_key.get(f"{own}next")
        for own, _, label in map(parsed.__getitem__, current)
    )
    found = list(filter(None, matches))
    if len(found) == len(current):
        return found
    if not found and len(following) <= 1:
        return following
    raise ValueError(
        f"The observation is in {_listed(current)}, but the next one in "
        f"{_listed(following or found)}. List a column for each coordinate with "
        "columns={'next_observations': [...]}, or pass None there to derive them."
    )


def _as_list(columns: str | Sequence[str] | None) -> list[str]:
    if columns is None:
        return []
    return [str(columns)] if isinstance(columns, str | int) else [str(name) for name in columns]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name) for name in names[:20]) + (", …" if len(names) > 20 else "")
