"""What can be checked of the GPU loads with CUDA's toolkit and no GPU."""

import ctypes
import os
import shutil
from pathlib import Path

import pytest
from cuda_load import MULTIPROCESSOR_COUNT, PROTOTYPES, PTX, parameter_types
from harness import execute

HEADER = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include/cuda.h")


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs ptxas, from CUDA's toolkit")
@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_the_kernels_compile_and_keep_their_numbers_in_registers(architecture):
    options = ["--warning-as-error", "--warn-on-spills", "--gpu-name", architecture]
    execute(["ptxas", *options, PTX, "-o", "kernels.cubin"])


@pytest.mark.skipif(not HEADER.exists(), reason="needs cuda.h, from CUDA's toolkit")
def test_the_drivers_functions_are_called_as_its_header_declares_them():
    facts = [f"CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT == {MULTIPROCESSOR_COUNT}"]
    for function, parameters in PROTOTYPES.items():
        declared = f"CUresult({parameters or 'void'})"
        facts.append(f"__builtin_types_compatible_p(__typeof__({function}), {declared})")
        for name, ctype in parameter_types(function):
            facts.append(f"sizeof({name}) == {ctypes.sizeof(ctype)}")
    source = "".join(f'_Static_assert({fact}, "{fact}");\n' for fact in facts)
    execute(["cc", "-fsyntax-only", "-include", HEADER, "-x", "c", "-"], input=source)
