"""The built package, used from outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support import ROOT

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


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(folder, requirement):
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=folder)
    python = folder / "env/bin/python"
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-compile",
        requirement,
        cwd=folder,
    )
    assert str(folder / "env") in run(python, "-c", ATTEND, cwd=folder)
    return python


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


def test_a_git_url_installs(source, tmp_path):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for step in (("init",), ("add", "."), (*identity, "commit", "-m", "Snapshot")):
        run("git", *step, cwd=source)
    python = install(tmp_path, f"git+{source.as_uri()}")
    assert "--check" in run(python, "-m", "framework.codegen", "--help", cwd=tmp_path)
