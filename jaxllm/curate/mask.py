"""Replaces PII (e-mail addresses, phone numbers and IP addresses) with placeholders."""

import ipaddress
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

_SPACES = "\xa0\u2009\u202f\u3000"
_DASHES = "\u2010\u2011\u2012\u2013\u2212－"
# Typographic and full-width characters are normalized to ASCII before matching.
_TO_ASCII = str.maketrans(
    f"０１２３４５６７８９＠＋（）{_SPACES}{_DASHES}",
    "0123456789@+()" + " " * len(_SPACES) + "-" * len(_DASHES),
)
_LATIN = r"a-zA-Z\dÀ-ÖØ-öø-ɏ"
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_PHONES = [
    # International
    r"\+[1-9]\d{0,2}[ .-]?(?:\(\d{1,4}\)[ .-]?)?\d{1,12}(?:[ .-]\d{2,8}){0,4}",
    # North America
    r"(?:1[ .-])?(?:\([2-9]\d\d\)[ -]?\d{3}[ .-]|[2-9]\d\d[ -]\d{3}-|[2-9]\d\d\.\d{3}\.)\d{4}",
    # North America with spaces, unless within a sequence of numbers
    r"(?<!\d )(?:1 )?[2-9]\d\d [2-9]\d\d \d{4}(?! \d)",
    # China, mobile
    r"1[3-9]\d(?:\d{8}|[ -]\d{4}[ -]\d{4})",
    # China, landline; British cities
    r"(?:0[1-9]\d{1,2}[ -]|\(0[1-9]\d{1,2}\) ?)\d{3,4}[ -]?\d{4}",
    # Japan, Korea, Britain
    r"0[1-9]\d{0,2}-\d{3,4}-\d{4}|0120-\d{3}-\d{3}|0[17]\d{3} \d{3} ?\d{3}",
]
_ESCAPED_AT = "%40|&#0?64;|&#x40;|&commat;"  # in links and in HTML
# Character classes are ASCII because Chinese has no spaces around an address. Bounded repetition
# keeps the search linear.
_PATTERNS = {
    "email": rf"(?<![{_LATIN}])(?:[oO]')?[{_LATIN}](?:[{_LATIN}_%+-]|\.(?!\.)){{0,63}}"
    rf"(?:@|{_ESCAPED_AT})(?:[{_LATIN}-]{{1,63}}\.){{1,8}}[a-zA-Z]{{2,24}}(?![a-zA-Z\d])",
    "ip": rf"(?<![\w.])(?:{_OCTET}\.){{3}}{_OCTET}(?!\w|\.\d)|"
    r"(?<![\w:])[23][\da-fA-F]{3}(?::[\da-fA-F]{0,4}){2,7}(?![\w:])",
    "phone": rf"(?<![\w+])(?<!\d\.)(?:{'|'.join(_PHONES)})(?!\w|[.-]\d)",
}
_COMPILED_PATTERNS = {kind: re.compile(pattern, re.ASCII) for kind, pattern in _PATTERNS.items()}
_CONTEXT_CHARACTERS = 80
_NUMBERING_PREFIX = re.compile(
    r"(?:version|section|chapter|release|build|clause|§|==|>=|版本|第)[ :：号为]{0,2}$",
    re.IGNORECASE,
)
_VERSION_PREFIX = re.compile(
    r"(?:(?:version|\bver\b|\bv\b|release|build|driver|firmware|kernel|patch|sdk|版本|固件|驱动)s?|"
    r"(?:upgrad|downgrad|bump|roll\w* back)\w*(?: [\w-]+){0,3} (?:from|to)|升级|降级)"
    r"""(?:[\d .,:="'：从到至为是、→>-]|from|to|is|was|and|or|number)*$""",
    re.IGNORECASE,
)
_NETWORK_KEYWORD = re.compile(
    r"\bip|address|server|host|gateway|dns|download|fetch|request|connect|log ?in|地址|服务器", re.I
)
_PRODUCT_PREFIX = re.compile(r"(?<![\w/.])[A-Z][a-z]\w*/$")  # Chrome/91.0.4.2
_RELEASE_SUFFIX = re.compile(
    r"[.-](?:tar|tgz|zip|jar|whl|exe|rpm|deb|alpha|beta|rc\d|dev\d|post\d|SNAPSHOT)"
)
_PHONE_KEYWORD = re.compile(
    r"tel|phone|mobile|cell\b|fax|call|dial|text|contact|number|wechat|whatsapp|\b(at|on) $", re.I
)
_PHONE_FIELD = re.compile(
    r"(?:.*[ _.-])?(?:(?:tele|cell)?phone|tel|mobile|fax)[ _-]?(?:number|no)?s?|电话|手机号?", re.I
)
_HEADING = re.compile(r"(?:(?:1?[1-9]|10)\.){3}(?:1?[1-9]|10) *[^\W\d]")  # 4.3.2.1 Scope
_IMAGE_EXTENSIONS = (".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp")  # logo@2x.png
_COMMON_EMAIL = re.compile(r"..+@.*\.(?:com|org|net|edu|gov|info|[a-z]{2})", re.IGNORECASE)
# Digits after "/", "=" or "-" belong to a URL or an identifier, unless a label, a country code or
# another phone number precedes them.
_PHONE_PREFIX = re.compile(
    r"(?:(?<![!-~])(?:(?:00)?86-|-|[\d+()/-]*/)|(?:tel|phone|mobile|fax)[/=-])$", re.IGNORECASE
)
# Every line that contains PII matches this pattern, which RE2 searches for many times faster.
PREFILTER = (
    r"\S[@＠]\S|[０-９]|\d\.\d+\.\d+\.\d|[23]\w{3}:\w*:|"
    rf"\d(?:[ .()（）{_SPACES}{_DASHES}-]{{0,2}}\d){{7}}|{_ESCAPED_AT}"
)
_COMPILED_PREFILTER = re.compile(PREFILTER)
_PHONE_VALUE = re.compile(r"\+?(?:[ .()-]*\d){7,16}")


def mask_fields(
    value: Any, kinds: Sequence[str], counts: Counter[str], field_name: str = ""
) -> Any:
    """Masks PII in every key and string of a JSON value.

    Args:
        value: The JSON value.
        kinds: The kinds of PII to mask: "email", "phone" or "ip".
        counts: The number of replacements of each kind, updated in place.
        field_name: The key of `value`. It is the context of a match, as in "version: 1.2.3.4".

    Returns:
        A masked copy of `value`.
    """
    if isinstance(value, list):
        return [mask_fields(item, kinds, counts, field_name) for item in value]
    if isinstance(value, dict):
        masked: dict[str, Any] = {}
        for key, item in value.items():
            masked_key = mask_fields(key, kinds, counts)
            unique_key = f"{masked_key} {len(masked)}" if masked_key in masked else masked_key
            masked[unique_key] = mask_fields(item, kinds, counts, masked_key)
        return masked
    if (
        "phone" in kinds
        and _PHONE_FIELD.fullmatch(field_name)
        and _PHONE_VALUE.fullmatch(str(value))
    ):
        counts["phone"] += 1
        return "<PHONE>"
    if not isinstance(value, str):
        return value
    is_identifier = value.isdecimal() and field_name.lower().endswith("id")
    if is_identifier or not _COMPILED_PREFILTER.search(value):
        return value
    context = f"{field_name}: "
    return mask_text(context + value, kinds, counts).removeprefix(context)


def mask_text(text: str, kinds: Sequence[str], counts: Counter[str]) -> str:
    """Returns `text` with PII of `kinds` replaced, and adds the replacements to `counts`."""
    normalized = text.translate(_TO_ASCII)
    for kind, pattern in _COMPILED_PATTERNS.items():
        if kind not in kinds:
            continue
        spans = [match.span() for match in pattern.finditer(normalized) if _is_pii(kind, match)]
        if spans:
            counts[kind] += len(spans)
            starts, ends = zip(*spans, strict=True)
            unmasked_spans = zip((0, *ends), (*starts, None), strict=True)
            text = f"<{kind.upper()}>".join(text[start:end] for start, end in unmasked_spans)
            normalized = text.translate(_TO_ASCII)
    return text


def _is_pii(kind: str, match: re.Match[str]) -> bool:
    """Uses the surrounding text to reject false positives, such as version numbers."""
    before = match.string[max(0, match.start() - _CONTEXT_CHARACTERS) : match.start()]
    after = match.string[match.end() : match.end() + _CONTEXT_CHARACTERS]
    validators = {"email": _is_email, "ip": _is_ip, "phone": _is_phone}
    return validators[kind](before, match[0], after)


def _is_email(before: str, candidate: str, after: str) -> bool:
    if candidate.lower().endswith(_IMAGE_EXTENSIONS) or candidate.startswith("git@"):
        return False
    if "@self." in candidate:  # Python's matrix multiplication operator
        return candidate.endswith(".com")
    is_in_code = before.endswith(" = ") or re.match(r"[(\[]|_\w", after)
    return not is_in_code or bool(_COMMON_EMAIL.fullmatch(candidate))


def _is_phone(before: str, candidate: str, after: str) -> bool:
    if before.endswith(("/", "=", "-")) and not _PHONE_PREFIX.search(before):
        return False
    is_quantity = bool(re.fullmatch(r"\+\d+\.\d+|\+?\d+0{6}", candidate))
    if candidate.isdecimal() and re.match(" [a-z]{3}", after) and (before + after).isascii():
        is_quantity = is_quantity or not _PHONE_KEYWORD.search(before)  # 13912345678 cells
    digit_count = sum(map(str.isdigit, candidate))
    return digit_count >= 9 and not is_quantity


def _is_ip(before: str, candidate: str, after: str) -> bool:
    try:
        address = ipaddress.ip_address(candidate)
    except ValueError:
        return False
    # Loopback addresses, netmasks and network addresses identify no person, and masking them
    # would break the commands that contain them.
    if address.is_loopback or candidate.startswith("255.") or candidate.endswith(".0.0"):
        return False
    sentence = re.split(r"[.!?] |[\n。]", before)[-1]
    is_version = (
        _VERSION_PREFIX.search(sentence)
        or _PRODUCT_PREFIX.search(before)
        or _RELEASE_SUFFIX.match(after)
    )
    if is_version and address.version == 4 and not _NETWORK_KEYWORD.search(sentence):
        return False
    starts_line = not before.rpartition("\n")[2].strip(" #*")
    is_heading = starts_line and _HEADING.match(candidate + after)
    return not (is_heading or _NUMBERING_PREFIX.search(before))
