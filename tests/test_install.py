"""The built package and its examples, in new environments with only what they name."""

import os
import re
import shutil
import socket
import subprocess
import sys
import tomllib
import zipfile
from itertools import chain

import pytest
from packaging.requirements import Requirement

from tests.distributed.launch import loopback_environment
from tests.support import ROOT
from tests.test_docs import BLOCK

ATTEND = """
import numpy as np, framework
from framework.testing import assert_close
q = np.random.default_rng(0).standard_normal((1, 70, 2, 16), np.float32)
attend = framework.scaled_dot_product_attention
assert_close(attend(q, q, q, backend='flash'), attend(q, q, q, backend='math'), 2e-5)
print(framework.__file__)
"""
OUTSIDE = """
from linear_attention.ops import linear_attention
from prefix_lm import prefix_lm_attention
from framework.testing import opcheck
print(opcheck(linear_attention) > 0, opcheck(prefix_lm_attention, dtypes=['float32']) > 0)
"""


TENSORS = """
import numpy as np, torch, transformers, paddle, framework
from framework.testing import assert_close
q = np.random.default_rng(0).standard_normal((1, 70, 2, 16), np.float32)
with framework.sdpa_kernel('math'):
    out, pullback = framework.vjp(framework.attention, q, q, q)
for x in (torch.tensor(q, requires_grad=True), paddle.to_tensor(q, stop_gradient=False)):
    found = framework.attention(x, x, x)
    found.sum().backward()
    assert_close(found.detach().numpy(), out, 2e-5)
    assert_close(x.grad.numpy(), sum(pullback(np.ones_like(out)).values()), 4e-5)
    cache, rows = 0 * x.detach(), x.detach()
    framework.write_kv_cache(cache, 1 * cache, rows, rows, [[0]], [70])
    assert (cache.numpy() == q).all()

framework.register_with_transformers()
config = transformers.MistralConfig(
    vocab_size=9, hidden_size=32, intermediate_size=8, num_hidden_layers=1, sliding_window=4,
    num_attention_heads=2, num_key_value_heads=1,
)
model, results = transformers.AutoModel.from_config(config).requires_grad_(False), []
for name in ('framework', 'eager'):
    model.set_attn_implementation(name)
    results.append(model(torch.arange(9)[None])[0].numpy())
assert_close(*results, 2e-5)
"""
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip_install(python, *requirements, cwd):
    pip = sys.executable, "-m", "pip", "--python", python
    run(*pip, "install", "--no-compile", *requirements, cwd=cwd)


def install(folder, *requirements):
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=folder)
    python = folder / "env/bin/python"
    pip_install(python, *requirements, cwd=folder)
    assert str(folder / "env") in run(python, "-c", ATTEND, cwd=folder)
    return python


def extras_named_by(example):
    return re.findall(r'pip install "\.\[(\w+)\]"', example.read_text())


def oldest(*extras):
    """Pins of the lowest versions that the package allows."""
    optional = (line for extra in extras for line in PROJECT["optional-dependencies"][extra])
    pins = []
    for requirement in map(Requirement, (*PROJECT["dependencies"], *optional)):
        (lowest,) = (bound.version for bound in requirement.specifier if bound.operator == ">=")
        pins.append(f"{requirement.name}=={lowest}")
    return pins


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def assert_generates(python, source):
    example, question = source / "examples/generate.py", "What is the capital of France?"
    assert extras_named_by(example) == ["examples"]
    printed = run(python, example, question, "--tokens", 8, cwd=source.parent)
    assert "The capital of France is Paris" in printed


@pytest.fixture
def source(tmp_path):
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)


def test_a_wheel_from_the_sdist_serves_outside_ops(source, tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", source, cwd=tmp_path)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"framework"}
    cuda = {str(path.relative_to(source)) for path in source.glob("framework/**/*.cu*")}
    assert cuda
    assert (
        cuda | {"framework/ops.yaml", "framework/py.typed", "framework/codegen/parse.py"} <= names
    )

    python, work = install(tmp_path, wheel), tmp_path / "work"
    shutil.copytree(source / "examples/outside_package", work)
    shutil.copy(source / "examples/variants/prefix_lm.yaml", work)
    shutil.rmtree(source)
    for spec in ("linear_attention/ops", "prefix_lm"):
        run(python, "-m", "framework.codegen", f"{spec}.yaml", "--out", f"{spec}.py", cwd=work)
    assert run(python, "-c", OUTSIDE, cwd=work) == "True True\n"
    assert "sparse_attention" in run(python, "-m", "framework", cwd=work)


def test_a_git_url_installs_and_runs_the_readme_and_examples(source, tmp_path):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for step in (("init",), ("add", "."), (*identity, "commit", "-m", "Snapshot")):
        run("git", *step, cwd=source)
    python = install(tmp_path, f"git+{source.as_uri()}")
    assert "--check" in run(python, "-m", "framework.codegen", "--help", cwd=tmp_path)

    readme = BLOCK.finditer((source / "README.md").read_text("utf-8"))
    (code,) = (block["code"] for block in readme if block["language"] == "python")
    run(python, "-c", code, cwd=tmp_path)
    plain = [path for path in sorted(source.glob("examples/*.py")) if not extras_named_by(path)]
    demo, serving, training = (run(python, path, cwd=tmp_path) for path in plain)
    assert "runs flash" in demo
    assert serving.count("int8's error") == 3
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", training)]
    assert losses[-1] < losses[0] / 5

    pip_install(python, ".[examples]", cwd=source)
    assert_generates(python, source)


def test_the_oldest_versions_that_the_package_allows(source, tmp_path, monkeypatch):
    monkeypatch.setenv("FRAMEWORK_CACHE_DIR", str(tmp_path / "cache"))  # so that Numba is used
    python = install(tmp_path, f"{source}[torch]", *oldest("torch"))
    spec = source / "examples/variants/relative_bias.yaml"
    run(python, "-m", "framework.codegen", spec, "--out", "generated.py", cwd=tmp_path)
    run(python, "-c", "import generated", cwd=tmp_path)

    ring = source / "examples/ring_attention.py"
    assert extras_named_by(ring) == ["torch"]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback_environment()["GLOO_SOCKET_IFNAME"])
    launcher = "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"
    printed = run(python, *launcher, "--master-port", free_port(), ring, cwd=tmp_path)
    assert printed.count("on 2 ranks") == 2

    pip_install(python, *oldest("transformers", "paddle", "examples"), cwd=tmp_path)
    run(python, "-c", TENSORS, cwd=tmp_path)
    assert_generates(python, source)


def test_packages_whose_private_parts_we_use_have_upper_bounds():
    lines = [*PROJECT["dependencies"], *chain(*PROJECT["optional-dependencies"].values())]
    unbounded = {Requirement(line).name for line in lines if "<" not in line}
    assert unbounded == {"ml_dtypes", "platformdirs", "pyyaml"}
