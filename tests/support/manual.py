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


def forked_tbshim():
    """Return a folder whose `tbshim` starts with torch and wandb imported."""
    command = Path("forked", "tbshim").absolute()
    command.parent.mkdir(exist_ok=True)
    command.write_text(
        f"#!{sys.executable} -S\n"
        f"import sys; sys.path.append({str(Path(__file__).parent)!r})\n"
        "import launcher; launcher.stand_in_for_python(['-m', 'tbshim', *sys.argv[1:]])\n"
    )
    command.chmod(0o755)
    return command.parent


def follow(lines, fresh=False, interrupt_when=None):
    """Run a page's commands in one shell. The last gets Ctrl-C once `interrupt_when()` is true."""
    path = [Path(sys.executable).parent, os.environ["PATH"]]
    script = [*lines[:-1], f"exec {lines[-1]}"] if interrupt_when else lines
    tools = {
        "PATH": ":".join(map(str, path if fresh else [forked_tbshim(), *path])),
        "PET_LOCAL_ADDR": "127.0.0.1",
    }
    expected = [0]
    with subprocess.Popen(["bash", "-ec", "\n".join(script)], env=os.environ | tools) as shell:
        if interrupt_when:
            expected.append(130)  # if it was still reading
            try:
                wait_until(interrupt_when)
            finally:
                shell.send_signal(signal.SIGINT)
    assert shell.returncode in expected
