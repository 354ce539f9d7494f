import importlib.util
import itertools
import sys

import pytest

from codegen.__main__ import main
from framework.base import registry

_numbers = itertools.count()


@pytest.fixture
def generate(tmp_path, monkeypatch):
    """Turns a spec's text or bytes into an imported module."""
    monkeypatch.setattr(registry, "OPS", dict(registry.OPS))

    def generate(spec):
        name = f"generated_{next(_numbers)}"
        source, out = tmp_path / "spec.yaml", tmp_path / f"{name}.py"
        source.write_bytes(spec.encode() if isinstance(spec, str) else spec)
        assert main([str(source), "--out", str(out), "--docs", str(tmp_path / "ops.md")]) == 0
        loader = importlib.util.spec_from_file_location(name, out)
        module = importlib.util.module_from_spec(loader)
        loader.loader.exec_module(module)
        return module

    return generate


@pytest.fixture
def beside(tmp_path, monkeypatch):
    """Saves a module beside the spec, where calls can import it too."""
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def beside(name, source):
        (tmp_path / f"{name}.py").write_text(source, "utf-8")
        importlib.invalidate_caches()
        names.append(name)

    yield beside
    for name in names:
        sys.modules.pop(name, None)
    registry.resolve.cache_clear()
