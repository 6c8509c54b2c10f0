"""`moneq config`, pkg-config and CMake, and the examples that they build."""

import re
import shutil
from pathlib import Path

import pytest
from harness import ROOT, command, execute, regions, report
from toolchains import MPIS, c_compiler, config, find_mpi, needs, on_path

EXAMPLES = ROOT / "examples"
SUFFIXES = {"c": "c", "c++": "cpp", "fortran": "f90"}
SERIAL = {
    "c": "#include <moneq.h>\nint main(void) { return MonEQ_Initialize() || MonEQ_Finalize(); }\n",
    "f90": "use moneq\ncall moneq_initialize()\ncall moneq_finalize()\nend\n",
}


def check_pi(mpi, program):
    result = mpi.run([[program]] * 2, env={"MONEQ_OUTPUT": "run.h5"})
    assert result.stdout.startswith("pi is about 3.14159265\n")
    assert (regions(report(), "calls"), report()["complete"]) == ({"integrate": 2}, True)


def check_serial(program):
    execute([program], env={"MONEQ_OUTPUT": "run.h5"})
    assert report()["complete"]


@pytest.mark.parametrize(
    "language", ["c", *(pytest.param(name, marks=pytest.mark.slow) for name in ("c++", "fortran"))]
)
def test_each_example_builds_as_its_comment_says(language):
    mpi = find_mpi(language=language)
    source = shutil.copy(EXAMPLES / f"pi.{SUFFIXES[language]}", ".")
    (line,) = re.findall(r"mpi(?:cc|cxx|fort) .*", Path(source).read_text())
    assert execute(["sh", "-c", line], env=on_path(mpi)).stderr == ""
    check_pi(mpi, "./pi")


@pytest.mark.slow
@pytest.mark.toolchains
@pytest.mark.parametrize("name", MPIS)
@pytest.mark.parametrize("language", SUFFIXES)
def test_pkg_config_builds_each_example_with_either_mpi(name, language):
    mpi, source = find_mpi(name, language), EXAMPLES / f"pi.{SUFFIXES[language]}"
    needs("pkg-config", "pkgconf")
    compiler = {"c": "mpicc", "c++": "mpicxx", "fortran": "mpifort"}[language]
    module = "$(pkg-config --variable=fortran moneq)" if language == "fortran" else ""
    line = f"{compiler} -O2 {module} {source} $(pkg-config --cflags --libs moneq) -o pi"
    variables = on_path(mpi) | {"PKG_CONFIG_PATH": config("--pkgconfigdir")[0]}
    said = execute(["sh", "-c", line], env=variables).stderr.splitlines()
    # MPICH's mpifort hands its own Fortran options to the C compiler, for any C file.
    assert [line for line in said if "is valid for Fortran but not for C" not in line] == []
    check_pi(mpi, "./pi")


def test_pkg_config_builds_a_program_without_mpi():
    needs("pkg-config", "pkgconf")
    Path("a.c").write_text(SERIAL["c"])
    line = f"{c_compiler()} a.c $(pkg-config --cflags --libs 'moneq-serial >= 0.1')"
    execute(["sh", "-c", line], env={"PKG_CONFIG_PATH": config("--pkgconfigdir")[0]})
    check_serial("./a.out")


def cmake(*definitions):
    words = [
        needs("cmake", "cmake"),
        "-B",
        "build",
        f"-DCMAKE_PREFIX_PATH={config('--cmakedir')[0]}",
    ]
    execute(
        [*words, "-DCMAKE_INSTALL_PREFIX=installed", "-DCMAKE_BUILD_TYPE=Release", *definitions]
    )
    execute(["cmake", "--build", "build", "--target", "install"])


def project(language, source, target):
    lines = Path(EXAMPLES, "CMakeLists.txt").read_text().replace("pi C)", f"pi {language})")
    lines = lines.replace("pi.c", str(source)).replace("moneq::moneq", target)
    again = "find_package(moneq 0.1 REQUIRED)\ninstall(TARGETS pi)\n"
    Path("CMakeLists.txt").write_text(lines + again.replace("pi)", "pi DESTINATION .)"))


@pytest.mark.slow
@pytest.mark.toolchains
@pytest.mark.parametrize("name", MPIS)
@pytest.mark.parametrize(
    ("language", "known_as", "wrapper"),
    [("c", "C", "mpicc"), ("c++", "CXX", "mpicxx"), ("fortran", "Fortran", "mpifort")],
)
def test_cmake_builds_a_project_in_one_language(name, language, known_as, wrapper):
    mpi = find_mpi(name, language)
    project(known_as, EXAMPLES / f"pi.{SUFFIXES[language]}", "moneq::moneq")
    cmake(f"-DMPI_{known_as}_COMPILER={mpi.tool(wrapper)}", "-DCMAKE_C_FLAGS=-Werror")
    check_pi(mpi, "installed/pi")


@pytest.mark.toolchains
@pytest.mark.parametrize(("suffix", "known_as"), [("c", "C"), ("f90", "Fortran")])
def test_cmake_builds_on_a_machine_with_no_mpi(suffix, known_as):
    if suffix == "f90":
        needs("gfortran", "gfortran")
    Path(f"a.{suffix}").write_text(SERIAL[suffix])
    project(known_as, f"a.{suffix}", "moneq::serial")
    cmake("-DCMAKE_DISABLE_FIND_PACKAGE_MPI=ON")
    check_serial("installed/pi")


def test_the_glue_is_compiled_by_mpicc_with_its_arguments():
    mpi = find_mpi()
    glues = [
        command("config", "--libs", env={"MPICC": f"{mpi.tool('mpicc')} {flag}"}).stdout.split()[0]
        for flag in ("", "", "-g")
    ]
    assert glues[0] == glues[1] != glues[2]
    assert all(Path(glue).read_bytes().startswith(b"\x7fELF") for glue in glues)


@pytest.mark.parametrize(
    "cache", ["/proc/cache", pytest.param("{}/with space", marks=pytest.mark.slow)]
)
def test_with_no_usable_cache_the_link_step_compiles_the_glue(cache):
    mpi = find_mpi()
    flags = config("--cflags", "--libs", mpi=mpi, cache=cache.format(Path.cwd()))
    assert flags[1].endswith("moneq_glue.c")
    execute([mpi.tool("mpicc"), "-O2", EXAMPLES / "pi.c", *flags, flags[1]])
    check_pi(mpi, "./a.out")


@pytest.mark.parametrize("mpicc", ["no-such-mpicc", "false", "'unclosed"])
def test_an_mpicc_that_cannot_compile_is_an_error(mpicc):
    result = command("config", "--libs", env={"MPICC": mpicc}, status=1)
    assert (result.stdout, f"MPICC={mpicc} cannot compile" in result.stderr) == ("", True)
    assert "-lmoneq" in command("config", "--libs", "--serial", env={"MPICC": mpicc}).stdout


def test_config_with_no_option_says_which_there_are():
    assert "--cflags" in command("config", "--serial", status=2).stderr
