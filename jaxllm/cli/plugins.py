"""The `--plugin` option, which imports modules that register model families and objectives.

A command supports it by declaring a parameter of type `Plugins`. The option's callback imports the
modules while the command's arguments are parsed: after `--help`, and before the command runs.
"""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxllm.errors import UserError

PluginSources = list[str] | None

_GLOBAL_PLUGINS_KEY = "jaxllm.global_plugins"  # in `Context.meta`, which subcommands inherit


def make_plugin_option(callback: Callable[[typer.Context, PluginSources], PluginSources]) -> Any:
    return typer.Option(
        "--plugin",
        metavar="MODULE",
        callback=callback,
        help="A module or .py file that registers families or objectives; may be repeated.",
    )


def import_plugins(context: typer.Context, sources: PluginSources) -> PluginSources:
    """Imports the plugins that precede the command's name, and then `sources`, in order."""
    global_sources = context.meta.get(_GLOBAL_PLUGINS_KEY, ())
    for source in [*global_sources, *(sources or ())]:
        _import_plugin(source)
    return sources


def _store_global_plugins(context: typer.Context, sources: PluginSources) -> PluginSources:
    """Leaves the import to the command, which may first need to select JAX's platform."""
    context.meta[_GLOBAL_PLUGINS_KEY] = sources or ()
    return sources


Plugins = Annotated[PluginSources, make_plugin_option(import_plugins)]
GlobalPlugins = Annotated[PluginSources, make_plugin_option(_store_global_plugins)]


def _import_plugin(source: str) -> None:
    """Imports one plugin. An exception that the plugin raises propagates unchanged.

    Args:
        source: the path of a .py file, or the name of a module on `PYTHONPATH` or in the current
            directory.

    Raises:
        UserError: if there is no such file or module.
    """
    _append_to_sys_path(os.getcwd())
    module_name = _make_file_importable(source) if source.endswith(".py") else source
    missing_module_error = UserError(
        f"Cannot find the plugin module {source!r}. Put it in the current directory or on "
        "PYTHONPATH, or pass the path of its .py file."
    )
    if not module_name or module_name.startswith("."):
        raise missing_module_error
    try:
        importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        is_plugin_or_parent = f"{module_name}.".startswith(f"{error.name}.")
        if is_plugin_or_parent:
            raise missing_module_error from None
        raise


def _make_file_importable(source: str) -> str:
    """Appends the directory of the file `source` to `sys.path`, and returns its module name.

    With an ordinary import by name, the file runs only once even if a setting also names one of
    its functions, and worker processes can unpickle the classes that it defines.
    """
    path = Path(source).absolute()
    if not path.is_file():
        raise UserError(f"Cannot find the plugin file {source}. Check the path.")
    module_name = path.stem
    if "." in module_name:
        raise UserError(
            f"The plugin file {source} has a dot in its module name, {module_name}. Rename it."
        )
    _append_to_sys_path(str(path.parent))
    module_spec = importlib.util.find_spec(module_name)
    origin = module_spec.origin if module_spec else None
    if origin is None or Path(origin).resolve() != path.resolve():
        raise UserError(
            f"The plugin file {source} is shadowed by another module named {module_name} "
            f"({origin}). Rename it."
        )
    return module_name


def _append_to_sys_path(directory: str) -> None:
    if directory not in sys.path:
        sys.path.append(directory)
