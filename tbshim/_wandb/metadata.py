"""Keeps secrets out of what wandb collects by itself, for a run that tbshim starts."""

from pathlib import Path

import wandb

from tbshim._base import redact
from tbshim._base.git import git
from tbshim._wandb import compat
from tbshim._wandb.options import ClientOptions

# The settings that wandb sends as they are, to describe the run.
_DESCRIBING = ("docker", "git_remote_url", "host", "program", "username", "x_label")


def safe_settings(settings: ClientOptions) -> ClientOptions:
    """Return the changes to a run's settings that keep secrets back."""
    changes: ClientOptions = {n: redact.scrub(settings[n]) for n in _DESCRIBING if settings.get(n)}
    changes["save_code"] = False  # `save_code` below does it
    if not (settings.get("disable_git") or settings.get("git_remote_url")):
        root = settings.get("git_root") or settings["root_dir"]
        url = git(root, "remote", "get-url", settings.get("git_remote", "origin")).strip()
        if redact.scrub(url) != url:  # wandb removes a password, but not a token in a user's place
            scheme, _, rest = url.partition("://")
            changes["git_remote_url"] = redact.scrub(f"{scheme}://{rest.rpartition('@')[2]}")
    return changes


def git_root() -> str | None:
    """Return the repository that the working folder is in."""
    return git(".", "rev-parse", "--show-toplevel").strip() or None


def wants_code(settings: ClientOptions) -> bool:
    """Return whether the settings, or else the user's W&B account, ask for the source code."""
    if settings.get("disable_code") or settings.get("save_code") is False:
        return False
    return bool(settings.get("save_code")) or compat.account_saves_code()


def save_code(run: wandb.Run) -> None:
    """Save what wandb's own `save_code` would, redacted: the script, the diff, and `code_dir`."""
    settings = run.settings
    files = {}
    if settings.program_relpath and settings.program_abspath:
        files[f"code/{settings.program_relpath}"] = _read(Path(settings.program_abspath))
    if not settings.disable_git:
        files["diff.patch"] = git(
            settings.git_root or settings.root_dir, "diff", "--submodule=diff", "HEAD"
        )
    for path in Path(settings.code_dir).rglob("*.py") if settings.code_dir else ():
        relative = path.relative_to(settings.code_dir or "")
        if not any(part.startswith(".") or part == "wandb" for part in relative.parts):
            files[f"code/{relative}"] = _read(path)
    for name, text in files.items():
        if text:
            path = Path(run.dir, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(redact.scrub(text))
            compat.upload_file(run, name)


def _read(path: Path) -> str:
    return path.read_text(errors="replace") if path.is_file() else ""
