"""Runs a function once another library has been imported, without importing that library."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple


class _Watcher(NamedTuple):
    """A finder that leaves the finding to the later ones."""

    name: str
    action: Callable[[], None]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.name:
            return None
        finders: list[Any] = sys.meta_path
        later = (x for x in finders[finders.index(self) + 1 :] if hasattr(x, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # a loader may serve many modules
                self.action()

        spec.loader.exec_module = execute_and_act
        return spec


def when_imported(name: str, action: Callable[[], None]) -> Callable[[], None]:
    """Gives a function that stops watching for the import."""
    watcher = _Watcher(name, action)
    if sys.modules.get(name) is None:
        sys.meta_path.insert(0, watcher)
    else:
        action()

    def stop() -> None:
        if watcher in sys.meta_path:
            sys.meta_path.remove(watcher)

    return stop
