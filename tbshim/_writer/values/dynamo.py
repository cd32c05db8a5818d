"""Keeps `torch.compile` from tracing a writer's methods: a call of one is a plain graph break."""

import contextlib
import inspect
from typing import Any

from tbshim._base.import_hooks import when_imported


def keep_out_of(*classes: type) -> None:
    """Mark the public methods of these classes, once the program uses Dynamo."""
    methods = [
        method
        for owner in classes
        for name, method in vars(owner).items()
        if inspect.isfunction(method) and not name.startswith("_")
    ]
    when_imported("torch._dynamo", lambda: _mark(methods))


def _mark(methods: list[Any]) -> None:
    """`torch.compiler.disable` does this with a wrapper, which costs more than `add_scalar`."""
    with contextlib.suppress(ImportError):  # these are private, and older releases lack them
        from torch._C._dynamo.eval_frame import (
            _FrameAction,
            _FrameExecStrategy,
            set_code_exec_strategy,
        )

        with_all_it_calls = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
        for method in methods:
            set_code_exec_strategy(method.__code__, with_all_it_calls)
            method._torchdynamo_disable = True  # or it would be traced as a part of its caller
