"""Reads the snippets and commands out of the manual's pages, and runs them."""

import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

from readback import REPOSITORY, wait_until


def sections(page):
    """Return the text under each of a page's first- and second-level headings, by heading."""
    _, *parts = re.split(r"^##? (.*)\n", page.read_text(), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def section(name, heading):
    return sections(REPOSITORY / "docs" / name)[heading]


def blocks(text, language):
    found = re.findall(rf"^( *)```{language}\n(.*?)^\1```", text, re.DOTALL | re.MULTILINE)
    return [textwrap.dedent(block) for _, block in found]


def commands(text):
    lines = [line for block in blocks(text, "sh") for line in block.splitlines()]
    return [line for line in lines if not line.startswith(("pip ", "make "))]


def forked_commands():
    """Return a folder whose `python` and `tbshim` start with torch and wandb imported."""
    folder = Path("forked").absolute()
    folder.mkdir(exist_ok=True)
    for name, first in {"python": [], "tbshim": ["-m", "tbshim"]}.items():
        (folder / name).write_text(
            f"#!{sys.executable} -S\n"
            f"import sys; sys.path.append({str(Path(__file__).parent)!r})\n"
            f"import launcher; launcher.stand_in_for_python({first} + sys.argv[1:])\n"
        )
        (folder / name).chmod(0o755)
    return folder


def follow(lines, fresh=False):
    """Run a page's commands in one shell, as its reader would."""
    path = [Path(sys.executable).parent, os.environ["PATH"]]
    script = [re.sub(r"(.*--follow)", r"echo following; exec \1", line) for line in lines]
    tools = {
        "PATH": ":".join(map(str, path if fresh else [forked_commands(), *path])),
        "PET_LOCAL_ADDR": "127.0.0.1",
    }
    expected = [0]
    command = ["bash", "-ec", "\n".join(script)]
    with subprocess.Popen(
        command, env=os.environ | tools, stdout=subprocess.PIPE, text=True
    ) as shell:
        if "following\n" in shell.stdout:
            wait_until(lambda: any(Path().glob("runs/*/.tbshim-upload-*/wandb/latest-run")))
            shell.send_signal(signal.SIGINT)
            shell.stdout.read()
            expected.append(130)  # if it was still reading
    assert shell.returncode in expected
