"""Recognises secrets by their names, and scrubs their values from any text."""

import itertools
import re
from collections.abc import Sequence

REDACTED = "[redacted]"

_SECRET_NAME = re.compile(
    r"(^|_)(passw(or)?d|secret|credentials?|token|apikey|(api|access|private|secret|wandb)_key)$"
)
_VOCABULARY_TOKEN = re.compile(
    r"(^|_)(bos|cls|end|eod|eos|image|mask|pad|per|sep|special|start|stop|unk)_token$"
)
_NAMED_VALUE = re.compile(r"""(?<![\w-])([\w-]{1,64})["']?\s*[:=]\s*["']?(?=([^\s"',;&)}]+))""")
# Scrubbing a shorter value would mangle innocent text.
_MIN_SCRUBBED_LENGTH = 8
# A tag like "next token" may well hold a word. Real keys are longer than words.
_MIN_KEY_LENGTH = 20

_known: set[str] = set()


def remember(secret: str | None) -> None:
    """Scrub this value from every text from now on."""
    secret = (secret or "").strip()
    if len(secret) >= _MIN_SCRUBBED_LENGTH:
        _known.add(secret)


def is_secret(name: str, value: object) -> bool:
    """Return whether a setting is plainly a secret; if so, its value is scrubbed from now on."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name.strip()).lower()
    if not _SECRET_NAME.search(name) or value in (None, "", "None") or isinstance(value, bool):
        return False
    if name.endswith("token") and (
        _VOCABULARY_TOKEN.search(name) or not isinstance(value, str) or value[0] in "<["
    ):
        return False
    remember(str(value))
    return True


def in_command_line(argv: Sequence[str]) -> bool:
    """Return whether a command line has a secret: `--flag value`, `name=value`, a known one."""
    flagged = [
        is_secret(flag, value)
        for flag, value in itertools.pairwise(argv)
        if flag.startswith("-") and not value.startswith("--")
    ]
    for argument in argv:
        learn_from(argument)
    return any(flagged) or any(scrub(argument) != argument for argument in argv)


def learn_from(text: str) -> None:
    """Remember the secrets in a dump of settings, such as JSON or a Namespace's repr."""
    for name, value in _NAMED_VALUE.findall(text):
        is_secret(name, value)


def logged_text(tag: str, text: str) -> str:
    """Return the text of an `add_text` call as W&B may have it."""
    if len(text) >= _MIN_KEY_LENGTH and " " not in text and is_secret(tag, text):
        return REDACTED
    return scrub(text)


def scrub(text: str) -> str:
    """Return the text with every known secret replaced."""
    for secret in tuple(_known):
        text = text.replace(secret, REDACTED)
    return text
