"""Runs a function when the script imports a module, without importing that module itself.

Every process under `tbshim run` loads this file as it starts. So it imports nothing of tbshim's,
and nothing that takes time, such as `typing` or `importlib.util`.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_hooks: dict[str, list[Callable[[], None]]] = {}  # by module
_searching: set[str] = set()  # the modules that `_Finder` is asking the other finders for


def when_imported(name: str, hook: Callable[[], None]) -> None:
    """Call `hook` now if the module has been imported, or else at the end of its import."""
    if sys.modules.get(name):
        hook()
        return
    _hooks.setdefault(name, []).append(hook)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


class _Finder:
    """Asks the other finders for a module, and wraps their loader in a `_Loader`."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _hooks or name in _searching:
            return None
        _searching.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            _searching.discard(name)
        if spec and spec.loader:
            spec.loader = _Loader(spec, spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    """Runs the hooks after a module has been executed. The module sees only its real loader."""

    def __init__(self, spec: ModuleSpec, loader: Any) -> None:
        self._spec = spec
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        for hook in _hooks.pop(self._spec.name, ()):
            hook()


_FINDER = _Finder()
