"""Programs that we did not write give the same results under `moneq run`."""

import re
from pathlib import Path

import pytest
from harness import MONEQ_RUN, joules, report
from toolchains import find_mpi, needs

pytestmark = pytest.mark.toolchains

HPCC_INPUT = Path("/usr/share/doc/hpcc/examples/_hpccinf.txt")
# A small Lennard-Jones liquid. LAMMPS's `shell` plants 75 J in the middle of the run.
LAMMPS_INPUT = """
lattice fcc 0.8
region cube block 0 6 0 6 0 6
create_box 1 cube
create_atoms 1 box
mass 1 1.0
velocity all create 2.0 4711 loop geom
pair_style lj/cut 2.5
pair_coeff 1 1 1.0 1.0
fix move all nve
thermo 25
thermo_modify format float %.15g
run 100
shell sh plant.sh
run 100
write_dump all custom atoms.txt id x y z vx vy vz modify sort id format float %.15g
"""


def run_twice(words, results, **options):
    """Runs a program alone and under `moneq run`, and returns the results, which must be equal.

    Debian builds these programs with Open MPI.
    """
    mpi, found = find_mpi("openmpi"), []
    for before in ([], [*MONEQ_RUN, "-o", "run.h5", "--"]):
        found.append(results(mpi.run([[*before, *words]] * 4, timeout=300, **options)))
    assert found[0] == found[1]
    assert (report()["ranks"], report()["complete"], len(report()["nodes"])) == (4, True, 1)
    return found[0]


def test_lammps_moves_every_atom_to_the_same_place(package):
    plant = f"printf '%-31s\\n' $(($(cat {package.path}) + 75000000)) 1<>{package.path}"
    Path("plant.sh").write_text(plant)

    def results(result):
        thermo = re.findall(r"^ +\d+(?: +-?[\d.]+){5} *$", result.stdout, re.M)
        return thermo, Path("atoms.txt").read_text()

    thermo, atoms = run_twice([needs("lmp", "lammps")], results, input=LAMMPS_INPUT)
    assert (len(thermo), len(atoms.splitlines())) == (10, 9 + 4 * 6**3)
    assert report()["energy_j"] == joules(75)


@pytest.mark.slow
def test_hpcc_passes_with_the_same_residuals(rig):
    program = needs("hpcc", "hpcc")
    if not HPCC_INPUT.exists():
        pytest.skip(f"needs {HPCC_INPUT}")
    rig.chip("power_meter", power1_average=150 * 10**6)
    Path("hpccinf.txt").write_text(
        re.sub(r"^1000( +Ns)", r"300\1", HPCC_INPUT.read_text(), flags=re.M)
    )

    def results(_):
        summary = dict(re.findall(r"^(\w+)=(\S+)$", Path("hpccoutf.txt").read_text(), re.M))
        Path("hpccoutf.txt").unlink()
        exact = r"Success|HPL_(N|\w*norm\w)|PTRANS_residual|MPIRandomAccess_\w*Errors"
        return {name: value for name, value in summary.items() if re.fullmatch(exact, name)}

    summary = run_twice([program], results)
    assert (summary["Success"], summary["HPL_N"], "HPL_RnormI" in summary) == ("1", "300", True)
    assert report()["energy_j"] == joules(150 * report()["duration_s"])
