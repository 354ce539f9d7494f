"""Specs as people save them, and as they get them wrong."""

import inspect
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codegen.__main__ import main
from codegen.emit_docs import emit_reference
from codegen.emit_python import emit_module
from codegen.parse import parse
from codegen.source import MAX_BYTES, SpecError
from tests.support import ROOT

SPEC = """\
- op : join
  args : (Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b, \
float eps = 1e-5f, int[] axes = {1, 2})
  output : Tensor(out), Tensor(lse)
  infer_meta :
    func : attention.merge
    param : [out_a, lse_a, out_b, lse_b]
  kernel :
    func : {device : cpu, run : math.merge.forward}
    param : [out_a, lse_a, out_b, lse_b]
    data_type : out_a
  doc : Führt zusammen — 合并.
"""
VARIANT = "- op : mine\n  args : (Tensor query, Tensor key, Tensor value{})\n  {}\n"


def parsed(tmp_path, content):
    path = tmp_path / "spec.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return parse(path)


def test_committed_files_are_current():
    assert main(["--check"]) == 0


@pytest.mark.parametrize(
    "saved",
    [
        SPEC.encode("utf-8-sig"),
        SPEC.encode("utf-16"),
        SPEC.replace("\n", "\r\n"),
        SPEC.replace(" : ", ": "),
        SPEC.replace(" = ", "=").replace("(Tensor", "( Tensor").replace("Tensor(", "Tensor ("),
        "# mine\n---\n" + SPEC.replace("join\n", "join  # a comment\n\n").rstrip(),
        SPEC.replace("\n", "  \n"),
    ],
    ids=["bom", "utf-16", "crlf", "tight colons", "spacing", "comments", "trailing spaces"],
)
def test_ways_of_saving_give_the_same_ops(tmp_path, saved):
    assert parsed(tmp_path, saved) == parsed(tmp_path, SPEC)


def test_generated_function_is_typed_and_documented(generate):
    join = generate(SPEC).join
    parameters = inspect.signature(join).parameters
    assert (parameters["eps"].default, parameters["axes"].default) == (1e-5, (1, 2))
    assert (parameters["eps"].annotation, join.__name__) == ("float", "join")
    assert join.__doc__ == "Führt zusammen — 合并."


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("  output", "  ouptut", 3, "unknown key 'ouptut'; did you mean 'output'"),
        ("  doc", "  output : Tensor\n  doc", 11, "duplicate key 'output'"),
        ("    data_type", "\tdata_type", 10, "tab"),
        ("float eps", "flaot eps", 2, "unknown type 'flaot'; did you mean 'float'"),
        ("attention.merge", "attention.merged", 5, "unknown function 'merged'"),
        ("math.merge.forward", "nowhere.forward", 8, "missing function"),
        ("= 1e-5f", "= tiny", 2, "cannot default to tiny"),
        ("Tensor lse_b,", "Tensor lse_a,", 2, "duplicate argument"),
        ("float eps", "float lambda", 2, "cannot be a name"),
        (" = {1, 2}", "", 2, "needs a default"),
        ("data_type : out_a", "data_type : eps", 10, "unknown tensor 'eps'"),
        ("device : cpu", "device : gpu", 8, "unknown device"),
        ("  output : Tensor(out), Tensor(lse)\n", "", 1, "missing key 'output'"),
        ("  doc", "  backward : join_grad\n  doc", 11, "backward_op : join_grad"),
        ("  doc", "  samples : [{out_c : [1]}]\n  doc", 11, "unknown key 'out_c'"),
        ("Führt", "Note: führt", 11, "quote a value"),
        ("Führt zusammen — 合并.", r'"\U00110000"', 11, "escapes end at"),
        ("Führt zusammen — 合并.", r'"\UFFFFFFFF"', 11, "escapes end at"),
        ("device : cpu", "max_head_size : 0x" + "f" * 4000 + ", device : cpu", 8, "cannot read"),
        ("- op : join", "- op : join\n- op : join", 2, "duplicate entry"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_fault_gives_file_line_and_cause(tmp_path, old, new, line, cause):
    with pytest.raises(SpecError, match=rf"spec\.yaml:{line}: .*{re.escape(cause)}"):
        parsed(tmp_path, SPEC.replace(old, new))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "list of entries"),
        (SPEC.replace("— 合并", "").encode("cp1252"), "11: .*UTF-8"),
        ("#" * (MAX_BYTES + 1), "larger than"),
        ("[" * 100_000, "nested more than"),
        ("- &a [*a]", "alias"),
        (
            "- &a0 [x]\n" + "".join(f"- &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)),
            "aliases",
        ),
        (
            "- &a0 [x]\n" + "".join(f"- &a{n + 1} [*a{n}]\n" for n in range(2000)),
            "nested more than",
        ),
    ],
    ids=["empty", "cp1252", "large", "deep", "cycle", "alias bomb", "alias chain"],
)
def test_input_past_a_limit_is_refused(tmp_path, content, cause):
    with pytest.raises(SpecError, match=cause):
        parsed(tmp_path, content)


@pytest.mark.parametrize(
    ("args", "line", "cause"),
    [
        ("", "score : __import__('os').getcwd()", "not allowed"),
        ("", "score : score.real", "not allowed"),
        ("", "score : open(1)", "unknown function 'open'"),
        ("", "score : scroe", "did you mean 'score'"),
        ("", "score : score +", "syntax"),
        ("", "score : ((((9**64)**64)**64)**64)", "2\\*\\*62"),
        ("", "score : ((score**64)**64)**64", "terms"),
        ("", "score : " + "abs(" * 30 + "score" + ")" * 30, "nested"),
        ("", "keep : i - j", "expected a condition"),
        (", Tensor t", "score : t[score]", "must be an integer"),
        (", Tensor t", "score : t[i] + t[i, j]", "different numbers"),
        (", Tensor t", "score : score + t", "indexed"),
        (", float unused", "score : score * 2", "no expression uses"),
        (", int causal", "score : score * 2", "must be of type bool"),
        (", int h", "score : score * h", "rename"),
    ],
)
def test_bad_expressions_are_refused(tmp_path, args, line, cause):
    with pytest.raises(SpecError, match=rf"spec\.yaml:[23]: .*{cause}"):
        parsed(tmp_path, VARIANT.format(args, line))


def test_check_and_a_bad_spec_leave_the_output_alone(tmp_path, capsys):
    spec, out = tmp_path / "spec.yaml", tmp_path / "spec.py"
    spec.write_text(SPEC, "utf-8")
    assert (main([str(spec), "--check"]), out.exists()) == (1, False)
    assert (main([str(spec)]), main([str(spec), "--check"])) == (0, 0)
    before = out.read_bytes()
    spec.write_text(SPEC.replace("1e-5f", "2"), "utf-8")
    assert main([str(spec), "--check"]) == 1
    spec.write_text(SPEC.replace("float", "flaot"), "utf-8")
    assert main([str(spec)]) == 1
    assert out.read_bytes() == before
    assert f"{spec}:2: " in capsys.readouterr().err


def test_a_file_that_is_not_generated_is_never_overwritten(tmp_path):
    spec, mine = tmp_path / "spec.yaml", tmp_path / "spec.py"
    spec.write_text(SPEC, "utf-8")
    mine.write_text("work = 'mine'\n")
    assert (main([str(spec)]), main([str(spec), "--out", str(spec)])) == (1, 1)
    assert (mine.read_text(), spec.read_text("utf-8")) == ("work = 'mine'\n", SPEC)


def quoted(text):
    return '"' + "".join(f"\\U{ord(character):08x}" for character in text) + '"'


AWKWARD = st.lists(
    st.sampled_from(
        ['"""', "'", '"', "\\", "\\n", "\n", "\r", "\0", ",", ")", "{", "<b>", "```", "é"]
    )
    | st.text(max_size=2)
).map("".join)


@settings(max_examples=100)
@given(doc=AWKWARD, default=AWKWARD)
def test_docs_and_defaults_stay_text(tmp_path_factory, doc, default):
    args = SPEC.splitlines()[1].partition(" : ")[2]
    spec = SPEC.replace(args, quoted(f"{args[:-1]}, str note = {default!r})"))
    ops = parsed(
        tmp_path_factory.mktemp("text"), spec.replace("Führt zusammen — 合并.", quoted(f"a{doc}z"))
    )
    names = {"__name__": "text"}
    exec(emit_module(ops, "spec.yaml"), names)
    assert inspect.signature(names["join"]).parameters["note"].default == default
    assert names["join"].__doc__.split() == f"a{doc}z".split()
    lines = emit_reference(ops, "spec.yaml").split("\n")
    fences = [number for number, line in enumerate(lines) if re.match(r" {0,3}```", line)]
    assert len(fences) == 2
    assert "<b>" not in re.sub("`[^`]*`", "", "\n".join(lines[fences[1] + 1 :]).replace("\\`", ""))


SOURCES = [SPEC.encode(), *(path.read_bytes() for path in sorted(ROOT.glob("examples/**/*.yaml")))]
EDITS = st.tuples(
    st.floats(0, 1),
    st.integers(0, 12),
    st.sampled_from(
        [b"", *(bytes([c]) for c in b"\t\n:,()[]{}*&!|>'\"#-=0\xff"), b"!!int ", b"None", b"<< : "]
    ),
)


@settings(max_examples=400)
@given(source=st.sampled_from(SOURCES), edits=st.lists(EDITS, min_size=1, max_size=3))
def test_any_edit_gives_valid_code_or_a_located_error(tmp_path_factory, source, edits):
    for place, removed, inserted in edits:
        at = int(place * len(source))
        source = source[:at] + inserted + source[at + removed :]
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "examples/outside_package")
        try:
            ops = parsed(tmp_path_factory.getbasetemp(), source)
        except SpecError as error:
            assert re.search(r"spec\.yaml:\d+: \S", str(error))
            return
    names = {"__name__": "edited"}
    exec(emit_module(ops, "spec.yaml"), names)
    assert [names[op.name].op.name for op in ops] == [op.name for op in ops]
