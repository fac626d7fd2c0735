"""Compiles every Cython module of the package; the rest of the configuration is in pyproject.toml."""

import os
import shutil
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_py import build_py

JOBS = len(os.sched_getaffinity(0))


class FreshBuildPy(build_py):
    """Empties the staging folder first, since a stale one would ship files that were deleted."""

    def run(self) -> None:
        if not self.editable_mode:
            shutil.rmtree(Path(self.build_lib, "cudnn_cy"), ignore_errors=True)
        super().run()


def extensions() -> list[Extension]:
    # os.walk, because pathlib does not follow the link from cudnn_cy/bindings to generated/.
    sources = [
        Path(folder, name)
        for folder, _, names in os.walk("cudnn_cy", followlinks=True)
        for name in names
        if name.endswith(".pyx")
    ]
    sources.sort(key=lambda path: -path.stat().st_size)  # the longest compilations start first
    return [
        Extension(
            ".".join(path.with_suffix("").parts),
            [str(path)],
            extra_compile_args=["-O2", "-g0", *os.environ.get("CUDNN_CY_CFLAGS", "").split()],
            libraries=["dl"],
        )
        for path in sources
    ]


if __name__ == "__main__":
    setup(
        ext_modules=cythonize(
            extensions(),
            build_dir="build/cython",
            nthreads=JOBS,
            compiler_directives={
                "language_level": 3,
                "binding": True,
                "annotation_typing": False,
                "auto_pickle": False,
            },
        ),
        cmdclass={"build_py": FreshBuildPy},
        options={"build_ext": {"parallel": JOBS}},
    )
