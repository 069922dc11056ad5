"""Prepares a tokenizer for chat: its template, the template's special tokens, and stop tokens."""

import json
import re
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any

import tokenizers

from jaxllm.console import log_info
from jaxllm.errors import UserError
from jaxllm.text.chat.transcripts import DATE_SETTING, ChatTemplate
from jaxllm.text.tokenizer.tokenizer import Tokenizer

_TEMPLATE_DIRECTORY = Path(__file__).parent / "templates"
BUILT_IN_TEMPLATES = {path.stem: path for path in sorted(_TEMPLATE_DIRECTORY.glob("*.jinja"))}
_MARKER = re.compile(r"<\|\w+\|>")


def prepare_chat_tokenizer(
    tokenizer: Tokenizer, template: str | None, arguments: Mapping[str, Any]
) -> Tokenizer:
    """Adds a chat template, its special tokens and its stop tokens to a tokenizer.

    Args:
        tokenizer: The base tokenizer.
        template: The name of a built-in template or the path of a Jinja file. None selects the
            tokenizer's template, or ChatML if it has none.
        arguments: Additional template variables.

    Returns:
        A new tokenizer. Existing token ids do not change.

    Raises:
        UserError: If the template cannot be rendered, or ends a reply with no special token.
    """
    if template or not tokenizer.settings.get("chat_template"):
        tokenizer = _install_template(tokenizer, template or "chatml", arguments)
    chat = _load_template(tokenizer, arguments)
    if not chat.markers.are_single_tokens(chat.render_sample()):
        tokenizer = _make_special_tokens_atomic(tokenizer)
    if chat.end_marker is None:
        raise UserError(
            "The chat template ends a reply with no special token, so the model could not learn "
            "to stop. Set data.chat_template=chatml, or end replies with {{ eos_token }}."
        )
    settings = dict(tokenizer.settings)
    stop_tokens = [chat.end_marker, *settings.get("stop_tokens", ()), settings["eos_token"]]
    settings["stop_tokens"] = list(dict.fromkeys(stop_tokens))
    source = str(settings["chat_template"])
    if "strftime_now" in source:
        settings[DATE_SETTING] = date.today().isoformat()
    # Some servers stop only at `eos_token`. It cannot change if the template itself writes it.
    if "eos_token" not in source:
        settings["eos_token"] = chat.end_marker
    return Tokenizer(tokenizer.spec, settings)


def set_template_defaults(tokenizer: Tokenizer, arguments: Mapping[str, Any]) -> Tokenizer:
    """Writes `arguments` into the template as defaults, so that servers prompt as training did."""
    template = tokenizer.settings.get("chat_template")
    if not (arguments and template):
        return tokenizer
    json_arguments = json.loads(json.dumps(arguments, default=str))
    defaults = "".join(
        f"{{%- if {name} is not defined %}}{{%- set {name} = {value!r} %}}{{%- endif %}}\n"
        for name, value in json_arguments.items()
        if name.isidentifier()
    )
    if isinstance(template, list):
        template = [entry | {"template": defaults + entry["template"]} for entry in template]
    else:
        template = defaults + template
    return Tokenizer(tokenizer.spec, tokenizer.settings | {"chat_template": template})


def _install_template(tokenizer: Tokenizer, name: str, arguments: Mapping[str, Any]) -> Tokenizer:
    path = BUILT_IN_TEMPLATES.get(name, Path(name).expanduser())
    try:
        source = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"data.chat_template is {', '.join(BUILT_IN_TEMPLATES)} or a Jinja file in UTF-8, "
            f"but {name} is not ({error})."
        ) from None
    settings = dict(tokenizer.settings)
    if name in BUILT_IN_TEMPLATES and tokenizer.bos_id is not None:
        source = "{{- bos_token }}\n" + source
        settings["bos_token"] = tokenizer.decode([tokenizer.bos_id], keep_special=True)
    tokenizer = Tokenizer(tokenizer.spec, settings | {"chat_template": source})

    sample = _load_template(tokenizer, arguments).render_sample()
    markers = list(dict.fromkeys(_MARKER.findall(source + sample)))
    missing_markers = [marker for marker in markers if tokenizer.get_token_id(marker) is None]
    if missing_markers:
        log_info(f"Added {', '.join(missing_markers)} to the tokenizer, for the chat template.")
    backend = tokenizers.Tokenizer.from_str(tokenizer.spec)
    added_tokens = backend.get_added_tokens_decoder().values()
    special_tokens = {token.content for token in added_tokens if token.special}
    backend.add_special_tokens([marker for marker in markers if marker not in special_tokens])
    return Tokenizer(backend.to_str(), tokenizer.settings)


def _make_special_tokens_atomic(tokenizer: Tokenizer) -> Tokenizer:
    """Clears `normalized` and `single_word`, with which a token matches only after a space."""
    log_info("The tokenizer would split the chat template's markers, so each is made one token.")
    spec = json.loads(tokenizer.spec)
    settings = json.loads(json.dumps(tokenizer.settings))
    for token in (*spec["added_tokens"], *settings.get("added_tokens_decoder", {}).values()):
        if token.get("special"):
            token |= {"normalized": False, "single_word": False}
    return Tokenizer(json.dumps(spec, ensure_ascii=False), settings)


def _load_template(tokenizer: Tokenizer, arguments: Mapping[str, Any]) -> ChatTemplate:
    try:
        chat = ChatTemplate(tokenizer, arguments)
        chat.render_sample()
    except UserError as error:
        raise UserError(
            f"On one question and its reply, {error}. Check data.chat_template."
        ) from None
    return chat
