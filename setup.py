"""Builds the package. Its metadata is in pyproject.toml, and tools/build_kernels.py compiles the kernels."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent / "tools"))
import build_kernels


class BuildKernels(build_ext):
    def run(self) -> None:
        root = build_kernels.ROOT if self.inplace or self.editable_mode else Path(self.build_lib)
        try:
            self.libraries_built = build_kernels.build(Path(self.build_temp), root / "torch_linalg_ext/_lib")
        except build_kernels.BuildError as error:
            sys.exit(f"error: {error}")

    def get_outputs(self) -> list[str]:
        return [str(path) for path in getattr(self, "libraries_built", [])]

    def get_output_mapping(self) -> dict[str, str]:
        return {}


class AnyPythonWheel(bdist_wheel):
    """The libraries use only the stable ABIs of torch and CPython, so one wheel serves every version."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension("torch_linalg_ext._lib", sources=[])],
    cmdclass={"build_ext": BuildKernels, "bdist_wheel": AnyPythonWheel},
)
