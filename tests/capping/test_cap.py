"""`moneq cap` sets limits for one command, and always puts them back."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from fake_gpus import amd_in_library, mi250x_cards, nvidia, uuid
from harness import as_ordinary_user, command, execute, measuring, slow_cases
from planted import count_reads, set_text, wait_until, write

CAP = [sys.executable, "-m", "moneq", "cap"]
SET_LIMIT = "nvmlDeviceSetPowerManagementLimit"
BOTH = ("--cpu", "150", "--gpu", "250W", "--")
BEFORE, DURING = ["205000000"] * 2 + ["400000"] * 2, ["150000000"] * 2 + ["250000"] * 2


def zone(node, folder, name, watts, highest):
    """Its long-term limit is not the first."""
    path = node.zone(folder, name).folder
    write(path / "enabled", 1)
    for index, (term, limit) in enumerate({"short_term": 999, "long_term": watts}.items()):
        write(path / f"constraint_{index}_name", term)
        write(path / f"constraint_{index}_power_limit_uw", limit * 10**6)
        write(path / f"constraint_{index}_max_power_uw", highest * 10**6)
    return path / "constraint_1_power_limit_uw"


@pytest.fixture
def limits(rig, install):
    """The files that hold the limits of two packages and two GPUs."""
    install("nvml")
    packages = [zone(rig.node, f"intel-rapl:{n}", f"package-{n}", 205, 205) for n in range(2)]
    return packages + [nvidia(rig, n, limit=400000) / "limit" for n in range(2)]


def values(paths):
    return [path.read_text().strip() for path in paths]


def untouched(paths):
    stamps = [path.stat().st_mtime_ns for path in paths]
    return lambda: stamps == [path.stat().st_mtime_ns for path in paths]


@contextmanager
def capped(*words, **options):
    process = subprocess.Popen([*CAP, *words], stderr=subprocess.PIPE, text=True, **options)
    try:
        wait_until(Path("running").exists)
        yield process
    finally:
        process.terminate()
        process.communicate(timeout=20)


WAIT = ("sh", "-c", "touch running; exec sleep 60")


def test_it_shows_limits_and_ranges_and_writes_nothing(limits, rig):
    is_untouched = untouched(limits)
    zone(rig.node, "intel-rapl-mmio:0", "package-0", 100, 0)
    listing = json.loads(command("cap", "--json", env={"CUDA_VISIBLE_DEVICES": "1"}).stdout)
    keys = ("name", "kind", "limit_w", "min_w", "max_w", "usable")
    assert [tuple(limit[key] for key in keys) for limit in listing["limits"]] == [
        ("package-0", "cpu", 205, None, 205, True),
        ("package-1", "cpu", 205, None, 205, True),
        ("0000:01:00.0", "gpu", 400, 100, 400, False),
        ("0000:02:00.0", "gpu", 400, 100, 400, True),
    ]
    assert "nvml/0000:01:00.0 gpu 400 W 100 W 400 W" in " ".join(command("cap").stdout.split())
    assert is_untouched()


@pytest.mark.parametrize("status", [0, 3])
def test_the_limits_hold_for_the_command_alone(status, limits):
    script = f'cat - "$@"; exit {status}'
    result = command("cap", *BOTH, "sh", "-c", script, "sh", *limits, status=status, input="in\n")
    assert (result.stdout.split(), values(limits)) == (["in", *DURING], BEFORE)


def test_it_says_how_to_restore_by_hand_before_any_change(limits):
    set_text(limits[2].parent / f"{SET_LIMIT}.fault", "block")
    with subprocess.Popen([*CAP, *BOTH, "true"], stderr=subprocess.PIPE, text=True) as process:
        lines = iter(process.stderr.readline, "")
        next(line for line in lines if "restore the limits with" in line)
        said = [next(lines).strip() for _ in limits]
        assert values(limits) == BEFORE
        process.kill()
    assert said[3] == f"sudo nvidia-smi -i {uuid(1)} -pl 400"
    write(limits[0], 1)
    execute(["sh", "-c", said[0].replace("sudo ", "")])
    assert values(limits) == BEFORE


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, *slow_cases(signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)]
)
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_reaches_the_command_and_the_limits_come_back(send, number, limits):
    with capped(*BOTH, *WAIT, start_new_session=True) as process:
        assert values(limits) == DURING
        send(process.pid, number)
        assert (process.wait(20), values(limits)) == (128 + number, BEFORE)


def test_ctrl_c_reaches_the_command_once_and_the_limits_hold_until_it_ends(limits):
    source = f"""if True:
        import signal, time
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        open("running", "w").close()
        signal.sigwait([signal.SIGINT])
        again = signal.sigtimedwait([signal.SIGINT], 0.5)
        open("seen", "w").write(f"{{again}} {{open({str(limits[0])!r}).read()}}")
    """
    ours, theirs = pty.openpty()

    def take_terminal():
        os.setsid()
        os.close(os.open(os.ttyname(theirs), os.O_RDWR))

    with capped(*BOTH, sys.executable, "-c", source, preexec_fn=take_terminal) as process:
        os.write(ours, b"\x03")
        assert (process.wait(20), values(limits)) == (0, BEFORE)
    assert Path("seen").read_text().split() == ["None", DURING[0]]
    os.close(ours)
    os.close(theirs)


def test_a_signal_while_the_limits_are_set_keeps_the_command_from_running(limits):
    fault, reads = (
        limits[2].parent / f"{SET_LIMIT}.fault",
        count_reads(limits[2].parent / SET_LIMIT),
    )
    set_text(fault, "block")
    with subprocess.Popen([*CAP, *BOTH, "touch", "ran"]) as process:
        wait_until(reads)
        process.terminate()
        fault.unlink()
    assert (process.returncode, values(limits), Path("ran").exists()) == (143, BEFORE, False)


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        (
            ("--cpu", "150", "--gpu", "99"),
            1,
            "cannot take 99 W. Nothing was changed. Use from 100 to",
        ),
        (("--cpu", "150", "--memory", "20"), 1, "no memory with a power limit"),
        *slow_cases(
            (("--gpu", "250", "--cpu", "206"), 1, "Use from 1 to 205 W"),
            (("--gpu", "0"), 2, "Use watts from 1"),
            (("--gpu", "nan"), 2, "Use watts from 1"),
            (("--gpu", "250kW"), 2, "Use watts from 1"),
            ((), 2, "give a limit and a command"),
        ),
    ],
)
def test_a_refusal_writes_nothing_and_runs_nothing(words, status, said, limits):
    is_untouched = untouched(limits)
    assert said in command("cap", *words, "--", "touch", "ran", status=status).stderr
    assert is_untouched()
    assert not Path("ran").exists()


@pytest.mark.parametrize(("program", "status"), [("no-such-program", 127), ("./notes", 126)])
def test_a_program_that_cannot_run_changes_nothing(program, status, limits):
    is_untouched = untouched(limits)
    write(Path("notes"), "")
    assert program in command("cap", *BOTH, program, status=status).stderr
    assert is_untouched()


@pytest.mark.parametrize("obstacle", ["locked package", "no permission", "ignored"])
def test_one_limit_that_cannot_be_set_leaves_all_as_they_were(obstacle, limits):
    if obstacle == "locked package":
        limits[1].chmod(0o444)
    elif obstacle == "no permission":
        set_text(limits[3].parent / f"{SET_LIMIT}.fault", "error 4")
    else:
        set_text(limits[3].parent / "ignores-limit", 1)
    result = command("cap", *BOTH, "touch", "ran", status=1, preexec_fn=as_ordinary_user)
    assert "cannot set the limit of" in result.stderr
    assert "cannot restore" not in result.stderr
    assert (values(limits), Path("ran").exists()) == (BEFORE, False)


def test_a_limit_that_cannot_be_restored_is_named_and_the_rest_are(limits):
    script = f"echo error 15 > {limits[3].parent}/all.fault"
    result = command("cap", *BOTH, "sh", "-c", script, status=1)
    assert f"lost). Do it by hand: sudo nvidia-smi -i {uuid(1)} -pl 400" in result.stderr
    assert values(limits)[:3] == BEFORE[:3]


def test_a_second_cap_on_one_device_is_refused_and_one_on_another_is_not(limits):
    with capped("--gpu", "250", *WAIT, env={**os.environ, "CUDA_VISIBLE_DEVICES": "0"}):
        assert "another `moneq cap`" in command("cap", "--gpu", "300", "true", status=1).stderr
        other = command(
            "cap", "--gpu", "300", "cat", *limits[2:], env={"CUDA_VISIBLE_DEVICES": "1"}
        )
    assert (other.stdout.split(), values(limits)) == (["250000", "300000"], BEFORE)


def test_a_limit_that_is_switched_off_is_switched_on_and_off_again(node):
    limit = zone(node, "intel-rapl:0:0", "dram", 0, 0)
    node.zone("intel-rapl:0", "package-0")
    files = [limit, limit.parent / "enabled"]
    write(files[1], 0)
    result = command("cap", "--memory", "12.5", "cat", *files)
    assert (result.stdout.split(), values(files)) == (["12500000", "1"], ["0", "0"])


def test_an_amd_card_is_capped_through_its_first_die(rig):
    files = [next(die.path.parent.glob("hwmon/*/power1_cap")) for die in mi250x_cards(rig, 89, 93)]
    result = command("cap", "--gpu", "300", "cat", *files, env={"ROCR_VISIBLE_DEVICES": "3"})
    assert result.stdout.split() == ["500000000", "0", "300000000", "0"]
    assert (values(files), "is shared" in result.stderr) == (["500000000", "0"] * 2, True)


@pytest.mark.parametrize("library", ["amd_smi 7", *slow_cases("rocm_smi 6")])
def test_amds_libraries_set_it_too_and_leave_no_variable_behind(library, rig, install):
    install(library)
    limit = amd_in_library(rig, limit=500_000_000) / "limit"
    result = command(
        "cap", "--gpu", "300", "sh", "-c", f"cat {limit}; echo $RSMI_MUTEX_THREAD_ONLY"
    )
    assert (result.stdout.split(), values([limit])) == (["300000000"], ["500000000"])
    assert "Use from 100 to 560 W" in command("cap", "--gpu", "561", "true", status=1).stderr


def test_measuring_sets_no_limit(limits):
    is_untouched = untouched(limits)
    with measuring():
        command("sensors")
    assert is_untouched()
