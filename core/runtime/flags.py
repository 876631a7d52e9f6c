"""Command lines: mistakes are `UserError`s, and no word is passed over."""

import argparse
import inspect
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from crossreel.core.runtime.errors import UserError, require, suggestion


class _Store(argparse.Action):
    """Repeating a flag adds to its values where it takes several, and must not contradict it."""

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        before = getattr(namespace, self.dest, None)
        if self.dest in parser.given and self.nargs == "+":
            values = before + values
        elif self.dest in parser.given and values != before:
            parser.error(f"{flag} is given twice, as '{before}' and as '{values}'. Keep one")
        parser.given.add(self.dest)
        setattr(namespace, self.dest, values)


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str | None = None) -> None:
        self.flags: list[str] = []
        self.given: set[str] = set()
        super().__init__(prog, description=description, allow_abbrev=False)

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        self.flags += [name[2:] for name in names if name.startswith("--")]
        options.setdefault("action", _Store)
        return super().add_argument(*names, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[:400]}. See `{self.prog} --help`.")

    def parse(self, arguments: Sequence[str]) -> dict[str, Any]:
        """Accepts --a-b for --a_b, and names the nearest flag to an unknown one."""
        spelled, self.given = list(arguments), set()
        for position, argument in enumerate(arguments):
            if argument == "--":
                break
            if argument.startswith("--") and " " not in argument.partition("=")[0]:
                typed, equals, value = argument[2:].partition("=")
                name = typed.replace("-", "_")
                require(
                    name in self.flags,
                    f"Unknown option --{typed}.{suggestion(name, self.flags)} "
                    f"See `{self.prog} --help`.",
                )
                spelled[position] = f"--{name}{equals}{value}"
        return vars(self.parse_args(spelled))


PLUGIN_HELP = "A Python file to import first, which defines models or backbones of your own."


def take_plugins(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The files after each --plugin, wherever it stands, and the other words."""
    files, others, words = [], [], iter(arguments)
    for word in words:
        flag, _, file = word.partition("=")
        if flag == "--plugin":
            files.append(file or next(words, ""))
            require(files[-1], "After --plugin, give a Python file.")
        else:
            others += [word, *words] if word == "--" else [word]
    return files, others


def documented(owner: Any) -> dict[str, str]:
    """What the Args section of a function's or a class's docstring says of each name."""
    section = (inspect.getdoc(owner) or "").partition("Args:")[2].partition("\n\n")[0]
    entries = re.findall(r"^ {4}\*?(\w+): (.*(?:\n {5,}.*)*)", section, re.MULTILINE)
    return {name: " ".join(text.split()) for name, text in entries}
