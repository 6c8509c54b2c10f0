"""Where a run's file goes, and what happens to a file that is in its way."""

import os
from pathlib import Path

import pytest
from harness import as_ordinary_user, joules, measuring, program, report, slow_cases
from planted import burn

import moneq


@pytest.mark.parametrize(
    "output", ["absent/run.h5", *slow_cases("absent/", "/proc/run.h5", "/dev/null")]
)
def test_an_output_that_cannot_be_written_is_reported_at_initialize(package, capfd, output):
    with pytest.raises(moneq.Error, match=r"cannot write to .* that you can write to\.$"):
        moneq.Initialize(output=output, strict=True)
    with measuring(output=output) as run:
        warning = capfd.readouterr().err
        burn(package, 5)
    (fallback,) = os.listdir()
    assert all(text in warning for text in (output, "MONEQ_OUTPUT", fallback))
    assert run["energy_j"] == joules(5)


@pytest.mark.slow
def test_with_a_read_only_working_folder_the_run_goes_to_the_temporary_one(package, tmp_path):
    result = program(
        "os.chmod('.', 0o555); moneq.Initialize(); print(moneq.Finalize()); os.chmod('.', 0o755)",
        env={"TMPDIR": tmp_path},
        preexec_fn=as_ordinary_user,
    )
    assert "cannot write to the working folder (permission denied)" in result.stderr
    assert Path(result.stdout.strip()).parent == tmp_path


@pytest.mark.slow
def test_a_working_folder_that_is_gone_does_not_stop_the_run(package, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    os.rmdir(os.getcwd())
    with measuring() as run:
        burn(package, 5)
    assert run["energy_j"] == joules(5)


def test_earlier_files_move_to_numbered_names_at_initialize(package):
    for energy in (1, 2, 3):
        with measuring(output=Path("run.h5")):
            assert not Path("run.h5").exists()
            burn(package, energy)
    totals = [report(name)["energy_j"] for name in ("run.1.h5", "run.2.h5", "run.h5")]
    assert totals == joules([1, 2, 3])


def test_a_file_that_appears_during_the_run_is_not_overwritten(package):
    moneq.Initialize(output="run.h5")
    Path("run.h5").write_text("another job's")
    os.chdir("..")
    assert moneq.Finalize() == os.path.abspath("work/run.1.h5")
    assert Path("work/run.h5").read_text() == "another job's"


def test_the_default_name_has_the_program_and_the_job(package):
    Path("results").mkdir()
    job = {"SLURM_JOB_ID": 1234, "SLURM_STEP_ID": 2, "MONEQ_OUTPUT": "results"}
    program("moneq.Initialize(); moneq.Finalize()", env=job)
    assert os.listdir("results") == ["moneq-program-1234.2.h5"]
