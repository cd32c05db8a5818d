"""Reads settings as a job script spells them, in TBSHIM_* variables and in flags.

Each function raises ValueError for a text that it cannot read.
"""

from collections.abc import Callable, Mapping
from typing import Any

MEGATRON_AXES: Mapping[str, str] = {
    "* vs samples": "samples",
    "* vs tokens": "tokens",
    "* vs gigaflos (without embeddings)": "gigaflos",
    "steps-vs-samples/y=steps,x=samples": "samples",
    "steps-vs-tokens/y=steps,x=tokens": "tokens",
}
ON = ("1", "true", "yes", "on")
_OFF = ("0", "false", "no", "off")


def items(text: str) -> list[str]:
    """Read `a, b`."""
    return [item.strip() for item in text.split(",") if item.strip()]


def pairs(text: str, shape: str = "OLD=NEW") -> dict[str, str]:
    """Read `a=b, c=d`. `shape` is how an error describes a pair."""
    found = {}
    for item in items(text):
        left, _, right = item.rpartition("=")
        if not (left.strip() and right.strip()):
            raise ValueError(f"{item!r} is not {shape}")
        found[left.strip()] = right.strip()
    return found


def axes(text: str) -> dict[str, str]:
    """Read `megatron, GLOB=AXIS`."""
    found: dict[str, str] = {}
    for item in items(text):
        if item.lower() == "megatron":
            found.update(MEGATRON_AXES)
        else:
            found.update(pairs(item, "megatron or GLOB=AXIS"))
    return found


def switch(text: str) -> bool:
    """Read `1`, `off` and their like."""
    if text.lower() not in (*ON, *_OFF):
        raise ValueError("use true or false")
    return text.lower() in ON


# By setting. Its variable is the name in capitals, after TBSHIM_.
READERS: dict[str, Callable[[str], Any]] = {
    "axes": axes,
    "exclude": items,
    "rename": pairs,
    "rank": str,
    "close_timeout": float,
    "uploader": str,
    "standby": switch,
    "role": str,
}
