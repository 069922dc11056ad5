"""Identifies a text's language with CLD2."""

import re

import pycld2

from jaxllm.errors import UserError

_ISO_CODES = {"zh-Hant": "zh", "iw": "he", "jw": "jv", "un": "unknown"}
_SUPPORTED_CODES = {
    _ISO_CODES.get(code, code)
    for name, code in pycld2.LANGUAGES
    if name in pycld2.DETECTED_LANGUAGES
}
_KANA = re.compile("[\u3041-\u30ff\uff66-\uff9f]")
_SAMPLE_CHARACTERS = 1000
# CLD2 rejects control characters and noncharacters. These ranges contain no letter that it uses.
_UNSUPPORTED_CHARACTERS = re.compile(
    "[\x00-\x08\x0b\x0e-\x1f\x7f-\x9f\ufdd0-\ufdef\ufffe\uffff\U0001f000-\U0010ffff]"
)


def identify_language(text: str) -> str:
    """Returns an ISO 639 code or "unknown". A long text is sampled at its start, middle and end."""
    if len(text) > 3 * _SAMPLE_CHARACTERS:
        last_offset = len(text) - _SAMPLE_CHARACTERS
        offsets = (0, last_offset // 2, last_offset)
        text = " ".join(text[offset : offset + _SAMPLE_CHARACTERS] for offset in offsets)
    sanitized = _UNSUPPORTED_CHARACTERS.sub(" ", text)
    _, _, ranked_languages = pycld2.detect(sanitized, isPlainText=True, bestEffort=True)
    _, code, _, _ = ranked_languages[0]
    if code == "ja" and not _KANA.search(text):  # CLD2 labels some classical Chinese as Japanese
        return "zh"
    return _ISO_CODES.get(code, code)


def parse_languages(languages: list[str] | str | None) -> list[str]:
    """Returns the codes in the `languages` setting.

    Raises:
        UserError: CLD2 does not detect one of them.
    """
    codes = languages.replace(",", " ").split() if isinstance(languages, str) else languages or []
    for code in codes:
        if code not in _SUPPORTED_CODES and code != "unknown":
            raise UserError(
                f"languages contains the unsupported code {code!r}. "
                f"Choose from: {' '.join(sorted(_SUPPORTED_CODES))} unknown."
            )
    return codes
