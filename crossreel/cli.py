"""The `crossreel` command. Flags and help come from the signatures in `crossreel.api`."""

import dataclasses
import inspect
import io
import json
import sys
import typing
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from types import NoneType, UnionType
from typing import Any

from crossreel.api import checking, inference, preparing, searching, training
from crossreel.core.runtime import flags, process
from crossreel.core.runtime.errors import UserError, exit_on_user_error, suggestion
from crossreel.core.runtime.progress import say
from crossreel.trainers import TASKS


def _print_metrics(metrics: Mapping[str, float]) -> None:
    for name, value in metrics.items():
        print(f"{name:<22}{value:7.2f}")


def _print_hits(hits: Sequence[Any]) -> None:
    from crossreel.core.inference.timeline import clock

    if not hits:
        say("No probable match.")
    for rank, hit in enumerate(map(dataclasses.asdict, hits), 1):
        is_speech = hit.get("source") == "speech"
        parts = (
            hit.get("video") or hit.get("image") or hit["text"],
            "start" in hit and f"{clock(hit['start'])} to {clock(hit['end'])}",
            f"score {hit['score']:.3f}",
            hit.get("match") is not None and f"match {hit['match']:.2f}",
            f'said: "{hit["text"]}"' if is_speech else ", ".join(hit.get("concepts", [])),
        )
        line = f"{rank:>2}. {'  '.join(part for part in parts if part)}"
        print("".join(c if c.isprintable() else "?" for c in line))  # no terminal escapes


def _print_checks(checks: Sequence[Any]) -> None:
    for check in checks:
        print(f"{'ok' if check.ok else 'FAIL':<5}{check.name:<38}{check.detail}")


# Each command's function, and how to print its result for a person.
_COMMANDS: dict[str, tuple[Callable[..., Any], Callable[[Any], None] | None]] = {
    "compare": (training.compare, print),
    "predict": (inference.predict, None),
    "evaluate": (inference.evaluate, _print_metrics),
    "find": (inference.find, _print_hits),
    "export_backbone": (inference.export_backbone, None),
    "index": (searching.index, None),
    "search": (searching.search, _print_hits),
    "export": (searching.export, None),
    "serve": (searching.serve, None),
    "doctor": (checking.doctor, _print_checks),
}


def _summary(function: Callable[..., Any]) -> str:
    return (function.__doc__ or "").partition("\n")[0]


def _choose(prog: str, arguments: list[str], choices: Mapping[str, str]) -> str:
    """Take the next word, or list the choices."""
    word = arguments.pop(0) if arguments else ""
    if word in choices:
        return word
    if word in ("-h", "--help"):
        print(f"usage: {prog} {{{','.join(choices)}}} ...\n")
        print("\n".join(f"  {name:<17}{summary}".rstrip() for name, summary in choices.items()))
        sys.exit(0)
    problem = f"'{word}' is no command.{suggestion(word, choices)} " if word else ""
    raise UserError(f"{problem}After `{prog}`, give one of {', '.join(choices)}.")


def _reading(hint: Any) -> dict[str, Any]:
    """How argparse should read a value. Anything but a number stays text, however much a query or
    a path looks like YAML."""
    options: dict[str, Any] = {}
    kinds, hints = set(), [hint]
    while hints:
        origin, parts = typing.get_origin(hint := hints.pop()), typing.get_args(hint)
        if origin in (Sequence, list):
            options["nargs"] = "+"
        if origin in (Sequence, list, UnionType, typing.Union):
            hints += parts
        elif origin is typing.Literal:
            options["choices"] = parts
            kinds.add(type(parts[0]))
        elif hint is not NoneType:
            kinds.add(hint)
    return options | ({"type": float if float in kinds else int} if kinds <= {int, float} else {})


def _call(
    prog: str,
    function: Callable[..., Any],
    show: Callable[[Any], None] | None,
    arguments: list[str],
) -> None:
    parser, helps = flags.Parser(prog, _summary(function)), flags.documented(function)
    several = None
    for name, parameter in inspect.signature(function).parameters.items():
        options = {"help": helps[name].replace("%", "%%"), **_reading(parameter.annotation)}
        if parameter.annotation is bool:
            parser.add_argument(f"--{name}", action="store_true", **options)
        elif parameter.kind is parameter.VAR_POSITIONAL:
            parser.add_argument(several := name, **options | {"nargs": "+"})
        elif parameter.kind is not parameter.KEYWORD_ONLY:
            parser.add_argument(name, **options)
        elif parameter.default is parameter.empty:
            parser.add_argument(f"--{name}", required=True, **options)
        else:
            if parameter.default not in (None, ()):
                options["help"] += " Default: %(default)s."
            parser.add_argument(f"--{name}", default=parameter.default, **options)
    if show:
        parser.add_argument("--json", action="store_true", help="Print one JSON value.")
    parser.add_argument("--plugin", metavar="FILE.py", help=flags.PLUGIN_HELP)
    values = parser.parse(arguments)
    del values["plugin"]
    listed = values.pop(several) if several else []
    as_json = values.pop("json", False)
    with redirect_stdout(sys.stderr):
        result = function(*listed, **values)
    if as_json:
        print(json.dumps(result, indent=2, default=dataclasses.asdict))
    elif show:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # names that the locale cannot spell
        show(result)
    if function is checking.doctor and not all(check.ok for check in result):
        sys.exit(1)


def main(argv: Sequence[str] | None = None) -> None:
    process.tune_for_throughput()
    summaries = {"prepare": "Turn videos or images and their annotations into shards."}
    summaries["train"] = _summary(training.train)
    summaries |= {name: _summary(function) for name, (function, _) in _COMMANDS.items()}
    with exit_on_user_error():
        plugins, arguments = flags.take_plugins(sys.argv[1:] if argv is None else argv)
        with redirect_stdout(sys.stderr):
            for file in plugins:
                process.import_plugin(Path(file))
        command = _choose("crossreel", arguments, summaries)
        if command == "train":
            if not arguments or arguments[0].startswith("-"):
                _choose("crossreel train", arguments, dict.fromkeys(TASKS, ""))
            from crossreel.trainers.engine import script

            script.main(arguments[0], arguments[1:])
        elif command == "prepare":
            kinds = {kind: _summary(function) for kind, function in preparing.PREPARERS.items()}
            kind = _choose("crossreel prepare", arguments, kinds)
            _call(f"crossreel prepare {kind}", preparing.PREPARERS[kind], None, arguments)
        else:
            _call(f"crossreel {command}", *_COMMANDS[command], arguments)
