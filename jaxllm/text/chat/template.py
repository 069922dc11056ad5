"""Renders a chat template as transformers does.

A template comes with a model and is untrusted, so it runs in a sandbox with time and size limits.
"""

import gc
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextvars import ContextVar
from datetime import datetime
from functools import cache, wraps
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jaxllm.errors import UserError

MAX_SECONDS = 2  # CPU time per rendering
MAX_LENGTH = 1 << 24  # of the result and of each intermediate value
_COST_FACTOR = 64  # for operations that cost far more per unit than appending a character
_deadline = ContextVar[float]("deadline")
# The filters and methods whose output can be far longer than their input.
_PADDING_OPERATIONS = ("center", "ljust", "rjust", "zfill", "batch", "slice", "to_bytes", "round")
_PER_ITEM_OPERATIONS = (
    "indent",
    "expandtabs",
    "tojson",
    "join",
    "replace",
    "translate",
    "wordwrap",
    "urlize",
)
_FORMAT_OPERATIONS = ("format", "format_map")


def render_template(template: str, /, **variables: Any) -> str:
    """Renders a chat template.

    Args:
        template: The Jinja source.
        **variables: The template variables.

    Raises:
        UserError: If the template fails, or exceeds `MAX_SECONDS` or `MAX_LENGTH`.
    """
    _deadline.set(time.thread_time() + MAX_SECONDS)
    variables = {"tools": None, "documents": None} | variables
    parts = []
    length = 0
    try:
        for part in _compile_template(template).generate(variables):
            parts.append(part)
            length += len(part)
            if length > MAX_LENGTH:
                _check_limits(length)
        return "".join(parts)
    except Exception as error:  # a template is a program, and can raise anything
        raise UserError(f"the chat template failed: {error}") from None


class _GenerationExtension(Extension):
    """Renders only the body of `{% generation %}`, with which transformers locates replies."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise_template_error(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's `tojson` filter, which sorts keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _pause_deadline_during_collection(phase: str, _: dict[str, int]) -> None:
    """In a large process, one garbage collection can take longer than `MAX_SECONDS`."""
    deadline = _deadline.get(None)
    if deadline is not None:
        sign = -1 if phase == "start" else 1
        _deadline.set(deadline + sign * time.thread_time())


gc.callbacks.append(_pause_deadline_during_collection)


def _check_limits(length: int = 0) -> None:
    if length > MAX_LENGTH or time.thread_time() > _deadline.get():
        _raise_template_error(f"it takes over {MAX_SECONDS} seconds or {MAX_LENGTH:,} characters")


@jinja2.pass_context  # prevents Jinja from evaluating the filter at compile time
def _limit_loop(_: Context, items: Iterable[Any]) -> Iterator[Any]:
    for index, item in enumerate(items):
        if index % 16 == 0:
            _check_limits()
        yield item


@jinja2.pass_context
def _limit_value(_: Context, value: Any, is_container: bool) -> Any:
    if isinstance(value, Sized):
        length = len(str(value) if is_container else value)
        if length > MAX_LENGTH:
            _check_limits(length)
    return value


def _check_output_length(name: str, value: Any, arguments: list[Any]) -> None:
    """Checks the estimated output length of a call in advance, since it cannot be interrupted.

    Args:
        name: The name of the filter or method.
        value: The value that it is applied to.
        arguments: Its other arguments.
    """
    flat_arguments: list[Any] = []
    for argument in arguments:
        if isinstance(argument, dict) and name != "join":
            flat_arguments += argument.values()
        else:
            flat_arguments.append(argument)
    widths = [
        abs(argument) if isinstance(argument, int) else len(str(argument))
        for argument in flat_arguments
    ]
    if name in _FORMAT_OPERATIONS and isinstance(value, str):
        _check_limits(_estimate_format_length(value, flat_arguments, widths))
    elif name in _PADDING_OPERATIONS:
        factor = _COST_FACTOR if name in ("batch", "slice", "round") else 1
        _check_limits(max(widths, default=0) * factor)
    elif name == "replace" and flat_arguments:
        replacement_count = str(value).count(str(flat_arguments[0])) + 1
        replacement_width = widths[1] if len(widths) > 1 else 0
        _check_limits(replacement_count * replacement_width)
    elif name in _PER_ITEM_OPERATIONS and widths:
        if name == "indent":
            item_count = str(value).count("\n") + 1
        elif name == "join":
            item_count = len(value)
        else:
            item_count = len(str(value))
        _check_limits(item_count * max(widths))


def _estimate_format_length(format_string: str, arguments: list[Any], widths: list[int]) -> int:
    without_keys = re.sub(r"\([^()]*\)", "", format_string)
    fields = re.findall(r"%[^a-zA-Z%]*|\{[^}]*", without_keys)
    field_widths = [len(str(argument)) for argument in arguments]
    for field in fields:
        field_widths += [int(digits[:20]) for digits in re.findall(r"[1-9]\d*", field)]
    if any("*" in field or "{" in field[1:] for field in fields):  # an argument sets a width
        field_widths += widths
    return len(fields) * max(field_widths, default=0)


def _limit_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    # A filter with `jinja_pass_arg` takes Jinja's state before the value.
    value_index = 1 if hasattr(function, "jinja_pass_arg") else 0

    @wraps(function)
    def call_with_limit(*args: Any, **kwargs: Any) -> Any:
        value, *other_args = args[value_index:]
        if name == "join" and isinstance(value, Iterator):
            value = list(value)
        _check_output_length(name, value, [*other_args, *kwargs.values()])
        return function(*args[:value_index], value, *other_args, **kwargs)

    return call_with_limit


def _check_repetition(value: Any, count: Any) -> None:
    if isinstance(value, Sized) and isinstance(count, int):
        _check_limits(count * len(str(value)))


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            _check_output_length(
                "format", left, list(right) if isinstance(right, tuple) else [right]
            )
        elif operator == "*":
            _check_repetition(right, left)
        elif isinstance(right, int) and not isinstance(left, Sized):  # exponentiation
            _check_limits(right * len(str(left)) * _COST_FACTOR)
        _check_repetition(left, right)
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Checks the limits on every call, since a macro can be recursive."""
        _check_limits(max((len(arg) for arg in args if isinstance(arg, str | list)), default=0))
        receiver = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        if isinstance(receiver, str | bytes | int):
            if function.__name__ == "join" and args:
                args = (list(args[0]), *args[1:])
                _check_output_length("join", args[0], [receiver])
            else:
                keyword_values = [
                    value
                    for key, value in kwargs.items()
                    if key not in ("_loop_vars", "_block_vars")
                ]
                _check_output_length(function.__name__, receiver, [*args, *keyword_values])
        return super().call(context, function, *args, **kwargs)


@cache
def _compile_template(source: str) -> jinja2.Template:
    """Compiles a template, with limit checks inserted into its loops and assignments."""
    sandbox = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationExtension, loopcontrols]
    )
    sandbox.filters |= {"tojson": _to_json, "limit_loop": _limit_loop, "limit_value": _limit_value}
    for name in (*_PADDING_OPERATIONS, *_PER_ITEM_OPERATIONS, *_FORMAT_OPERATIONS):
        if name in sandbox.filters:
            sandbox.filters[name] = _limit_filter(name, sandbox.filters[name])
    del sandbox.globals["lipsum"]
    sandbox.globals |= {
        "raise_exception": _raise_template_error,
        "strftime_now": lambda date_format: datetime.now().strftime(date_format),
    }
    tree = sandbox.parse(source)
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = nodes.Filter(loop.iter, "limit_loop", [], [], None, None, lineno=loop.lineno)
    for assignment in list(tree.find_all(nodes.Assign)):
        is_container = nodes.Const(
            isinstance(assignment.node, nodes.List | nodes.Tuple | nodes.Dict)
        )
        assignment.node = nodes.Filter(
            assignment.node, "limit_value", [is_container], [], None, None, lineno=assignment.lineno
        )
    template = sandbox.from_string(tree.set_environment(sandbox))  # type: ignore[arg-type]
    # Every rendering copies the globals, which is slow for Jinja's ChainMap.
    template.globals = dict(template.globals)
    return template
