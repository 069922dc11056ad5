"""Reads settings from recipes, YAML files and `key=value` arguments, as flat dotted keys."""

import re
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from jaxllm import storage
from jaxllm.errors import UserError

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel has the recipes inside the package, and a checkout has them next to it.
_RECIPE_DIRECTORY = _PACKAGE_DIRECTORY / "configs"
if not _RECIPE_DIRECTORY.is_dir():
    _RECIPE_DIRECTORY = _PACKAGE_DIRECTORY.parent / "configs"
_MAX_DEPTH = 32
_MAX_ALIAS_CHARACTERS = 1_000_000  # the total size of what YAML aliases expand to
_NODE_OVERHEAD = 10  # the characters counted for each node, besides its text
# YAML 1.1 parses 010 as 8 and 1:30 as 90, 1.000 may mean one thousand, and 1.10 may be a name.
# Such scalars remain strings, and the schema converts or rejects them.
_AMBIGUOUS_NUMBER = re.compile(
    r"[-+]?(0[\d_]+|\d[\d_]*(:\d+)+(\.\d*)?|[1-9]\d{0,2}\.000|\d+\.\d*[1-9]0+)"
)
_DEPTH_MESSAGE = f"The settings are nested more than {_MAX_DEPTH} deep. Remove the deeper levels."


class _Loader(yaml.SafeLoader):
    """A YAML loader that limits nesting and alias expansion, and rejects duplicate keys."""

    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        # The size and depth of each composed node, with its aliases expanded.
        self._extents: dict[yaml.Node, tuple[int, int]] = {}
        self._depth = 0
        self._alias_characters = 0

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if value and _AMBIGUOUS_NUMBER.fullmatch(value):
            implicit = (False, False)  # disables type inference
        return super().resolve(kind, value, implicit)

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self._depth > _MAX_DEPTH:
            raise UserError(_DEPTH_MESSAGE)
        is_alias = self.check_event(yaml.AliasEvent)
        self._depth += 1
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if is_alias:
            self._check_alias(node)
        elif isinstance(node, yaml.ScalarNode):
            self._extents[node] = (_NODE_OVERHEAD + len(node.value), 1)
        else:
            children = chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
            extents = [self._extents[child] for child in children]
            child_size = sum(size for size, _ in extents)
            child_depth = max((depth for _, depth in extents), default=0)
            self._extents[node] = (_NODE_OVERHEAD + child_size, 1 + child_depth)
        return node

    def _check_alias(self, node: yaml.Node) -> None:
        if node not in self._extents:  # the alias is inside its own anchor
            raise UserError(_DEPTH_MESSAGE)
        size, depth = self._extents[node]
        if self._depth + depth > _MAX_DEPTH:
            raise UserError(_DEPTH_MESSAGE)
        self._alias_characters += size
        if self._alias_characters > _MAX_ALIAS_CHARACTERS:
            raise UserError(
                f"The YAML aliases repeat more than {_MAX_ALIAS_CHARACTERS:,} characters. "
                "Use fewer aliases."
            )

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """Rejects duplicate keys. PyYAML would keep the last, and silently drop a section."""
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                raise yaml.MarkedYAMLError(
                    problem=f"{key.value} appears twice", problem_mark=key.start_mark
                )
            seen_keys.add(str(key.value))
        return super().construct_mapping(node, deep)


def list_recipe_names() -> list[str]:
    return sorted(path.stem for path in _RECIPE_DIRECTORY.glob("*.yaml"))


def read_file(source: str | Path) -> dict[str, Any]:
    """Reads a YAML file or a recipe.

    Args:
        source: A path or URL. If no file exists there, it is the name of a recipe.

    Returns:
        The settings, by dotted key.

    Raises:
        UserError: The file is missing, or is not a valid YAML mapping.
    """
    path = storage.resolve_path(source)
    if not path.is_file():
        if str(source) not in list_recipe_names():
            raise UserError(
                f"{source} is neither a YAML file nor a recipe ({', '.join(list_recipe_names())}). "
                "Settings are written key=value."
            )
        path = _RECIPE_DIRECTORY / f"{source}.yaml"
    try:
        with path.open("rb") as stream:
            settings = yaml.load(stream, _Loader) or {}
    except yaml.reader.ReaderError as error:
        raise UserError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    except (yaml.YAMLError, ValueError) as error:  # such as a date in month 13
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(settings, dict):
        raise UserError(
            f"{path} does not contain settings. To train on it, pass data.train={source}"
        )
    marker_path = path.parent / "run.json"
    if path.name == "config.yaml" and storage.is_written_by_jaxllm(marker_path, storage.RUN_MARKER):
        settings["out"] = str(path.parent)  # the run may have been moved
    return flatten(settings)


def parse_arguments(arguments: Iterable[str]) -> dict[str, Any]:
    """Parses `key=value` arguments into settings by dotted key."""
    settings: dict[str, Any] = {}
    for argument in arguments:
        key, separator, text = argument.partition("=")
        if not separator:
            raise UserError(
                f"{argument} is not of the form key=value, with a plain =. Put a path with spaces "
                "in quotes, and write several files as 'data.train=[a,b]'."
            )
        # Only lists, mappings and null are parsed here. The schema converts scalars, so that
        # `out=007` remains a string.
        value = text
        if text == "null" or text.startswith(("[", "{")):
            with suppress(yaml.YAMLError, ValueError):
                value = yaml.load(text, _Loader)
        settings |= flatten({key: value})
    return settings


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Converts nested settings to dotted keys."""
    flat_settings = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat_settings.update(flatten(value, f"{prefix}{key}."))
        else:
            flat_settings[f"{prefix}{key}"] = value
    return flat_settings


def unflatten(flat_settings: Mapping[str, Any]) -> dict[str, Any]:
    """Converts dotted keys to nested settings."""
    settings: dict[str, Any] = {}
    for key, value in flat_settings.items():
        *sections, name = key.split(".")
        if len(sections) > _MAX_DEPTH:
            raise UserError(_DEPTH_MESSAGE)
        parent = settings
        for section in sections:
            if not isinstance(parent.get(section), dict):
                parent[section] = {}
            parent = parent[section]
        parent[name] = value
    return settings
