"""Runs side by side: groups of seeds, what sets them apart, and their curves."""

import json
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from crossreel.core.runtime import storage
from crossreel.core.runtime.errors import UserError, require
from crossreel.core.runtime.progress import say_some
from crossreel.core.runtime.storage import Location
from crossreel.trainers.reports import page, stored
from crossreel.trainers.reports.findings import Chart
from crossreel.trainers.reports.results import aligned, figure, short

_MARK = b'content="crossreel compare"'
_SPLITS = ("val", "test")
_NO_DIFFERENCE = re.compile(
    r"(run|seed|backbone|sentence_encoder|fps|workers|tracker|features\.cache)$"
    r"|checkpoint\.|cluster\.|engine\.(?!precision)"
)
_HEADLINES_OF_VERSION_1 = {
    "vmrnet": ["MR-full-R1@0.5", "MR-full-R1@0.7", "MR-full-mAP"],
    "icca": ["i2t_mAP", "t2i_mAP"],
    "dual_encoding": ["t2v_R@1", "t2v_R@5", "t2v_R@10"],
}
_BARS, _MOST_BARS = "▁▂▃▄▅▆▇█", 20
_LATEX = {sign: rf"\{sign}" for sign in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "[": "{[}",
    "<": "$<$",
    ">": "$>$",
    "|": "$|$",
    "±": r"$\pm$",
}


@dataclass
class _Run:
    folder: Location
    record: dict[str, Any]
    results: dict[str, Any]

    @classmethod
    def open(cls, folder: Location) -> "_Run":
        record = stored.RUN.read(folder / stored.RECORD)
        try:
            results = json.loads(storage.read_bytes(folder / stored.RESULTS))
        except ValueError as error:
            raise UserError(
                f"{folder / stored.RESULTS} is damaged. Write it again: crossreel train "
                f"{record['kind']} --run {folder} --resume"
            ) from error
        require(
            results.get("version", 1) <= stored.RESULTS_VERSION,
            f"{folder} was written by a later release. Upgrade crossreel.",
        )
        return cls(folder, record, results)

    def settings(self, names: dict[str, str]) -> dict[str, Any]:
        """Inputs count by content. `names` gives each fingerprint one name, for all runs."""
        own = {k: v for k, v in self.record["settings"].items() if not _NO_DIFFERENCE.match(k)}
        for part, fingerprint in self.record["inputs"].items():
            key = part.replace(" ", "_")
            if fingerprint not in names:
                name = self.record["settings"].get(key) or fingerprint[:8]
                names[fingerprint] = (
                    f"{name} ({fingerprint[:8]})" if name in names.values() else name
                )
            own[key] = names[fingerprint]
        changes = [change.partition(", ")[2] for change in self.record.get("changes", [])]
        return {"kind": self.record["kind"], **own} | (
            {"changed": "; ".join(changes)} if changes else {}
        )


def _finished(folders: Sequence[Location]) -> list[_Run]:
    found: list[Location] = []
    for folder in folders:
        if seeds := stored.seeds_in(folder):
            found += [stored.seed_folder(folder, seed) for seed in seeds]
        else:
            require(
                storage.exists(folder / stored.RECORD),
                f"{folder} holds no run. Give folders that `crossreel train` wrote.",
            )
            found.append(folder)
    is_finished = {folder: storage.exists(folder / stored.RESULTS) for folder in found}
    require(any(is_finished.values()), "No run has finished. Give one that has, or resume these.")
    say_some("Unfinished runs, left out", [str(run) for run in found if not is_finished[run]])
    return [_Run.open(folder) for folder in is_finished if is_finished[folder]]


def _over_seeds(each: Sequence[dict[str, float]]) -> dict[str, dict[str, Any]]:
    values = {metric: [own[metric] for own in each if metric in own] for metric in each[0]}
    return {
        metric: {
            "mean": round(statistics.fmean(own), 5),
            "std": round(statistics.stdev(own), 5) if len(own) > 1 else None,
            "values": own,
        }
        for metric, own in values.items()
    }


def _summary(runs: Sequence[_Run]) -> dict[str, Any]:
    first, kind = runs[0], runs[0].record["kind"]
    headline = first.results.get("headline") or _HEADLINES_OF_VERSION_1[kind]
    rows = [row for run in runs for row in stored.read_log(run.folder)]
    curves = {}
    for metric in headline:
        by_epoch = defaultdict(list)
        for row in rows:
            if f"val/{metric}" in row:
                by_epoch[row["epoch"]].append(row[f"val/{metric}"])
        means = [round(statistics.fmean(own), 5) for own in by_epoch.values()]
        curves[metric] = {"epoch": list(by_epoch), "mean": means}
    homes = (
        r.folder.parent if re.fullmatch(r"seed-\d+", r.folder.name) else r.folder for r in runs
    )
    splits = [split for split in _SPLITS if split in first.results]
    return {
        "name": ", ".join(dict.fromkeys(home.name for home in homes)),
        "kind": kind,
        "runs": [str(run.folder) for run in runs],
        "seeds": [run.record["settings"]["seed"] for run in runs],
        "headline": headline,
        **{split: _over_seeds([run.results[split] for run in runs]) for split in splits},
        "baselines": first.results.get("baselines", {}),
        "curves": curves,
    }


def compare(
    folders: Sequence[Location], split: str | None = None, form: str = "text"
) -> "Comparison":
    names: dict[str, str] = {}
    by_settings = defaultdict(list)
    for run in _finished(folders):
        by_settings[json.dumps(run.settings(names), sort_keys=True)].append(run)
    settings = [json.loads(key) for key in by_settings]
    groups = [_summary(runs) for runs in by_settings.values()]
    uses = Counter(group["name"] for group in groups)
    for group, own in zip(groups, settings, strict=True):
        if uses[group["name"]] > 1:
            group["name"] = group["runs"][0]
        # Every setting of one model differs from another model's, which would tell nothing.
        peers = [other for other in settings if other["kind"] == own["kind"]]
        group["settings"] = {
            key: value
            for key, value in own.items()
            if any(
                other.get(key) != value
                for other in (settings if key in ("kind", "data") else peers)
            )
        }
    split = split or ("test" if all("test" in group for group in groups) else "val")
    for group in groups:
        require(split in group, f"{group['runs'][0]} has no {split} results. Check --split.")
    return Comparison(form, split=split, groups=groups)


class Comparison(dict[str, Any]):
    """The figures, as JSON. `str` gives their tables."""

    def __init__(self, form: str, **content: Any) -> None:
        super().__init__(content)
        self.form = form

    def _by_headline(self) -> dict[tuple[str, ...], list[dict[str, Any]]]:
        found = defaultdict(list)
        for group in self["groups"]:
            found[tuple(group["headline"])].append(group)
        return found

    def tables(self, with_curves: bool = False) -> list[list[list[str]]]:
        """One for each set of headline metrics, with its heading first."""
        return [self._table(*pair, with_curves) for pair in self._by_headline().items()]

    def _table(
        self, headline: Sequence[str], groups: list[dict[str, Any]], with_curves: bool
    ) -> list[list[str]]:
        split = self["split"]
        scale = {m: max(group[split][m]["mean"] for group in groups) for m in headline}
        owners = defaultdict(list)
        for group in groups:
            for name, own in group["baselines"].items():
                cells = [figure(own[split][m], scale[m]) for m in headline] if split in own else []
                owners[name, *cells].append(group["name"])
        rows = [[split, "seeds", *map(short, headline), "settings", f"{short(headline[0])} on val"]]
        for (name, *cells), of in sorted(owners.items(), key=lambda pair: pair[0][0]):
            note = f"for {', '.join(of)}" if len(of) < len(groups) else ""
            rows += [[name, "", *cells, note, ""]] if cells else []
        curves = _sparklines([group["curves"][headline[0]]["mean"] for group in groups])
        for group, curve in zip(groups, curves, strict=True):
            figures = {m: (group[split][m]["mean"], group[split][m]["std"]) for m in headline}
            cells = [
                " ± ".join(figure(value, scale[metric]) for value in own if value is not None)
                for metric, own in figures.items()
            ]
            differences = ", ".join(f"{key}={value}" for key, value in group["settings"].items())
            rows.append([group["name"], str(len(group["seeds"])), *cells, differences, curve])
        columns = list(zip(*rows, strict=True))[: None if with_curves else -1]
        printable = [
            [re.sub(r"[\x00-\x1f\x7f-\x9f]", "?", c) for c in own]
            for own in columns
            if any(own[1:])
        ]
        return [list(row) for row in zip(*printable, strict=True)]

    def __str__(self) -> str:
        write = {"text": aligned, "markdown": _markdown, "latex": _latex}[self.form]
        return "\n\n".join(map(write, self.tables(with_curves=self.form == "text")))

    def page(self) -> bytes:
        charts = []
        for headline, groups in self._by_headline().items():
            for metric in headline:
                curves = {group["name"]: group["curves"][metric] for group in groups}
                lines = {name: (own["epoch"], own["mean"]) for name, own in curves.items()}
                chart = Chart(f"{short(metric)} on val", "epoch", lines)
                zero_shot = {
                    group["baselines"].get("zero-shot", {}).get("val", {}).get(metric)
                    for group in groups
                }
                if len(zero_shot) == 1 and None not in zero_shot:
                    chart.levels["zero-shot"] = zero_shot.pop()
                charts.append(chart)
        return page.render("compare", title="Comparison", tables=self.tables(), curves=charts)

    def write_page(self, path: Location) -> None:
        require(
            not storage.exists(path)
            or (path.is_file() and _MARK in storage.read_range(path, 0, 256)),
            f"{path} exists, and is not a comparison. Choose another --html.",
        )
        storage.write_bytes(path, self.page())


def _sparklines(curves: Sequence[Sequence[float]]) -> list[str]:
    """All on one scale."""
    values = [value for curve in curves for value in curve] or [0]
    low, span = min(values), max(values) - min(values) or 1
    stride = -(-max(map(len, curves)) // _MOST_BARS) or 1
    return ["".join(_BARS[round(7 * (v - low) / span)] for v in own[::stride]) for own in curves]


def _markdown(rows: Sequence[Sequence[str]]) -> str:
    lines = [[re.sub(r"([\\|*`<\[&$~_])", r"\\\1", cell) for cell in row] for row in rows]
    lines.insert(1, ["---"] * len(rows[0]))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _latex(rows: Sequence[Sequence[str]]) -> str:
    escapes = str.maketrans(_LATEX)
    heading, *body = (" & ".join(cell.translate(escapes) for cell in row) + r" \\" for row in rows)
    begin = rf"\begin{{tabular}}{{{'l' * len(rows[0])}}}"
    return "\n".join([begin, r"\hline", heading, r"\hline", *body, r"\hline", r"\end{tabular}"])
