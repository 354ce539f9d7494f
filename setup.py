"""Builds one top-level package, `framework`, with the generator and the spec inside it."""

from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py


class BuildWithSpec(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            self.copy_file("ops.yaml", str(Path(self.build_lib, "framework", "ops.yaml")))


setup(
    packages=[*find_packages(include=["framework", "framework.*"]), "framework.codegen"],
    package_dir={"framework.codegen": "codegen", "framework": "framework"},
    package_data={"": ["py.typed", "*.cu", "*.cuh", "common/*.cuh"]},
    cmdclass={"build_py": BuildWithSpec},
)
