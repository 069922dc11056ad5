"""The failures that the command line reports in one message, without a traceback."""

from importlib.util import find_spec


class UserError(Exception):
    """Invalid settings or input. The message names the cause and the fix."""


class TrainingError(Exception):
    """A run cannot continue although its settings are valid: it diverged, or a save failed."""


class DivergenceError(TrainingError):
    """The loss or the gradients are no longer finite."""


class RewardError(TrainingError):
    """A reward returned no number for a rollout, so no update was made from that rollout."""


def make_missing_extra_error(extra: str, feature: str) -> UserError:
    return UserError(
        f"{feature} needs the {extra} extra. "
        f'In jaxllm\'s source directory, run: pip install ".[{extra}]"'
    )


def require_extra(module: str, extra: str, feature: str) -> None:
    """Checks that an optional dependency is installed.

    Args:
        module: The name of a module that the extra installs.
        extra: The name of the extra in pyproject.toml.
        feature: The option or command that needs it, for the error message.

    Raises:
        UserError: `module` is not installed.
    """
    if find_spec(module) is None:
        raise make_missing_extra_error(extra, feature)
