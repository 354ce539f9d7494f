"""`framework.define`, with text as people paste it."""

import inspect
import pickle
import textwrap

import numpy as np
import pytest

import framework
from tests.support import python, qkv

SPEC = """\
- op : banded
  args : (Tensor query, Tensor key, Tensor value,
          int reach = 2)
  keep :
  - abs(i - j) <= reach
  doc : |
    A band.

- op : other
  args : (Tensor query, Tensor key, Tensor value)
  keep : j <= i
"""
INDENTED = textwrap.indent(SPEC, " " * 8)
INPUTS = qkv(1, 9, 9, 2, 2, 8)


@pytest.fixture(autouse=True)
def _math_backend():
    with framework.sdpa_kernel("math"):
        yield


@pytest.mark.parametrize(
    "text",
    [
        f"\n{INDENTED}    ",
        INDENTED,
        INDENTED.lstrip(),
        f" {INDENTED.lstrip()}",
        f"\n# a comment\n{INDENTED}",
        "\n" + textwrap.indent(SPEC, "\t\t") + "\t",
        f"\n{INDENTED}".replace("\n", "\r\n"),
        SPEC.replace("\n", "\r"),
        SPEC.replace("\n", "\t\n"),
        f"\ufeff{SPEC}",
        f"\n\ufeff{INDENTED}",
        SPEC.replace("  ", "\xa0 "),
    ],
    ids=repr,
)
def test_pasted_text_means_the_same(text):
    assert framework.define(text) is framework.define(SPEC)


def test_one_entry_may_begin_beside_the_quotes():
    op = framework.define("""- op : banded
        args : (Tensor query, Tensor key, Tensor value)
        keep :
        - abs(i - j) <= 2""").banded
    assert np.allclose(op(**INPUTS), framework.attention(**INPUTS, window=2), atol=1e-6)
    assert list(inspect.signature(op).parameters) == ["query", "key", "value"]
    assert pickle.loads(pickle.dumps(op)) is op


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"\n{INDENTED}".replace("<= reach", "<= raech"), r":6: .*'reach'\?\n +- abs.* <= raech$"),
        (SPEC.replace("  doc", "\tdoc"), ":6: found a tab"),
        (SPEC.replace("j <= i", "j \u2264 i"), ":11: .*invalid character"),
        (SPEC.replace("A band", "\ud800"), ":7: .*UTF-8"),
        (f"```yaml\n{SPEC}```", ":1: .*'`'"),
        ("my_ops.yaml", ":1: a spec is a list of entries"),
        ("", ":1: a spec is a list of entries"),
    ],
    ids=range(7),
)
def test_a_fault_gives_its_line(text, message):
    with pytest.raises(ValueError, match=f"^<spec>{message}"):
        framework.define(text)


def test_a_path_is_not_text(tmp_path):
    with pytest.raises(TypeError, match="read_text"):
        framework.define(tmp_path)


def test_a_name_may_be_defined_again_under_torch_compile():
    torch = pytest.importorskip("torch")
    tensors, ops = [torch.from_numpy(x) for x in INPUTS.values()], {}
    compiled = torch.compile(lambda *x: ops["now"](*x), fullgraph=True, backend="aot_eager")
    for extra in (0, 3, 0):
        ops["now"] = framework.define(SPEC.replace("<= reach", f"<= reach + {extra}")).banded
        expected = framework.attention(*tensors, window=2 + extra)
        torch.testing.assert_close(ops["now"](*tensors), expected)
        torch.testing.assert_close(compiled(*tensors), expected)


def test_it_writes_nothing_and_ignores_a_module_called_codegen(tmp_path):
    (tmp_path / "codegen.py").write_text("raise SystemExit(1)", "utf-8")
    done = python(
        "-c", f"import framework; print(framework.define({SPEC!r}).__all__)", cwd=tmp_path
    )
    assert done.stdout.strip() == "['banded', 'other']"
    assert [path.name for path in tmp_path.iterdir()] == ["codegen.py"]
