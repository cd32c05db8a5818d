"""Recognises secrets, and removes them from any text, in time linear in the text's length."""

import contextlib
import functools
import itertools
import netrc
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

REDACTED = "[redacted]"

# `key`, `pass` and `token` are sure to be secrets only after certain words: think of `sort_key`,
# `forward_pass` and `eos_token`.
_SECRET_NAME = re.compile(
    r"(^|_)(passw(or)?ds?|passphrase|pwd|secrets?|credentials?|creds|auth|authorization"
    r"|webhook(_ur[il])?|conn(ection)?_str(ing)?|dsn|cookie|apikey"
    r"|(api|access|account|admin|app|auth|client|encryption|license|master|private|secret|service"
    r"|signing|ssh|subscription|anthropic|aws|azure|cohere|comet|gemini|google|groq|hf|huggingface"
    r"|kaggle|mistral|neptune|ngc|open_?ai|openrouter|wandb)_keys?"
    r"|(api|access|auth|bearer|git(hub|lab)|hf|hub|huggingface|oauth|refresh|security|session|slack"
    r"|wandb)_token"
    r"|(admin|auth|database|db|e?mail|ftp|login|mongo(db)?|mysql|pg|postgres|proxy|redis|root"
    r"|smtp|sql|ssh|user)_(pass|pw))$"
)
# `name=`, `"name":` or `--name `.
_NAME_BEFORE_A_VALUE = re.compile(
    r"""(?<![\w-])(?:(?P<name>[\w-]{1,64})(?P<quote>["']?) {0,8}(?P<sign>[:=])"""
    r"|(?P<flag>--[\w-]{1,64}) (?!--)) {0,8}"
)
_VALUE = re.compile(r"""(?<=["'])[^"'\n]{1,1024}(?=["'])|[^\s"',;&)}]+""")
_END_OF_LINE = re.compile(r" *(\r?\n|$)")
# Random text often changes between digits, capitals and small letters. A word does not.
_CHANGE_OF_KIND = re.compile(r"\d(?=[A-Za-z])|[A-Za-z](?=\d)|[a-z](?=[A-Z])")
_LONGER_THAN_A_WORD = re.compile(r"[a-z\d]{32}|[A-Z\d]{32}")
_NO_VALUE = ("", "none", "null", "true", "false")
# Secrets that are recognised by the text around them. Each pattern's first group is kept.
_SHAPES = [
    re.compile(r"(://[^\s/:@]{0,256}:)[^\s/]{1,1024}(?=@)"),
    re.compile(r"(://)[\w-]{20,1024}(?=@)"),
    re.compile(
        r"([?&](?:x-(?:amz|goog)-(?:signature|credential|security-token)|signature|sig"
        r"""|(?:access_)?token|api_?key|password)=)[^\s&"'#]+""",
        re.IGNORECASE,
    ),
    re.compile(r"""(authorization["']?[:=] ?["']?(?:bearer|basic|token) )[^\s"',]+""", re.I),
    re.compile(r"(Bearer )[\w.~+/=-]{20,}"),
    re.compile(r"""((?:AccountKey|SharedAccessKey|;Password|;Pwd)=)[^\s;"']+"""),
]
# Keys in the forms that their issuers give them. docs/secrets.md says whose they are.
_ISSUED_KEY = re.compile(
    r"(?<![A-Za-z0-9])(?:"
    r"sk-(?:(?:admin|ant|or|proj|svcacct)-[\w-]{20,}|[A-Za-z0-9]{20}[\w-]*)"
    r"|hf_[A-Za-z0-9]{32,}"
    r"|wandb_v1_\w{20,}"
    r"|gh[oprsu]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}"
    r"|A[KS]IA[A-Z0-9]{16}(?![A-Za-z0-9])"
    r"|AIza[\w-]{35,}|ya29\.[\w-]{30,}"
    r"|nvapi-[\w-]{30,}"
    r"|xox[abeprs]-\d[\w-]{15,}"
    r"|https://(?:hooks\.slack\.com|discord(?:app)?\.com/api/webhooks)/[\w/-]{10,}"
    r"|(?<![_-])eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[\w\s+/=\\]*(?:-----END [A-Z ]{0,20}KEY-----)?"
    r")",
    re.ASCII,
)
# Scrubbing a shorter value would mangle innocent text.
_MIN_SCRUBBED_LENGTH = 8
# A tag like "next token", or a variable, may well hold a word. Real keys are longer than words.
_MIN_KEY_LENGTH = 20
# For up to this many secrets, a search for each is quicker than a lookup at each offset.
_FEW_SECRETS = 50

_NUMBER_TYPES = frozenset((int, float, bool))

_Name = TypeVar("_Name")

_known: set[str] = set()
# By its first characters: the lengths that a known secret may have.
_lengths_by_start: dict[str, set[int]] = defaultdict(set)


def remember(secret: str | None) -> None:
    """Add a value to the secrets that are removed from every later text."""
    secret = (secret or "").strip()
    if len(secret) >= _MIN_SCRUBBED_LENGTH and secret != REDACTED:
        start = secret[:_MIN_SCRUBBED_LENGTH]
        _lengths_by_start[start] = _lengths_by_start[start] | {len(secret)}
        _known.add(secret)


def known() -> frozenset[str]:
    """Return the secrets so far, for another process to `remember`."""
    return frozenset(_known.copy())


def learn_from_process() -> None:
    """Remember the keys in the environment, on the command line, and those of `wandb login`."""
    remember(os.environ.get("WANDB_API_KEY"))
    for name, value in os.environ.copy().items():
        if len(value) >= _MIN_KEY_LENGTH and not value.startswith("/"):
            remember_if_secret(name, value)
    command_line(sys.argv)
    with contextlib.suppress(OSError, ValueError, netrc.NetrcParseError):
        path = os.path.expanduser(os.environ.get("NETRC") or "~/.netrc")
        for _, _, password in netrc.netrc(path).hosts.values():
            if len(password or "") >= _MIN_KEY_LENGTH:
                remember(password)


def remember_if_secret(name: str, value: object) -> bool:
    """Return whether a setting's name marks it as a secret, and if so `remember` its value.

    The value may be a list or a dict, as `plain_config` makes them.
    """
    parts = _secret_parts(name, value)
    for part in parts:
        if part is value or len(str(part)) >= _MIN_KEY_LENGTH:  # not a user's name, or a region
            remember(str(part))
    return bool(parts)


def command_line(argv: Sequence[str]) -> list[str]:
    """Return a command line, redacted. Remember the secrets in `--flag value` and `name=value`."""
    arguments = list(argv)
    for index, (flag, value) in enumerate(itertools.pairwise(argv), start=1):
        if flag.startswith("-") and not value.startswith("--") and remember_if_secret(flag, value):
            arguments[index] = REDACTED
    for argument in argv:
        learn_from(argument)
    return [scrub(argument) for argument in arguments]


def environment() -> dict[str, str]:
    """Return a copy of the environment, with the variables that wandb uploads redacted."""
    return {
        name: scrub(value) if name.startswith("SLURM_") else value
        for name, value in os.environ.copy().items()
    }


def learn_from(text: str) -> None:
    """Remember the secrets in a dump of settings, such as JSON or a Namespace's repr."""
    for value in _named_secrets(text):
        remember(value[0])


def logged_text(tag: str, text: str) -> str:
    """Return the text of an `add_text` call, redacted. One word under a secret's tag is secret."""
    if " " not in text and remember_if_secret(tag, text):
        return REDACTED
    return scrub(text)


def scrub(text: str) -> str:
    """Redact each secret in a text that is known, or recognisable by its format or its name."""
    if len(_known) <= _FEW_SECRETS:
        for secret in sorted(_known.copy(), key=len, reverse=True):
            text = text.replace(secret, REDACTED)
    else:
        text = _redact_spans(text, _known_spans(text))
    if len(text) >= _MIN_KEY_LENGTH:
        text = _ISSUED_KEY.sub(REDACTED, text)
    if " " in text or "=" in text or ":" in text:
        for shape in _SHAPES:
            text = shape.sub(rf"\1{REDACTED}", text)
        text = _redact_spans(text, (value.span() for value in _named_secrets(text)))
    return text


def scrub_name(name: _Name) -> _Name | str:
    """Redact a tag or a key, but only for a real key: a short password may be an ordinary word."""
    if not isinstance(name, str) or len(name) < _MIN_KEY_LENGTH:
        return name
    clean = scrub(name)
    removed_length = len(name) - len(clean) + len(REDACTED)
    return clean if removed_length >= _MIN_KEY_LENGTH else name


def scrubbed(value: Any) -> Any:
    """Return nested dicts, lists and tuples with each text scrubbed. Other objects are kept."""
    if isinstance(value, str):
        return scrub(value)
    if type(value) is dict:
        is_numbers = _NUMBER_TYPES.issuperset(map(type, value.values()))
        if is_numbers and _are_clean_names(tuple(value), frozenset(_known.copy())):
            return value.copy()  # the short cut for a row of `wandb.log`
        return {scrub_name(name): scrubbed(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(scrubbed, value))
    return value


@functools.lru_cache(maxsize=64)
def _are_clean_names(names: tuple[Any, ...], secrets: frozenset[str]) -> bool:
    """Return whether no name holds a secret. `secrets` is only a part of the cache's key."""
    return all(scrub_name(name) == name for name in names)


def _secret_parts(name: str, value: object) -> list[object]:
    """Return the texts and numbers in a value that are secrets according to the value's name."""
    name = _as_snake_case(name)
    if name.endswith("token") and not _SECRET_NAME.search(name):  # in ML, usually a word
        return [part for part in _leaves(value) if _looks_like_credential(str(part))]
    if not _SECRET_NAME.search(name):
        return []
    parts = [part for part in _leaves(value) if str(part).lower() not in _NO_VALUE]
    if name.endswith("pwd"):  # it may be the working folder
        parts = [part for part in parts if not str(part).startswith("/")]
    return [part for part in parts if part not in (0, 1)]


def _looks_like_credential(text: str) -> bool:
    """Return whether a text looks randomly generated, unlike a word or a phrase."""
    if not re.fullmatch(r"[\w+/=.~:-]{16,}", text, re.ASCII):
        return False
    return len(_CHANGE_OF_KIND.findall(text)) >= 3 or bool(_LONGER_THAN_A_WORD.search(text))


def _named_secrets(text: str) -> Iterator[re.Match[str]]:
    """Yield each value in a text that follows the name of a secret."""
    position = 0
    while named := _NAME_BEFORE_A_VALUE.search(text, position):
        position = named.end()
        name = _as_snake_case(named["name"] or named["flag"])
        if not (name.endswith("token") or _SECRET_NAME.search(name)):
            continue
        is_quoted = text.startswith(('"', "'"), position)
        if not (value := _VALUE.match(text, position + is_quoted)):
            continue
        position = value.end()
        # As in "the secret: keep going".
        is_prose = named["sign"] == ":" and not (named["quote"] or is_quoted)
        if is_prose:
            is_prose = not (_END_OF_LINE.match(text, position) or _looks_like_credential(value[0]))
        if not is_prose and _secret_parts(name, value[0]):
            yield value


def _redact_spans(text: str, spans: Iterable[tuple[int, int]]) -> str:
    """Redact parts of a text, which are in ascending order and do not overlap."""
    parts = []
    copied_up_to = 0
    for start, end in spans:
        parts += [text[copied_up_to:start], REDACTED]
        copied_up_to = end
    return "".join([*parts, text[copied_up_to:]])


def _known_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each known secret in a text; at one offset, of the longest."""
    end = 0
    for start in range(len(text)):
        lengths = _lengths_by_start.get(text[start : start + _MIN_SCRUBBED_LENGTH])
        if lengths and start >= end:
            found = [length for length in lengths if text[start : start + length] in _known]
            if found:
                end = start + max(found)
                yield start, end


@functools.lru_cache(maxsize=4096)
def _as_snake_case(name: str) -> str:
    return re.sub(
        r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|\W", "_", name.strip()[-64:]
    ).lower()


def _leaves(value: object) -> list[object]:
    """Return the values in nested dicts and lists."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [leaf for item in value for leaf in _leaves(item)]
    return [value]
