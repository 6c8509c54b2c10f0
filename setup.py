"""Builds the two compiled modules. Everything else is in pyproject.toml."""

from glob import glob

from Cython.Build import cythonize
from setuptools import Extension, setup

HEADERS = sorted(glob("include/*.h") + glob("native/*.h"))


def extension(name: str, sources: list[str], parts: list[str]) -> Extension:
    return Extension(
        name,
        sources,
        include_dirs=["include", "native"],
        depends=HEADERS + parts,
        libraries=["rt", "pthread", "dl", "m"],
        # CFLAGS replaces Python's own flags in newer setuptools, and with them -O.
        extra_compile_args=["-std=gnu11", "-O2", "-fwrapv"],
    )


setup(
    ext_modules=cythonize(
        [
            extension(
                "moneq._sampler",
                ["moneq/_sampler.pyx"],
                sorted(glob("moneq/_sampler_parts/*.pxi")),
            ),
            extension(
                "moneq.client._core",
                ["moneq/client/_core.pyx", "native/tags.c", "native/spawn.c", "native/card.c"],
                [],
            ),
        ],
        build_dir="build/cython",
        compiler_directives={"language_level": 3, "cdivision": True, "auto_pickle": False},
    )
)
