"""Which columns of a log hold which field."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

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
PROBABILITIES = ("action_probabilities", "action_log_probabilities")
VECTORS = ("next_observations", "observations", "actions")
IDS = ("episode_ids", "group_ids", "cluster_ids", "runs")
OUTCOMES = ("rewards", "terminations", "truncations", "dones")


def key(name: str) -> str:
    """A column's name without case, padding or punctuation; a prime stands for "next"."""
    name = name.removeprefix("_meta.")  # the group in which Tianshou keeps its arrays
    return re.sub(r"[\W_]+", "", re.sub(r"(?<=\w)['′’](?!\w)", "next", name.casefold()))


def natural(name: str) -> tuple[str, str]:
    """A sorting key that puts s2 before s10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name


def count_known(cells: Sequence[str], mapping: ColumnMap) -> int:
    """How many cells of a line are usual names or mapped ones."""
    wanted = [name for names in mapping.values() for name in _as_list(names)]
    known = {name for names in NAMES.values() for name in names} | set(map(key, wanted)) - {""}
    return sum(
        key(cell) in known
        or any(_component(cell, field) for field in VECTORS)
        or any(fnmatchcase(cell.lower(), pattern.lower()) for pattern in wanted)
        for cell in cells
        if not cell.lstrip("-")[:1].isdigit() or cell in wanted
    )


def match_columns(names: Sequence[str], mapping: ColumnMap) -> Fields:
    """Give each field that is present its columns, in the order of its coordinates.

    `mapping` goes from a field to a column, a pattern such as "lab_*", a list, or None to leave
    the field out. Fields that it does not mention are recognised by name.
    """
    fields = {
        field_called(field): [name for wanted in _as_list(columns) for name in find(wanted, names)]
        for field, columns in mapping.items()
    }
    taken = {name for columns in fields.values() for name in columns}
    free = [name for name in names if name not in taken]
    for field in NAMES:
        # Probabilities are recognised later, once the actions are known.
        if field in PROBABILITIES or (field == "runs" and fields["episode_ids"]):
            fields.setdefault(field, [])
        elif field == "cluster_ids" and field not in fields:
            parts = fields["episode_ids"] if len(fields["episode_ids"]) > 1 else []
            fields[field] = _recognise(field, [*free, *parts, *fields.get("runs", ())])
        elif field not in fields:
            fields[field] = _recognise(field, free)
            free = [name for name in free if name not in fields[field]]
    for field in ("observations", "rewards"):
        if not fields[field]:
            raise ValueError(
                f"No column holds the {field}: the columns are {_listed(names)}. Name one "
                f"{NAMES[field][1]!r}, or pass columns={{{field!r}: 'its name'}}."
            )
    if "next_observations" not in map(field_called, mapping):
        fields["next_observations"] = _successors(fields, free)
    if not fields["next_observations"] and "observations" not in map(field_called, mapping):
        for name in free:
            if re.fullmatch(rf"(prev|previous|old)({'|'.join(_STATES)})\d*", key(name)):
                raise ValueError(
                    f"Either {name!r} or {fields['observations'][0]!r} could be the state before "
                    "each step. Map 'observations', and 'next_observations' if there are any."
                )
    for field, columns in fields.items():
        if len(columns) > 1 and field not in (*VECTORS, *IDS, *PROBABILITIES, "terminations"):
            raise ValueError(f"{field} takes one column, not {_listed(columns)}: choose one.")
        for name in columns:
            if names.count(name) > 1:
                raise ValueError(f"Two columns are called {name!r}: rename or remove one.")
    return {field: fields[field] for field in sorted(fields, key=_rank) if fields[field]}


def find(wanted: str, names: Sequence[str]) -> list[str]:
    """The columns that a user's name or pattern stands for."""
    found = (
        [name for name in names if name == wanted]
        or [name for name in names if name.startswith(f"{wanted}.")]
        or [name for name in names if "*" in wanted and fnmatchcase(name.lower(), wanted.lower())]
        or [name for name in names if key(wanted) and key(name) == key(wanted)]
    )
    if not found:
        raise ValueError(f"There is no column {wanted!r}: choose among {_listed(names)}.")
    return found


def field_called(name: str) -> str:
    """The field that a key of the user's mapping stands for."""
    for field, names in NAMES.items():
        if key(name) in names or (field, key(name)) == ("cluster_ids", "cluster"):
            return field
    raise ValueError(
        f"{name!r} is not a field. `columns` goes from field to column, as in "
        f"columns={{'rewards': 'profit'}}; the fields are {', '.join(NAMES)}."
    )


def _recognise(field: str, names: Sequence[str]) -> list[str]:
    """The columns whose names are usual for `field`: one, or one for each coordinate."""
    whole = [name for name in names if key(name) in NAMES[field]]
    if field in OUTCOMES:  # LeRobot and TorchRL keep a step's outcome under `next`
        nested = (name for name in names if name.lower().startswith("next."))
        whole = [name for name in nested if key(name[5:]) in NAMES[field]] or whole
    families: dict[tuple[str, bool], list[tuple[int, str]]] = {}
    for name in names if field in VECTORS else ():
        if name not in whole and (part := _component(name, field)):
            stem, label = part
            numbered = label.isdigit()
            families.setdefault((stem, numbered), []).append((int(label) if numbered else 0, name))
    rivals = [(key(name), [name]) for name in dict.fromkeys(whole)]
    # `state_value` beside `state` or `state_0` is no coordinate, nor is `action_probability`.
    for numbered in (True, False):
        if numbered or (not rivals and field != "actions"):
            rivals += [
                (stem, [name for _, name in sorted(members, key=lambda member: member[0])])
                for (stem, kind), members in families.items()
                if kind == numbered
            ]
    chosen = [columns for stem, columns in rivals if len(stem) > 1] or [c for _, c in rivals]
    if len(chosen) > 1:
        raise ValueError(
            f"Both {_listed(chosen[0])} and {_listed(chosen[1])} could hold the {field}. Say "
            f"which, as in columns={{{field!r}: {chosen[0][0]!r}}}."
        )
    return chosen[0] if chosen else []


def _component(name: str, field: str) -> tuple[str, str] | None:
    """Split `obs_3`, `obs[3]`, `obs3` or `state.speed` into the stem and the coordinate's label."""
    words = re.findall(r"\d+|[^\W\d_]+", re.sub(r"['′’]", " next ", name.casefold()))
    if len(words) > 2 and words[-1] == "next":
        words = [words[-1], *words[:-1]]
    for length in (3, 2, 1):
        stem, label = "".join(words[:length]), "_".join(words[length:])
        if label and stem in NAMES[field] and (label.isdigit() or len(stem) > 1):
            return stem, label
    return None


def _successors(fields: Fields, free: Sequence[str]) -> list[str]:
    """The columns of the next observation, in the order of those of the observation."""
    current, following = fields["observations"], fields["next_observations"]
    if len(current) == 1 and len(following) == 1:
        return following
    found = []
    for name in current:
        spellings = (f"next{key(name)}", f"{key(name)}next")
        label = (_component(name, "observations") or ("", key(name)))[1]
        found += [
            other
            for other in (*following, *free)
            if key(other) in spellings
            or (_component(other, "next_observations") or ("", None))[1] == label
        ][:1]
    if len(found) == len(current):
        return found
    if not found and len(following) <= 1:
        return following
    raise ValueError(
        f"The observation is in {_listed(current)}, but the next one in "
        f"{_listed(following or found)}. List a column for each coordinate with "
        "columns={'next_observations': [...]}, or pass None there to derive them."
    )


def _rank(field: str) -> tuple[bool, int]:
    return field != "observations", list(NAMES).index(field)


def _as_list(columns: str | Sequence[str] | None) -> list[str]:
    if columns is None:
        return []
    return [str(columns)] if isinstance(columns, str | int) else [str(name) for name in columns]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name) for name in names[:20]) + (", …" if len(names) > 20 else "")
