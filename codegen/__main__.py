"""The command line."""

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .emit_docs import emit_reference
from .emit_python import emit_module
from .parse import parse
from .source import SpecError


def _write_all(files: dict[Path, bytes]) -> None:
    """Draft every file before replacing any, so that a failure leaves the old ones whole."""
    with contextlib.ExitStack() as stack:
        drafts = {}
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir=path.parent))
            drafts[path] = Path(folder, path.name)
            drafts[path].write_bytes(content)
        for path, draft in drafts.items():
            draft.replace(path)


def _refuse_to_overwrite(path: Path) -> None:
    if path.is_dir():
        raise SpecError(f"{path}: is a folder; name a file")
    if path.exists() and (start := path.read_bytes()[:80]) and b"Generated from " not in start:
        raise SpecError(f"{path}: exists and is not generated; choose another name or remove it")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog=f"python -m {__package__}",
        description="Generate an importable module, and a reference page, from an op spec. "
        "With no spec, in a checkout, regenerate the library's own.",
    )
    parser.add_argument("spec", nargs="?", type=Path, help="the YAML file")
    parser.add_argument("--out", type=Path, help="the module to write (default: beside the spec)")
    parser.add_argument("--docs", type=Path, help="a Markdown reference page to write")
    parser.add_argument("--check", action="store_true", help="write nothing; fail if stale")
    options = parser.parse_args(argv)
    spec, out, docs = options.spec, options.out, options.docs
    if spec is None:
        if __package__ != "codegen":
            parser.error("name a spec file")
        root = Path(__file__).resolve().parent.parent
        spec, out, docs = (
            root / "ops.yaml",
            out or root / "framework/ops.py",
            docs or root / "docs/ops.md",
        )

    try:
        ops = parse(spec)
        texts = {out or spec.with_suffix(".py"): emit_module(ops, spec.name)}
        if docs is not None:
            texts[docs] = emit_reference(ops, spec.name)
        files = {path: text.encode(errors="backslashreplace") for path, text in texts.items()}
        stale = {
            path: content
            for path, content in files.items()
            if not path.is_file() or path.read_bytes().replace(b"\r\n", b"\n") != content
        }
        if options.check and stale:
            raise SpecError("\n".join(f"{path}: stale; run {parser.prog}" for path in stale))
        for path in stale:
            _refuse_to_overwrite(path)
        _write_all(stale)
    except (SpecError, OSError) as error:
        print(error, file=sys.stderr)
        return 1
    for path in files:
        print(f"{'wrote' if path in stale else 'up to date:'} {path}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
