"""Parsing of free-text cancer stages into their main groups."""

import re
import unicodedata

STAGES = ("I", "II", "III", "IV")

_STAGE = re.compile(r"(?:AJCC|UICC|FIGO)? ?(?:STAGE|STG)?[ _.:-]*[YR]?[PC]?(.*?)(?:,? NOS)?\.?")
_GROUP = re.compile(r"(IV|I{1,3}|[1-4](?:\.0)?)(?:[ -]?[A-ES][1-3]?(?:I{1,2})?)?")
_NO_GROUP = re.compile(r"X|0(?:\.0|A|IS)?|TIS|OCCULT|UNSTAGED|(IV|I{1,3})/(IV|I{1,3})")


def _normalize_text(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).upper().split())


def parse_stage(text: str) -> str | None:
    """Return the stage group, I to IV, or None for a stage outside them (0, X, I/II).

    Raises ValueError if ``text`` is not a stage.
    """
    match = _STAGE.fullmatch(_normalize_text(text))
    stage_text = match[1] if match else ""
    if group := _GROUP.fullmatch(stage_text):
        return group[1] if group[1] in STAGES else STAGES[int(group[1][0]) - 1]
    if _NO_GROUP.fullmatch(stage_text):
        return None
    raise ValueError(f"{text!r} is not a stage. Expected I to IV, such as 'Stage IIA'.")


def parse_tnm(text: str, letter: str) -> str | None:
    """Return the main T, N or M category: T2 for ``pT2a``, N0 for ``N0 (i+)``, and None if it was not assessed.

    Raises ValueError if ``text`` is not a category of ``letter``.
    """
    match = re.fullmatch(
        rf"(?:[YR]?[PC]?{letter} ?)?(?:([0-4])(?:\.0|(?![\d.,]).*)|(IS|A)\b.*|X|\+)", _normalize_text(text)
    )
    if not match:
        raise ValueError(f"{text!r} is not a {letter} category. Expected a value such as '{letter}1'.")
    return letter + (match[1] or match[2].lower()) if match[1] or match[2] else None
