"""Typed settings from defaults, then YAML files, then flags."""

import dataclasses
import functools
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jsonargparse
import yaml

from crossreel.core.runtime.errors import UserError, require, suggestion
from crossreel.core.runtime.text import read_text

Config = TypeVar("Config")
Value = TypeVar("Value")
_MAX_CONFIG_CHARACTERS = 1 << 20
_MAX_DEPTH = 8


class _TextLoader(yaml.BaseLoader):
    """Leaves every value as text, to be read by its setting's type, as a flag's is. YAML's own
    rules would make 1e-4 a string, and a folder named 2024_01 a number."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent) and not isinstance(
            self.anchors.get(self.peek_event().anchor), yaml.ScalarNode
        ):
            raise yaml.YAMLError("an alias may stand only for a single value")
        return super().compose_node(parent, index)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(keys):
            raise yaml.YAMLError(f"'{max(keys, key=keys.count)}' is given twice")
        return mapping


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested sections as dotted keys."""
    require(prefix.count(".") < _MAX_DEPTH, f"'{prefix[:-1]}' is nested too deeply.")
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def parse_yaml(text: str, source: object) -> dict[str, Any]:
    require(len(text) <= _MAX_CONFIG_CHARACTERS, f"{source} is over 1 MB. Is it a config file?")
    try:
        settings = yaml.load(text, _TextLoader) or {}
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>",', "at").split())[:300]
        raise UserError(f"{source}: not valid YAML: {cause}. Correct it.") from error
    require(isinstance(settings, dict), f"{source} must hold `key: value` lines.")
    return flatten(settings)


def read_yaml(path: Path) -> dict[str, Any]:
    return parse_yaml(read_text(path), path)


def to_yaml(config: Any) -> str:
    return yaml.safe_dump(dataclasses.asdict(config), sort_keys=False, allow_unicode=True)


def parser_for(
    config_type: type, prog: str, description: str | None = None
) -> jsonargparse.ArgumentParser:
    parser = jsonargparse.ArgumentParser(prog=prog, description=description, exit_on_error=False)
    parser.add_class_arguments(config_type)
    return parser


def _types(config_type: type) -> dict[str, Any]:
    return typing.get_type_hints(config_type.__init__)  # type: ignore[misc]


def _type_name(config_type: type, key: str) -> str:
    hint = functools.reduce(
        lambda section, name: _types(section)[name], key.split("."), config_type
    )
    return hint.__name__ if isinstance(hint, type) else str(hint).replace("typing.", "")


def keys_of(config_type: type) -> list[str]:
    return list(flatten(dataclasses.asdict(config_type())))


def _as_flag(value: Any) -> str:
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_as_flag, value)) + "]"
    return "null" if value is None or value in ("", "~", "None") else str(value)


def build(
    config_type: type[Config], layers: Sequence[tuple[object, Mapping[str, Any]]], prog: str
) -> Config:
    """The defaults, overridden by each (source, settings) in turn. Errors name the source."""
    parser = parser_for(config_type, prog)
    known = keys_of(config_type)
    values = parser.get_defaults()
    for source, settings in layers:
        for key, value in flatten(settings).items():
            if value == "" and any(name.startswith(f"{key}.") for name in known):
                continue  # a section with nothing under it
            require(key in known, f"{source}: unknown key '{key}'.{_nearest(key, known)}")
            try:
                values[key] = parser.parse_args([f"--{key}={_as_flag(value)}"], defaults=False)[key]
            except jsonargparse.ArgumentError as error:
                expected = _type_name(config_type, key)
                raise UserError(
                    f"{source}: '{value}' is no value for {key}. Give {expected}."
                ) from error
    return from_dict(config_type, values.as_dict())


def _nearest(key: str, known: Sequence[str]) -> str:
    misplaced = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    return f" Did you mean '{misplaced[0]}'?" if misplaced else suggestion(key, known)


def added(default: Value, before: Value) -> Value:
    """A setting that stored runs and models may lack. `before` is what they then did."""
    return dataclasses.field(default=default, metadata={"before": before})


def from_dict(config_type: type[Config], values: Mapping[str, Any]) -> Config:
    """Rebuild nested dataclasses from `asdict`'s output, of this release or an earlier one."""
    arguments, types = dict(values), _types(config_type)
    for field in dataclasses.fields(config_type):  # type: ignore[arg-type]
        if isinstance(hint := types.get(field.name), type) and dataclasses.is_dataclass(hint):
            arguments[field.name] = from_dict(hint, values.get(field.name, {}))
        elif "before" in field.metadata:
            arguments.setdefault(field.name, field.metadata["before"])
    return config_type(**arguments)
