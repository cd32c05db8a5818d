"""Parses the text of TBSHIM_* variables and of flags: lists, durations, dates and switches.

Each function raises ValueError for a text that it cannot parse.
"""

import contextlib
import re
import time
from collections.abc import Callable, Mapping
from datetime import date, datetime, timedelta
from typing import Any

from tbshim._base.environment import OFF, ON

# For `WandBConfig(axes=...)`: the x-axes of the series that Megatron logs against other counters.
MEGATRON_AXES: Mapping[str, str] = {
    "* vs samples": "samples",
    "* vs tokens": "tokens",
    "* vs gigaflos (without embeddings)": "gigaflos",
    "steps-vs-samples/y=steps,x=samples": "samples",
    "steps-vs-tokens/y=steps,x=tokens": "tokens",
}

_DAY = 86400
_UNITS = {
    "ms msec millisecond": 0.001,
    "s sec second": 1,
    "m min minute": 60,
    "h hr hour": 3600,
    "d day": _DAY,
    "w wk week": 7 * _DAY,
    "mo month": 30 * _DAY,
    "y yr year": 365 * _DAY,
}
_SECONDS_IN = {unit: seconds for units, seconds in _UNITS.items() for unit in units.split()}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
_AMOUNT = re.compile(rf"({_NUMBER}) *([A-Za-z]+)[ ,]*")
_DATE = re.compile(r"(\d{4})(?:[-/.](\d\d?)[-/.](\d\d?)|(\d\d)(\d\d))((?:[T ].+)?)")
_DAYS_BACK = {"today": 0, "yesterday": 1}

_QUOTED = r"""(?:"[^"]*"|'[^']*'|“[^”]*”|\u2018[^\u2019]*\u2019)"""
# `[train]` is a tag or a glob, but `[a, b]`, `[a/*]` and `["a"]` are lists.
_IN_BRACKETS = re.compile(r"""\[(\s*["'].*|[^\[\]]*[,*=/][^\[\]]*|)\]""", re.DOTALL)
# Without quotes, an item ends at a line's end, or at a comma outside a glob's brackets.
_ITEM = re.compile(rf"{_QUOTED}(?=[\s,]|$)|(?![\s,])(?:\[[^\]\n]*\]|[^,\n])+")


def unquote(text: str) -> str:
    """Strip the blanks and quotes around a text. `docker --env-file` leaves them in a value."""
    text = text.strip()
    while re.fullmatch(_QUOTED, text):
        text = text[1:-1].strip()
    return text


def items(text: str) -> list[str]:
    """Parse `a, b`, `"a, b"`, `"a" "b"`, `["a", "b"]`, or an item on each line."""
    text = unquote(text)
    if inside := _IN_BRACKETS.fullmatch(text):
        text = inside[1]
    return [item for item in map(unquote, _ITEM.findall(text)) if item]


def globs(text: str) -> list[str]:
    """Parse a list of globs. Refuse one that looks like several, since it would match nothing."""
    found = items(text)
    for glob in found:
        words = re.split(r"[\s;|]+", glob)
        if len(words) > 1 and all("*" in word and word != "*" for word in words):
            use = f"{','.join(words)!r} for several, or {'?'.join(words)!r} for one"
            raise ValueError(f"{glob!r} may be one glob or several; use {use}")
        if glob.count("{") != glob.count("}"):
            raise ValueError("a glob cannot hold {a,b}; write each one out, with commas between")
    return found


def duration(text: str) -> float:
    """Parse `90`, `2m`, `5 min`, `7 days`, `1h30m` or `01:30:00`, and return the seconds."""
    text = unquote(text)
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", text):  # Slurm's format
        return duration("{}d {}h {}m {}s".format(*clock.groups("0")))
    if clock := re.fullmatch(r"(\d+):(\d\d)", text):
        use = "{0}h{1}m or {0}m{1}s".format(*clock.groups())
        raise ValueError(f"{text!r} may be hours or minutes; use {use}")
    if not text or _AMOUNT.sub("", text):
        raise ValueError(f"{text!r} is no duration; use one such as 90s, 5min, 2h or 7d")
    return sum(float(count) * _seconds_in(unit) for count, unit in _AMOUNT.findall(text))


def describe_duration(seconds: float) -> str:
    """Return a time in its largest fitting unit, such as `40 s` or `3 h`."""
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"


def count(text: str) -> int:
    """Parse `100`, `1,000`, `1_000` or `1e3`."""
    if not re.fullmatch(r"\d{1,3}([,_ ]\d{3})+|\d+(\.0*)?([eE]\+?\d)?", text := unquote(text)):
        raise ValueError(f"{text!r} is no whole number")
    return int(float(re.sub("[,_ ]", "", text)))


def _seconds_in(unit: str) -> float:
    if unit == "M":
        raise ValueError("M may be minutes or months; use min or mo")
    for name in (unit.lower(), unit.lower().removesuffix("s")):
        if name in _SECONDS_IN:
            return _SECONDS_IN[name]
    raise ValueError(f"{unit!r} is no unit of time; use s, min, h, d, w, mo or y")


def timestamp(text: str) -> float:
    """Parse a date with the year first, `yesterday` or an age, and return seconds since 1970."""
    text = unquote(text)
    if text.lower() in _DAYS_BACK:
        text = str(date.today() - timedelta(days=_DAYS_BACK[text.lower()]))
    if found := _DATE.fullmatch(text.upper()):
        year, month, day, clock = (part for part in found.groups() if part is not None)
        with contextlib.suppress(ValueError):
            iso = f"{year}-{month:0>2}-{day:0>2}{clock.replace('Z', '+00:00')}"
            return datetime.fromisoformat(iso).timestamp()
    elif _AMOUNT.match(text):  # a number alone could be seconds, days or a year
        return time.time() - duration(re.sub(r"(?i) ago$", "", text))
    use = "a date with the year first, such as 2026-01-31, or an age with its unit, such as 7d"
    raise ValueError(f"{text!r} is no time; use {use}")


def pairs(text: str) -> dict[str, str]:
    """Parse `a=b, c=d`."""
    return dict(_pair(item, "OLD=NEW") for item in items(text))


def axes(text: str) -> dict[str, str]:
    """Parse `megatron, GLOB=AXIS`."""
    found: dict[str, str] = {}
    for item in items(text):
        if item.lower() == "megatron":
            found.update(MEGATRON_AXES)
        else:
            found.update([_pair(item, "megatron or GLOB=AXIS")])
    return found


def _pair(item: str, shape: str) -> tuple[str, str]:
    left, _, right = map(unquote, item.rpartition("="))
    if not (left and right):
        raise ValueError(f"{item!r} is not {shape}")
    return left, right


def switch(text: str) -> bool:
    """Parse a word for on or off, such as `1`, `true`, `no` or `off`."""
    if text.lower() not in (*ON, *OFF):
        raise ValueError("use true or false")
    return text.lower() in ON


# The parser for each setting that has a variable, which is TBSHIM_ and its name in capitals.
PARSERS: dict[str, Callable[[str], Any]] = {
    "axes": axes,
    "exclude": globs,
    "rename": pairs,
    "rank": str,
    "close_timeout": duration,
    "uploader": str,
    "standby": switch,
    "role": str,
    "alerts": switch,
    "max_idle": duration,
    "every": count,
}
