"""The package works outside the checkout, however it was installed."""

import shutil
import sys
from pathlib import Path

import pytest
from harness import ROOT, TESTS, execute, joules, regions, report
from planted import write

pytestmark = pytest.mark.install

PROGRAM = """
from mpi4py import MPI
import moneq
from planted import burn, first_package

assert "site-packages" in moneq.__file__
moneq.Initialize(output="run.h5", strict=True)
if MPI.COMM_WORLD.rank == 1:
    with moneq.tag("solve"):
        burn(first_package(), 42)
moneq.Finalize()
"""


def run(*words, **options):
    return execute(list(map(str, words)), timeout=900, **options)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A repository of the files that git sees, and the sdist and the wheel built from it."""
    folder = tmp_path_factory.mktemp("sources")
    repository = folder / "repository"
    listed = run("git", "-C", ROOT, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in listed.stdout.split("\0"):
        if (ROOT / name).is_file():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, repository / name)
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "."], ["commit", "-m", "Copy the tree"]):
        run(*git, *words)
    run(sys.executable, "-m", "build", "--outdir", folder, repository)
    return {
        "wheel": next(folder.glob("*.whl")).as_uri(),
        "sdist": next(folder.glob("*.tar.gz")).as_uri(),
        "git": f"git+file://localhost{repository}",  # Older pips want a host after "name @".
    }


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_an_installed_moneq_measures_an_mpi_job(sources, kind, package):
    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "install", "--no-cache-dir", f"moneq[mpich] @ {sources[kind]}")
    Path("program.py").write_text(PROGRAM)
    run("venv/bin/mpiexec", "-n", 2, "venv/bin/python", "program.py", env={"PYTHONPATH": TESTS})

    assert regions(report()) == joules({"solve": 42})
    assert run("venv/bin/moneq", "report", "run.h5").stdout.startswith("42.00 J")
    (installed,) = Path("venv").glob("lib/*/site-packages/moneq")
    for name in ("py.typed", "_sampler.pyi", "client/_core.pyi", "backends/emon_shim.c"):
        assert (installed / name).exists()

    # An editable install is the harder case, since the agent starts without site.
    shutil.copytree(ROOT / "examples/plugin", "plugin")
    run("venv/bin/pip", "install", *["--editable"] * (kind == "wheel"), "./plugin")
    battery = package.folder.parents[1] / "power_supply/BAT0"
    for file, text in {"status": "Discharging", "power_now": 9000000, "voltage_now": 1}.items():
        write(battery / file, text)
    run(
        "venv/bin/python", "-c", "import moneq; moneq.Initialize(output='run.h5'); moneq.Finalize()"
    )
    assert report()["energy_j"] == joules(9 * report()["duration_s"])
