"""Reads the snippets and commands out of the manual's pages, and runs them."""

import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

from readback import wait_until


def blocks(page, language):
    found = re.findall(
        rf"^( *)```{language}\n(.*?)^\1```", page.read_text(), re.DOTALL | re.MULTILINE
    )
    return [textwrap.dedent(block) for _, block in found]


def commands(page):
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    return [line for line in lines if not line.startswith(("pip ", "make "))]


def follow(lines):
    """Run a page's commands in one shell, as its reader would."""
    script = [re.sub(r"(.*--follow)", r"echo following; exec \1", line) for line in lines]
    tools = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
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
