"""Which column, or JSON key, holds which field: by its name, its data set, or `--columns`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from crossreel.core.runtime.errors import UserError, require, suggestion

KEY = "(key)"
"""The heading given to the key under which a JSON object lists a video or an image."""
SPLIT_NAMES = ("split", "subset partition data_split")
UNITS = {
    name: unit
    for unit, names in {
        "s": "s sec secs second seconds",
        "ms": "ms msec msecs millis millisecond milliseconds",
        "min": "min mins minute minutes",
        "frames": "frame frames",
    }.items()
    for name in names.split()
}
_TIMES = ("start", "end", "length", "windows", "duration")
_FILLER = re.compile("time|timestamp|timecode|ts|t|at|clip|segment|moment|event")
_SEVERAL = ("query", "text", "labels")  # these gather numbered columns: caption_1, caption_2
_CONSTANTS = ("unit", "fps")
_LOOKS_TIMED = re.compile(
    r"(^|_)(start\w*|begin\w*|end|ends|stop|onset|times?|timestamps?|timecode|t_\w+|frame"
    r"|windows?|spans?|interval|range|seconds|ms)(_|$)"
)
_CHANGES_MEANING = re.compile(
    r"(is_)?(negative|relevant|present|exists|ignored?|excluded?|deleted|rejected)"
    r"|((time|clip|video)_)?offset(_\w+)?|(start|end)(_time)?_\d+"
)


@dataclass(frozen=True)
class Layout:
    """A published data set whose headings alone would mislead."""

    signature: str
    """Headings that it has, and after a `-` those that it has not."""
    columns: str
    only: tuple[str, str] | None = None
    """A heading, and its value in the rows to keep."""
    has_blanks: bool = False
    """Whether rows with no text are part of the release, and so no mistake."""


@dataclass(frozen=True)
class Schema:
    names: Mapping[str, Sequence[str]]
    """Each field's headings, in groups. An earlier group wins; two of one group are a conflict."""
    file: str
    text: str
    layouts: Mapping[str, Layout] = field(default_factory=dict)


@dataclass
class Plan:
    """How to read the rows that have one set of headings."""

    headings: dict[str, list[str]]
    constants: dict[str, str]
    units: dict[str, str]
    unused: list[str]
    layout: str
    fault: str

    @cached_property
    def times(self) -> list[str]:
        return [h for name in ("start", "end", "windows") for h in self.headings.get(name, [])]

    def fields(self, row: Mapping[str, Any]) -> dict[str, Any]:
        return self.constants | {
            name: row[own[0]] if len(own) == 1 else tuple(row[heading] for heading in own)
            for name, own in self.headings.items()
        }


@lru_cache(4096)
def plain(heading: str) -> str:
    """'Start Time (s)' and 'startTimeS' as 'start_time_s'."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Za-z])(?=\d)", " ", heading).lower()
    spaced = re.sub(r"(h+:)?m+:ss(\.\w+)?", "", spaced).replace("%", " percent")
    return "_".join(re.findall(r"[^\W_]+", spaced))


def _unit(heading: str) -> str:
    return next((UNITS[word] for word in plain(heading).split("_") if word in UNITS), "")


def _spellings(name: str, heading: str) -> list[str]:
    """What to look a heading up as, best first. Underscores do not count."""
    words = plain(heading).split("_")
    forms = [words]
    if name in _TIMES:
        bare = [w for w in words if w not in UNITS and not (w == "in" and _unit(heading))]
        forms += [bare, [word for word in bare if not _FILLER.fullmatch(word)]]
    if name in _SEVERAL and words[-1].isdigit():
        forms.append(words[:-1])
    return ["".join(form) for form in forms]


class Columns:
    """A schema and the user's `--columns`, for all the files of one command."""

    def __init__(self, schema: Schema, given: str | None = None) -> None:
        self.schema, self._given = schema, self._parse(given or "", schema)
        self._ranks = {
            name: {
                alias.replace("_", ""): rank
                for rank, group in enumerate(groups)
                for alias in group.split()
            }
            for name, groups in schema.names.items()
        }
        self._plans: dict[tuple[str, ...], Plan] = {}
        self._unseen = {
            plain(heading): heading
            for name, own in self._given.items()
            if name not in _CONSTANTS
            for heading in own
        }
        self.is_text = lru_cache(4096)(self._is_text)

    @staticmethod
    def _parse(text: str, schema: Schema) -> dict[str, list[str]]:
        mapping: dict[str, list[str]] = {}
        known = [*schema.names, "ignore"]
        for part in filter(str.strip, re.split(r",(?=[^,=]*=|\s*$)", text)):
            name, _, value = (side.strip() for side in part.partition("="))
            name = schema.text if name.lower() in ("query", "text", "caption") else name.lower()
            require(
                name in known and value and (name not in mapping or name == "ignore"),
                f"--columns: cannot read '{part}'.{suggestion(name, set(known) - {name})} Write "
                f"FIELD=COLUMN, once for each field, with commas between. The fields are "
                f"{', '.join(known)}.",
            )
            mapping.setdefault(name, []).extend(own.strip() for own in value.split("+"))
        return mapping

    def _rank(self, name: str, heading: str) -> int | None:
        if heading == KEY:
            return 99 if name == self.schema.file else None
        ranks = self._ranks[name]
        rank = next((ranks[form] for form in _spellings(name, heading) if form in ranks), None)
        in_other_unit = name in _TIMES and _unit(heading) not in ("", "s")
        return None if rank is None else rank + 10 * in_other_unit

    def _is_text(self, heading: str) -> bool:
        given = map(plain, self._given.get(self.schema.text, []))
        return plain(heading) in given or self._rank(self.schema.text, heading) is not None

    def plan(self, headings: Iterable[str]) -> Plan:
        key = tuple(headings)
        if key not in self._plans:
            self._plans[key] = self._plan(key)
        return self._plans[key]

    def _plan(self, headings: tuple[str, ...]) -> Plan:
        present = {plain(heading): heading for heading in headings if heading != KEY}
        layout, mapping = "", {}
        for name, known in self.schema.layouts.items():
            if all((w.lstrip("-") in present) != (w[0] == "-") for w in known.signature.split()):
                layout, mapping = name, self._parse(known.columns, self.schema)
        ignored = [*mapping.get("ignore", []), *self._given.get("ignore", [])]
        chosen: dict[str, list[str]] = {}
        constants: dict[str, str] = {}
        for name, own in [*mapping.items(), *self._given.items()]:
            if name != "ignore" and all(plain(heading) in present for heading in own):
                chosen[name] = [present[plain(heading)] for heading in own]
                constants.pop(name, None)
            elif name in _CONSTANTS:
                constants[name] = own[0]
        taken = {*map(plain, ignored), *(plain(h) for own in chosen.values() for h in own)}
        free = [h for h in headings if h == KEY or (plain(h) and plain(h) not in taken)]
        faults = []
        for name in self._ranks:
            if name in chosen or name in constants or _has_times_otherwise(name, chosen):
                continue
            ranks = {h: rank for h in free if (rank := self._rank(name, h)) is not None}
            if best := [h for h in ranks if ranks[h] == min(ranks.values())]:
                stems = {plain(heading).rstrip("_0123456789") for heading in best}
                if len(best) > 1 and (name not in _SEVERAL or len(stems) > 1):
                    faults.append(
                        f"'{best[0]}' and '{best[1]}' could both be the {name}. Keep one, or "
                        f"choose with --columns '{name}={best[0]}'."
                    )
                chosen[name], free = best, [h for h in free if h not in best]
        unused = [heading for heading in free if heading != KEY]
        faults += self._faults(chosen, unused)
        units = {name: _unit(chosen[name][0]) for name in _TIMES if name in chosen}
        ends = {units[name] for name in ("start", "end", "length") if name in units}
        if "" in ends and ends - {"", "s"} and "unit" not in chosen | constants:
            faults.append("only one time has a unit. Give the other's, as in --columns unit=s.")
        return Plan(chosen, constants, units, unused, layout, faults[0] if faults else "")

    def _faults(self, chosen: dict[str, list[str]], unused: list[str]) -> Iterable[str]:
        timed = bool(chosen.keys() & {"start", "end", "windows"})
        for heading in unused:
            name, remedy = plain(heading), f"--columns 'ignore={heading}'"
            if _CHANGES_MEANING.fullmatch(name):
                yield (
                    f"'{heading}' may change what a row means, and is not read. Apply it to the "
                    f"rows and remove it, or pass it over with {remedy}."
                )
            elif "start" in self._ranks and not timed and _LOOKS_TIMED.search(name):
                yield (
                    f"'{heading}' looks like a time, and is not read. Name the times with "
                    f"--columns 'start=COLUMN,end=COLUMN,unit=s', or pass it over with {remedy}."
                )
        if ("start" in chosen) != ("end" in chosen or "length" in chosen):
            lacking = "end" if "start" in chosen else "start"
            yield (
                f"no column gives the {lacking}. Name it with --columns '{lacking}=COLUMN', or "
                "name a window's length with 'length=COLUMN'."
            )

    def missing(self, headings: Sequence[str]) -> str:
        """Why these headings are not enough, or nothing if they are."""
        found = self.plan(headings).headings
        for name in (self.schema.file, self.schema.text):
            if name not in found:
                listed = ", ".join([h[:40] for h in headings if h and h != KEY][:20]) or "nothing"
                wanted = "+".join(self._given.get(name, [name]))
                return (
                    f"'{wanted}' is missing; there is {listed}. Add it, or name the column that "
                    f"holds it with --columns '{name}=COLUMN'."
                )
        return ""

    def saw(self, headings: Iterable[str]) -> None:
        for heading in headings:
            self._unseen.pop(plain(heading), None)

    def require_all_seen(self, files: Iterable[object]) -> None:
        """One file may lack a column, as a test file lacks times. All of them may not."""
        for heading in self._unseen.values():
            raise UserError(
                f"--columns names '{heading}', which is not in {' or '.join(map(str, files))}. "
                "Check its spelling."
            )


def _has_times_otherwise(name: str, chosen: Mapping[str, Sequence[str]]) -> bool:
    """Beside `start` and `end`, a `segment` or a `timestamp` is no window, and the reverse."""
    if name == "windows":
        return "start" in chosen
    return (name in ("start", "end") and "windows" in chosen) or (
        name == "end" and "length" in chosen
    )
