"""Recognises secrets, and scrubs them from any text. All of it takes linear time."""

import contextlib
import itertools
import netrc
import os
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeVar

REDACTED = "[redacted]"

# `key` and `pass` are secrets only after certain words: think of `sort_key` and `forward_pass`.
_SECRET_NAME = re.compile(
    r"(^|_)(passw(or)?ds?|passphrase|pwd|secrets?|credentials?|creds|auth|authorization|token"
    r"|webhook(_ur[il])?|conn(ection)?_str(ing)?|dsn|cookie|apikey"
    r"|(api|access|account|admin|app|auth|client|encryption|license|master|private|secret|service"
    r"|signing|ssh|subscription|anthropic|aws|azure|cohere|comet|gemini|google|groq|hf|huggingface"
    r"|kaggle|mistral|neptune|ngc|open_?ai|openrouter|wandb)_keys?"
    r"|(admin|auth|database|db|e?mail|ftp|login|mongo(db)?|mysql|pg|postgres|proxy|redis|root"
    r"|smtp|sql|ssh|user)_(pass|pw))$"
)
_VOCABULARY_TOKEN = re.compile(
    r"(^|_)(bos|cls|end|eod|eos|first|generated|image|last|mask|next|pad|per|predicted|sampled"
    r"|sep|special|start|stop|target|top|unk)_token$"
)
_NAME_BEFORE_A_VALUE = re.compile(r"""(?<![\w-])([\w-]{1,64})["']?\s{0,8}[:=]\s{0,8}["']?""")
_VALUE = re.compile(r"""[^\s"',;&)}]+""")
# Secrets that their surroundings give away. Each pattern's first group is kept.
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
# For up to this many secrets, a search for each is quicker than a look at each place in the text.
_FEW_SECRETS = 50

_Name = TypeVar("_Name")

_known: set[str] = set()
_lengths_by_start: dict[str, set[int]] = defaultdict(set)


def remember(secret: str | None) -> None:
    """Scrub this value from every text from now on."""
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
    learn_from_command_line(sys.argv)
    with contextlib.suppress(OSError, ValueError, netrc.NetrcParseError):
        path = os.path.expanduser(os.environ.get("NETRC") or "~/.netrc")
        for _, _, password in netrc.netrc(path).hosts.values():
            if len(password or "") >= _MIN_KEY_LENGTH:
                remember(password)


def remember_if_secret(name: str, value: object) -> bool:
    """Return whether a setting is plainly a secret; if so, its texts are scrubbed from now on.

    The value may be a list or a dict, as `plain_config` makes them.
    """
    name = _as_snake_case(name)
    if not _SECRET_NAME.search(name):
        return False
    parts = [part for part in _leaves(value) if part not in (None, "", "None", True, False)]
    if name.endswith("token"):
        parts = [part for part in parts if isinstance(part, str) and part[0] not in "<["]
    if name.endswith("pwd"):  # it may be the working folder
        parts = [part for part in parts if not str(part).startswith("/")]
    if not parts or _VOCABULARY_TOKEN.search(name):
        return False
    for part in parts:
        if part is value or len(str(part)) >= _MIN_KEY_LENGTH:  # not a user's name, or a region
            remember(str(part))
    return True


def learn_from_flags(argv: Sequence[str]) -> bool:
    """Remember each secret that follows its flag in a command line. Return whether there is one."""
    found = [
        remember_if_secret(flag, value)
        for flag, value in itertools.pairwise(argv)
        if flag.startswith("-") and not value.startswith("--")
    ]
    return any(found)


def learn_from_command_line(argv: Sequence[str]) -> bool:
    """Remember those in `--flag value` and `name=value`. Return whether it has any secret."""
    is_flagged = learn_from_flags(argv)
    for argument in argv:
        learn_from(argument)
    return is_flagged or any(scrub(argument) != argument for argument in argv)


def learn_from(text: str) -> None:
    """Remember the secrets in a dump of settings, such as JSON or a Namespace's repr."""
    position = 0
    while name := _NAME_BEFORE_A_VALUE.search(text, position):
        position = name.end()
        is_named_so = _SECRET_NAME.search(_as_snake_case(name[1]))
        if is_named_so and (value := _VALUE.match(text, position)):
            remember_if_secret(name[1], value[0])
            position = value.end()


def logged_text(tag: str, text: str) -> str:
    """Return the text of an `add_text` call as W&B and event files may have it.

    Under a secret's name, that is no single word. A short "token" is taken for a model's output.
    """
    may_be_output = len(text) < _MIN_KEY_LENGTH and _as_snake_case(tag).endswith("token")
    if " " not in text and not may_be_output and remember_if_secret(tag, text):
        return REDACTED
    return scrub(text)


def scrub(text: str) -> str:
    """Return the text with every known secret replaced, and every one that has a known shape."""
    if len(text) < _MIN_SCRUBBED_LENGTH:
        return text
    if len(_known) <= _FEW_SECRETS:
        for secret in sorted(_known.copy(), key=len, reverse=True):
            text = text.replace(secret, REDACTED)
    else:
        text = _without_known_secrets(text)
    if len(text) >= _MIN_KEY_LENGTH:
        text = _ISSUED_KEY.sub(REDACTED, text)
    if " " in text or "=" in text or "@" in text:
        for shape in _SHAPES:
            text = shape.sub(rf"\1{REDACTED}", text)
    return text


def scrub_name(name: _Name) -> _Name | str:
    """As `scrub`, for a tag or a key. It is changed for a real key, but not for a short word."""
    if not isinstance(name, str) or len(name) < _MIN_KEY_LENGTH:
        return name
    clean = scrub(name)
    if len(name) - len(clean) < _MIN_KEY_LENGTH - len(REDACTED):
        return name
    return clean


def scrubbed(value: Any) -> Any:
    """Return nested dicts, lists and tuples with each text scrubbed. Other objects are kept."""
    if isinstance(value, str):
        return scrub(value)
    if type(value) is dict:
        return {scrub_name(name): scrubbed(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(scrubbed, value))
    return value


def _without_known_secrets(text: str) -> str:
    parts = []
    copied_up_to = 0
    for start in range(len(text)):
        lengths = _lengths_by_start.get(text[start : start + _MIN_SCRUBBED_LENGTH])
        if lengths and start >= copied_up_to:
            fitting = [length for length in lengths if text[start : start + length] in _known]
            if fitting:
                parts += [text[copied_up_to:start], REDACTED]
                copied_up_to = start + max(fitting)
    return "".join([*parts, text[copied_up_to:]])


def _as_snake_case(name: str) -> str:
    return re.sub(
        r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|\W", "_", name.strip()[-64:]
    ).lower()


def _leaves(value: object) -> list[object]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [leaf for item in value for leaf in _leaves(item)]
    return [value]
