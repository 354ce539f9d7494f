"""`define`: the ops of a spec, with no generated file."""

import functools
import hashlib
import importlib
import importlib.machinery
import importlib.util
import linecache
import sys
import threading
from pathlib import Path
from types import ModuleType

_lock = threading.RLock()


@functools.cache
def _generator() -> ModuleType:
    """It lies inside this package in a wheel, and beside it in a checkout."""
    name, package = f"{__package__}.codegen", Path(__file__).parent
    if name not in sys.modules:
        spec = importlib.machinery.PathFinder.find_spec(name, [str(package), str(package.parent)])
        assert spec is not None and spec.loader is not None
        spec.loader.exec_module(sys.modules.setdefault(name, importlib.util.module_from_spec(spec)))
    return importlib.import_module(f"{name}.pasted")


@functools.cache
def _module(source: str) -> ModuleType:
    # Named for its code: compilers and saved programs know an op by its module's name and its own.
    name = f"framework_defined_{hashlib.sha256(source.encode()).hexdigest()[:12]}"
    module, file = ModuleType(name), f"<{name}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), vars(module))  # the generator printed this text
    sys.modules[name] = module
    return module


def define(text: str) -> ModuleType:
    """A module with the ops of a spec, which is given as YAML text. No file is written.

    A fault in the spec is a `ValueError` that gives its line. Each text has ops of its own, so an
    op may be defined again under the same name; functions from before keep their meaning.
    """
    if not isinstance(text, str):
        raise TypeError(
            f"define: text must be a string that holds a spec, got {type(text).__name__}; "
            "for a file, pass Path(name).read_text('utf-8')"
        )
    with _lock:
        return _module(_generator().module_source(text))
