"""Reads settings as a job script spells them, in TBSHIM_* variables and in flags."""

from collections.abc import Callable, Mapping
from typing import Any

MEGATRON_AXES: Mapping[str, str] = {
    "* vs samples": "samples",
    "* vs tokens": "tokens",
    "* vs gigaflos (without embeddings)": "gigaflos",
    "steps-vs-samples/y=steps,x=samples": "samples",
    "steps-vs-tokens/y=steps,x=tokens": "tokens",
}
_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True)
_SWITCH |= dict.fromkeys(("0", "false", "no", "off"), False)


def items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def pairs(text: str, shape: str = "OLD=NEW") -> dict[str, str]:
    found = {}
    for item in items(text):
        left, _, right = map(str.strip, item.rpartition("="))
        if not (left and right):
            raise ValueError(f"{item!r} is not {shape}")
        found[left] = right
    return found


def axes(text: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for item in items(text):
        found |= (
            MEGATRON_AXES if item.lower() == "megatron" else pairs(item, "megatron or GLOB=AXIS")
        )
    return found


def switch(text: str) -> bool:
    if text.lower() not in _SWITCH:
        raise ValueError("use true or false")
    return _SWITCH[text.lower()]


READERS: dict[str, Callable[[str], Any]] = {
    "axes": axes,
    "exclude": items,
    "rename": pairs,
    "rank": str,
    "close_timeout": float,
    "uploader": str,
    "standby": switch,
}
