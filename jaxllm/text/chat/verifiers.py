"""Reward functions that compare a completion with a reference answer.

`exact_match` and `final_number` have the names by which users select them in a config.
"""

import logging
import re
import threading
import unicodedata
from fractions import Fraction
from functools import lru_cache
from typing import Any

# A comma is a thousands separator only between groups of three digits.
_UNSIGNED_NUMBER = (
    r"(?:(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:[eE][-+]?\d{1,3}(?!\d))?"
)
_RATIONAL = re.compile(rf"([-−]?)\\?[$€£]?({_UNSIGNED_NUMBER})(?:/([1-9]\d*))?\.?")
_TERM = rf"\\?[$€£]?{_UNSIGNED_NUMBER}(?:[ixyz](?![A-Za-z]))?|\\[A-Za-z]+|[π√]"
# A formula within prose: between math delimiters, a tuple, or terms joined by operators.
_FORMULA = re.compile(
    r"(?<![\\\w])\$([^$\n]*[^$\s\\])\$(?!\d)|\\\((.+?)\\\)|\\\[(.+?)\\\]"
    rf"|([(\[](?:-?{_UNSIGNED_NUMBER}, ?)+-?{_UNSIGNED_NUMBER}[)\]]"
    rf"|(?:(?<![0-9A-Za-z)])[-−])?(?:{_TERM})(?:(?:[-+*/^{{}}:,]| [-+*/] )*(?:{_TERM}))*\}}*)"
)
_MARKDOWN_HEADING = re.compile(r"####+ [^\W\d][^\n]*\n(?=\s*\S)")
_PROSE_WORD = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{3}|[^\W\da-zA-Z_πα-ω]")
_CONNECTIVE = re.compile(r"\b(or|is|so)\b", re.IGNORECASE)
_LATEX_TEXT = re.compile(r"\\(?:text\w*|mbox|mathrm|begin|end)\{[^{}]*\}")
_BOLD_OR_MATH_DELIMITER = re.compile(r"(?<!\d)\*\*|\*\*(?!\d)|^\$(?=.*\$$)|(?<!\\)\$$")
# A spreadsheet error, a fraction that a spreadsheet converted to a date, or a number whose
# separators or parentheses have two interpretations.
_AMBIGUOUS_VALUE = re.compile(
    r"#[A-Z].*|\d+([-/.])\d+\1\d+( .*)?|\d+-[A-Za-z]{3}(-\d+)?|[A-Za-z]{3}-\d+"
    r"|-?[\d.]+,\d+(E[-+]\d+)?|\d+( \d{3})+|\([\d.]+\)|Err:\d+|\d+('\d{3})+"
)
# Within \boxed{}, these are a ratio or a difference instead.
_TIME_OR_RANGE = re.compile(r"\d+(:\d\d)+( ?[AP]M)?|[\d.]+ ?[-–] ?[\d.]+")
# Words that change the value of an adjacent number, but would be skipped as prose or as a unit.
_QUALIFIED_NUMBER = re.compile(
    r"\d\s*(\\text\w*\{\s*)?"
    r"((hundred|thousand|[mb]illion|trillion|lakh|crore|dozen|squared|cubed)s?\b|[万亿千百])"
    r"|(?<![\\\w])(minus|at (least|most)|(more|less|fewer) than|root of|log|ln|sin|cos|tan)"
    r"[ (]+\$?\d",
    re.IGNORECASE,
)
# Substitutions that convert plain-text and Unicode math to LaTeX.
_LATEX_SUBSTITUTIONS: dict[str, Any] = {
    r"[–‒－](?=\d)|\b[Nn]egative (?=\d)": "-",
    r"(?<=[\d)])⁻?[⁰¹²³⁴-⁹]+": lambda match: "^{" + unicodedata.normalize("NFKC", match[0]) + "}",
    r"[¼-¾⅐-⅞]": lambda match: "\\frac{{{}}}{{{}}}".format(
        *unicodedata.normalize("NFKC", match[0]).split("⁄")
    ),
    r"(?<=\d) (\d+)/(\d+)\b": r"\\frac{\1}{\2}",
    r"(?<![\\A-Za-z])sqrt\(([^()]*)\)": r"\\sqrt{\1}",
    r"(?<=\d) ?× ?(?=\d)": "*",
    r"(?<=\d)°[CF]?": "",
}
_MAX_ANSWER_LENGTH = 300  # characters
_TIMEOUT_SECONDS = 2  # for parsing or comparing one answer


def exact_match(completion: str, answer: Any) -> float:
    """Returns 1.0 if the texts are equal apart from surrounding whitespace, and otherwise 0.0."""
    return float(completion.strip() == str(answer).strip())


def final_number(completion: str, answer: Any) -> float:
    """Compares the final number or formula of a completion with a reference answer.

    Rational numbers are compared exactly. Everything else goes to math-verify, which takes a
    millisecond or more.

    Args:
        completion: The model's output.
        answer: The reference answer, or a worked solution that ends with it.

    Returns:
        1.0 if the values are equal, and otherwise 0.0.

    Raises:
        ValueError: If `answer` is not one unambiguous value.
    """
    expected = _extract_reference(str(answer).strip())
    candidates = _extract_candidates(completion)
    if not candidates or len(candidates[-1]) > _MAX_ANSWER_LENGTH:
        return 0.0
    actual = candidates[-1]
    expected_number = _parse_rational(expected)
    actual_number = _parse_rational(actual)
    if expected_number is not None and actual_number is not None:
        return float(expected_number == actual_number)
    from math_verify import verify

    return float(
        verify(_parse_formula(expected), _parse_formula(actual), timeout_seconds=_get_timeout())
    )


@lru_cache(maxsize=4096)
def _extract_reference(answer: str) -> str:
    candidates = _extract_candidates(answer)
    is_boxed = "\\boxed" in answer
    has_marker = is_boxed or "####" in answer
    if not candidates or not (has_marker or re.search(r"[\d\\π]", answer)):
        raise ValueError(f"the answer {answer[:60]!r} holds no number")
    reference = candidates[0]
    has_ambiguous_form = any(
        _AMBIGUOUS_VALUE.fullmatch(text) and _parse_rational(text) is None
        for text in (answer, reference)
    )
    statement = reference if is_boxed else answer.rpartition("####")[2]
    if (
        has_ambiguous_form
        or _TIME_OR_RANGE.fullmatch(answer)
        or _QUALIFIED_NUMBER.search(statement)
        or len(set(candidates)) > 1
    ):
        raise ValueError(
            f"the answer {answer[:60]!r} is not one clear value, such as 1.5, 1/2 or "
            "\\boxed{1, 5}"
        )
    is_too_long = len(reference) > _MAX_ANSWER_LENGTH
    if is_too_long or (_parse_rational(reference) is None and not _parse_formula(reference)):
        raise ValueError(f"the answer {answer[:60]!r} cannot be read as a number or a formula")
    return reference


def _extract_candidates(text: str) -> list[str]:
    r"""Finds the formulas that may be the final answer of a text.

    Returns:
        The content of the last `\boxed{}` or the first formula after the last `####`, whichever
        marker is later. Without a marker, every formula in the text.
    """
    for pattern, replacement in _LATEX_SUBSTITUTIONS.items():
        text = re.sub(pattern, replacement, text)
    text = _MARKDOWN_HEADING.sub("", text).replace("{,}", ",").replace(",\\!", ",")
    *leading_parts, tail = re.split(r"(####|\\boxed\s*\{)", text)
    marker = leading_parts[-1] if leading_parts else None
    if marker and marker != "####":
        return _extract_box_content(tail)
    tail = tail.strip()
    if marker:
        tail = tail.partition("\n")[0]
    if tail and not _is_prose(tail):
        return [_BOLD_OR_MATH_DELIMITER.sub("", tail.removesuffix("."))]
    formulas = [match[match.lastindex or 0] for match in _FORMULA.finditer(tail)]
    return formulas[:1] if marker else formulas


def _extract_box_content(text: str) -> list[str]:
    """Returns the text up to the brace that closes the box, or nothing if it is not closed."""
    depth = 1
    for brace in re.finditer("[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return [text[: brace.start()].strip()]
    return []


def _is_prose(text: str) -> bool:
    if "\n" in text:
        return True
    return bool(_PROSE_WORD.search(_LATEX_TEXT.sub("", text)) or _CONNECTIVE.search(text))


def _parse_rational(text: str) -> Fraction | None:
    match = _RATIONAL.fullmatch(text) if len(text) <= _MAX_ANSWER_LENGTH else None
    if not match:
        return None
    sign, numerator, denominator = match.groups()
    magnitude = Fraction(numerator.replace(",", "")) / int(denominator or 1)
    return -magnitude if sign else magnitude


@lru_cache(maxsize=4096)
def _parse_formula(formula: str) -> list[Any]:
    from math_verify import LatexExtractionConfig, parse

    # Its warnings would quote every completion that times out.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    number = _parse_rational(formula)
    if number is not None and "e" in formula.lower():  # in LaTeX, e is Euler's number
        formula = f"\\frac{{{number.numerator}}}{{{number.denominator}}}"
    formula = re.sub(r"√(\d+)", r"\\sqrt{\1}", formula).replace("π", "\\pi ").replace("−", "-")
    return parse(
        f"\\boxed{{{formula}}}",
        [LatexExtractionConfig()],
        "no_fallback",
        "first_match",
        _get_timeout(),
    )


def _get_timeout() -> int:
    """math-verify's timeout uses a signal handler, which only the main thread can install."""
    return _TIMEOUT_SECONDS if threading.current_thread() is threading.main_thread() else 0
