"""Jobs on a real Slurm, as docs/guide/batch-jobs.md describes them."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from docs_pages import commands
from harness import ROOT, SUPPORT, TESTS, execute, joules, regions, report
from planted import Node
from toolchains import find_mpi, needs, on_path

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("package")]


def on_slurm(script):
    """Runs a shell script beside a Slurm of its own, and returns the result."""
    if os.geteuid():
        pytest.skip("needs root, for namespaces")
    for program, package in {"slurmd": "slurmd", "srun": "slurm-client", "ip": "iproute2"}.items():
        needs(program, package)
    Path("script.sh").write_text(script)
    private = ["unshare", "-n", "-u", "-p", "-f", "--kill-child", "--mount-proc"]
    variables = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": SUPPORT,
    }
    return execute(
        [*private, "sh", TESTS / "system/slurm/one_node_slurm.sh", "script.sh"],
        env=variables,
        timeout=200,
    )


def test_srun_starts_tagged_programs_and_moneq_run(builds):
    steps = builds.steps(find_mpi("mpich"))
    work = "start=a barrier 1:burn={} barrier end=a"
    Path("plain.py").write_text(
        "import os, moneq\nfrom planted import *\nmoneq.Initialize()\n"
        "if os.environ['SLURM_PROCID'] == '1':\n"
        "    with moneq.tag('a'): burn(first_package(), 30)\nmoneq.Finalize()\n"
    )
    Path("job.sh").write_text(
        f"""srun {steps} mpi_init init {work.format(10)} finalize mpi_finalize
        srun moneq run -- {steps} mpi_init {work.format(20)} mpi_finalize
        srun --mpi=none python plain.py
        srun moneq run -- sh -c 'exit 7' || echo "status $?"
        """
    )
    assert "status 7" in on_slurm("salloc -n 3 sh -e job.sh").stdout
    for step, energy_j in {"steps-1.0": 10, "steps-1.1": 20, "plain-1.2": 30}.items():
        summary = report(f"moneq-{step}.h5")
        assert (regions(summary), summary["ranks"]) == (joules({"a": energy_j}), 3)
        assert (summary["complete"], len(summary["nodes"])) == (True, 1)
    assert report("moneq-sh-1.3.h5")["complete"]


def test_the_batch_script_in_the_docs(builds):
    (script,) = commands("#!/bin/bash")
    Path("job.sh").write_text(script)
    Path("solver").write_text(f"#!/bin/sh\nexec {builds.steps()} init finalize\n")
    Path("solver").chmod(0o755)
    shutil.copy("solver", "mesher")
    on_slurm("sbatch --wait --nodes=1 --ntasks-per-node=2 job.sh")
    assert [report(path)["ranks"] for path in Path().glob("energy/*.h5")] == [2, 2]
    assert "on 1 node, 2 ranks" in Path("slurm-1.out").read_text()


def test_every_srun_command_in_the_docs(builds):
    Path("app").write_text(f"#!/bin/sh\nexec {builds.steps()} init finalize\n")
    Path("app").chmod(0o755)
    Path("job.sh").write_text("\n".join(["export MONEQ_OUTPUT=run.h5", *commands("srun")]))
    assert "powercap/package-0" in on_slurm("salloc -n 2 sh -e job.sh").stdout
    assert (report()["ranks"], report()["complete"]) == (2, True)


def test_a_fortran_program_that_is_built_as_its_comment_says():
    mpi, source = find_mpi("mpich", "fortran"), ROOT / "examples/pi.f90"
    (line,) = re.findall(r"mpifort .*", source.read_text())
    shutil.copy(source, ".")
    execute(["sh", "-c", line], env=on_path(mpi))
    assert "pi is about 3.14159265" in on_slurm("srun -n 2 ./pi").stdout
    assert regions(report("moneq-pi-1.0.h5"), "calls") == {"integrate": 2}


def endless_job(builds, *options):
    """Returns the script that submits a tagged program and `moneq run`, which burn and sleep."""
    steps = builds.steps(find_mpi("mpich"))
    for name in ("tagged", "wrapped"):
        Node(name).zone("intel-rapl:0", "package-0")
    work = "start=a barrier 1:burn={} barrier 0:touch={}.ready sleep=300000"
    srun = "MONEQ_SYSROOT={0} MONEQ_OUTPUT={0}.h5 srun --overlap -n 2"
    Path("job.sh").write_text(
        f"""#!/bin/sh
        {srun.format("tagged")} {steps} mpi_init init {work.format(10, "tagged")} &
        {srun.format("wrapped")} moneq run -- {steps} mpi_init {work.format(20, "wrapped")}
        """
    )
    return f"""sbatch -n 4 {" ".join(options)} job.sh
        until [ -e tagged.ready ] && [ -e wrapped.ready ]; do sleep 0.1; done
        """


AWAIT_AND_RECOVER = """
while [ -n "$(squeue -h)" ]; do sleep 0.2; done
scontrol show job 1
moneq recover .
"""


def check_both_runs(spool):
    for name, energy_j in {"tagged": 10, "wrapped": 20}.items():
        summary = report(f"{name}.h5")
        assert (regions(summary), summary["complete"]) == (joules({"a": energy_j}), False)
        assert regions(summary, "left_open") == {"a": True}
    assert (list(spool.iterdir()), list(Path().glob("*.parts"))) == ([], [])


def test_scancel(builds, spool):
    result = on_slurm(f"{endless_job(builds)}scancel 1{AWAIT_AND_RECOVER}")
    assert "JobState=CANCELLED" in result.stdout
    check_both_runs(spool)


def test_a_job_that_reaches_its_time_limit(builds, spool):
    result = on_slurm(endless_job(builds, "--time=1") + AWAIT_AND_RECOVER)
    assert "JobState=TIMEOUT" in result.stdout
    check_both_runs(spool)
    assert report("tagged.h5")["duration_s"] > 50
