"""`moneq roofline` on saved logs, and its arithmetic."""

from pathlib import Path

import numpy as np
import pytest
from logs import has, imported
from pytest import approx  # noqa: PT013
from roofline_logs import (
    KNOWN,
    NO_VALUE,
    by_numpy,
    dmon,
    field_log,
    figures,
    ldms,
    random_rows,
    refusal,
    roofline,
    saved,
    shown,
)
from seeds import seeds

from moneq.analysis.roofline.group_stats import quartiles
from moneq.analysis.roofline.peaks import gpu_named
from moneq.exchange.importers.text import lines


@pytest.mark.parametrize("form", [dmon, ldms])
def test_made_up_log_gives_its_known_answers(form):
    found = roofline(saved(form(KNOWN)), "--gpu", "a100-40")
    assert (found["samples"], found["dropped"]) == (5, 2)
    assert (found["memory_bound"], found["compute_bound"]) == (3 / 5, 2 / 5)
    tera = {"fp16": 7.8, "fp32": 11.7, "fp64": 11.64, "tensor": 7.8}
    assert found["flop_share"] == approx({pipe: t / 38.94 for pipe, t in tera.items()}, rel=1e-12)
    assert found["median_intensity"] == approx(
        {
            "fp16": 78 / 1.555,
            "fp32": (0.8 + 2) / 2 * 19.5 / 1.555,
            "fp64": (0.5 + 3) / 2 * 9.7 / 1.555,
            "tensor": 4 * 19.5 / 1.555,
            "pseudo64": 0.5 * 0.8 * 19.5 / 1.555,
        },
        rel=1e-12,
    )
    assert found["flop_per_s"] == approx(38.94e12 / 7)
    assert found["flop_per_j"] == approx(38.94e12 / (7 * 200))
    assert found["warnings"] == []


def test_text_has_the_shares_the_distribution_and_the_limits():
    text = shown(saved(dmon(KNOWN)), "--gpu", "a100-40")
    assert text.startswith("60.0% memory-bound and 40.0% compute-bound")
    assert "5 valid, 2 dropped as idle" in text
    rows = [line.split() for line in text.splitlines()]
    assert ["FP64", "29.9%", "80.0%", "1.95", "10.9", "18.7", "6.24", "50.0%"] in rows
    assert "fused multiply-adds" in text


@seeds(8)
def test_every_job_of_a_log_in_many_blocks_agrees_with_numpy(seed, monkeypatch):
    monkeypatch.setattr(lines, "_BLOCK_CHARACTERS", 3000)
    chance = np.random.default_rng(seed)
    rows = random_rows(chance, chance.integers(200, 600))
    jobs = chance.choice([0, 11, 12, 13], len(rows))
    found = roofline(saved(ldms(rows, jobs)))
    assert figures(found) == approx(by_numpy(rows), rel=1e-12)
    assert {job["name"] for job in found["jobs"]} == {"", "11", "12", "13"}
    for job in found["jobs"]:
        assert figures(job) == approx(by_numpy(rows[jobs == int(job["name"] or 0)]), rel=1e-12)


def test_a_value_with_weight_n_counts_as_n_of_them():
    chance = np.random.default_rng(1)
    for count in chance.integers(1, 12, 300):
        values, weights = chance.random(count), chance.integers(1, 4, count)
        repeated = np.repeat(values, weights)
        expected = np.quantile(repeated, [0.25, 0.5, 0.75], method="averaged_inverted_cdf")
        assert quartiles(values, weights.astype("f4")) == approx(expected)
        assert quartiles(repeated, None) == approx(expected)


def test_files_are_workloads_beside_their_total():
    rows = np.array(KNOWN)
    files = saved(dmon(rows[:2], watts=100), "a.txt"), saved(ldms(rows[2:], watts=400), "b.csv")
    found = roofline(*files, "./a.txt")
    assert figures(found) == approx(by_numpy(rows))
    first, second = found["workloads"]
    assert (figures(first), figures(second)) == (
        approx(by_numpy(rows[:2])),
        approx(by_numpy(rows[2:])),
    )
    assert first["flop_per_j"] == approx(0.7 * 9.7e12 / 200)
    assert f"{second['flop_per_j'] / first['flop_per_j']:.2f}x" in shown(*files)


def test_an_idle_file_among_others_is_only_a_warning():
    found = roofline(saved(dmon(KNOWN), "busy.txt"), saved(dmon(KNOWN[-2:]), "idle.txt"))
    assert has(found, "idle.txt", "were idle")
    assert (found["dropped"], found["workloads"][1]["memory_bound"]) == (4, None)


def test_blanks_and_mig_rows_are_left_out_and_counted():
    blanks = [("N/A",) * 5, (0, 0, "N/A", 0, 0.5), (0, 0, 0.5, 0, ""), (0, "", 0.5, 0, 0.5)]
    slices = dmon([(0, 0, 1, 0, 0.01)], entity="GPU-I 3") + dmon([(0,) * 5], entity="GPU-CI 3")
    found = roofline(saved(dmon([*blanks[:2], *KNOWN, *blanks[2:]]) + slices))
    assert figures(found) == approx(by_numpy(KNOWN))
    assert (found["blank"], found["mig"]) == (4, 2)
    assert found["flop_per_j"] == approx(38.94e12 / (7 * 200))


def test_large_numbers_of_ldms_are_blanks():
    rows = [*KNOWN, (0, 0, NO_VALUE + 2, 0, 0.5), (0, 0, 0.5, 0, "1.40737E+14")]
    found = roofline(saved(ldms(rows, watts=[200] * 6 + [NO_VALUE] + [200] * 2)))
    assert figures(found) == approx(by_numpy(KNOWN))
    assert found["blank"] == 2
    assert found["flop_per_j"] == approx(38.94e12 / (6 * 200))


def test_zero_dram_activity_is_compute_bound_and_keeps_the_json_valid():
    rows = [(0, 0.5, 0, 0, 0), (0, 0, 0.1, 0, "-0.000"), (0, 0, 0.1, 0, 0.5), (0, 0, 0.2, 0, 0.5)]
    found = roofline(saved(dmon(rows)))
    assert (found["zero_dram"], found["compute_bound"]) == (2, 0.5)
    assert found["median_intensity"]["fp32"] is None
    assert found["median_intensity"]["fp64"] == approx(0.4 * 9.7 / 1.555)
    assert has(found, "DRAM activity is zero in 2 samples")


def test_a_sample_on_the_balance_is_compute_bound():
    rows = [(0, 0, n / 1000, 0, n / 1000) for n in range(1, 1001)]
    assert roofline(saved(dmon(rows)))["compute_bound"] == 1


@pytest.mark.parametrize(
    "text", ["fp64_active,dram_active\n0.2,0.4\n", dmon([("N/A", "N/A", 0.2, "N/A", 0.4)], "N/A")]
)
def test_log_with_one_pipe_and_neither_times_nor_power_says_what_it_lacks(text):
    found = roofline(saved(text))
    assert found["median_intensity"]["pseudo64"] == approx(0.5 * 9.7 / 1.555)
    assert found["flop_per_j"] is None
    assert has(found, "no fp16_active or fp32_active or tensor_active")
    assert has(found, "taken as an a100-40", "--gpu")


@pytest.mark.parametrize(
    ("options", "peak", "worth", "dram"),
    [
        ("", 19.5, 1, 1.555),
        ("--tensor tf32", 156, 0.5, 1.555),
        ("--tensor FP16 --gpu H100", 989.4, 0.25, 3.35),
        ("--gpu v100", 125, 0.25, 0.9),
        ("--gpu a100-80 --peaks dram=1.8", 19.5, 1, 1.8),
        ("--peaks fp16=8,fp32=4,fp64=2,tensor=6,dram=.5", 6, 1, 0.5),
    ],
)
def test_options_choose_the_peaks_and_the_worth_of_tensor_work(options, peak, worth, dram):
    medians = roofline(saved(dmon([(0, 0, 0, 0.1, 0.4)])), *options.split())["median_intensity"]
    assert medians["tensor"] == approx(peak / 4 / dram)
    assert medians["pseudo64"] == approx(worth * peak / 4 / dram)


@pytest.mark.parametrize(
    ("product", "key"),
    [
        ("Tesla V100-SXM2-16GB", "v100"),
        ("Tesla V100-PCIE-32GB", "v100-pcie"),
        ("NVIDIA A100-SXM4-40GB", "a100-40"),
        ("NVIDIA A100-PCIE-40GB", "a100-40"),
        ("NVIDIA A100-SXM4-80GB", "a100-80"),
        ("NVIDIA A100 80GB PCIe", "a100-80-pcie"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA H200", "h200"),
        ("NVIDIA GH200 480GB", "gh200"),
        ("NVIDIA GH200 144G HBM3e", "gh200-144"),
        *((name, None) for name in ("Tesla V100S-PCIE-32GB", "NVIDIA H100 NVL", "NVIDIA H200 NVL")),
    ],
)
def test_a_product_name_finds_only_its_own_peaks(product, key):
    assert gpu_named(product) == key


_SPELLINGS = {
    "windows": lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "quoted": lambda text: '"' + text.replace(",", '","').replace("\n", '"\n"')[:-1],
    "quoted separators": lambda text: text.replace("nid1", '"nid1, ""rack"" 2"'),
    "titled and twice headed": lambda text: f"GPUs of job 7\n\n{text}{text.splitlines()[0]}\n,,\n",
    "out of order": lambda text: "\n".join([text.splitlines()[0], *text.splitlines()[:0:-1]]),
    "macros": lambda text: text.replace("fp64_active", "DCGM_FI_PROF_PIPE_FP64_ACTIVE"),
}


@pytest.mark.parametrize("spelling", _SPELLINGS)
def test_log_as_people_save_it_reads_like_a_clean_one(spelling):
    clean = roofline(saved(ldms(KNOWN)))
    assert roofline(saved(_SPELLINGS[spelling](ldms(KNOWN)))) == clean


def test_percentages_are_read_if_the_header_says_so():
    rows = "20,40\n100,50\n30,40\n"
    assert "[%]" in refusal(saved(f"fp64_active,dram_active\n{rows}"))
    found = roofline(saved(f"fp64_active [%],dram_active [%]\n{rows}"))
    assert found["median_intensity"]["fp64"] == approx(0.75 * 9.7 / 1.555)


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        ("", "", "is empty"),
        (dmon([]), "", "has no samples"),
        (dmon(KNOWN[-2:]), "", "were idle: no FP or tensor pipe was active in 2 samples"),
        (dmon([("N/A",) * 5] * 3), "", "blank activity in each of its 3 samples"),
        (dmon(KNOWN, entity="GPU-I 1"), "", "only of MIG slices"),
        ("fp64_active,tensor_active\n0.1,0.2\n", "", "no activity of the DRAM"),
        (ldms([*KNOWN, (0, 0, "high", 0, 1), *KNOWN]), "", 'line 9: "high" in column 8'),
        (dmon(KNOWN), "--gpu v100 --tensor fp64", "have no fp64"),
        (dmon(KNOWN), "--peaks fp64=3,dram=1", "Add fp16, fp32, tensor to --peaks"),
        (dmon(KNOWN), "absent.txt", "cannot read absent.txt"),
        (dmon(KNOWN), "--html log.txt", "not that of one to read"),
    ],
)
def test_what_gives_no_roofline_is_refused_with_the_cause(text, options, words):
    assert words in refusal(saved(text), *options.split())
    assert Path("log.txt").read_text() == text


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--gpu=a100", "a100-40, a100-80"),
        ("--peaks=dram=1555", "TB/s"),
        ("--peaks=fp64=9.7e12", "TFLOP/s"),
        ("--peaks=fp64=0", "TFLOP/s"),
        ("--peaks=fp64=9,7", "as in fp64=9.7"),
        ("--peaks=fp8=1", "fp16, fp32"),
    ],
)
def test_a_mistaken_option_is_bad_usage(option, words):
    assert words in refusal("log.txt", option, status=2)


@pytest.mark.parametrize("seed", range(2))
def test_imported_log_has_the_roofline_of_the_log(seed):
    chance = np.random.default_rng(seed)
    rows = random_rows(chance, 120).astype(object)
    rows[chance.integers(0, 120, 9), chance.integers(0, 5, 9)] = NO_VALUE if seed else "N/A"
    text = ldms(rows, watts=chance.integers(60, 400, 120), gpus=4)
    if not seed:
        text = dmon(rows[:60], 90) + dmon(rows[60:], 300, "GPU 1") + dmon(KNOWN, entity="GPU-I 0")
    imported(text, "--interval", "1")
    ours, theirs = roofline("out.h5"), roofline("log.csv")
    assert figures(ours) == approx(figures(theirs), rel=1e-12)
    for key in ("blank", "mig", "zero_dram", "flop_per_s", "flop_per_j"):
        assert ours[key] == approx(theirs[key], rel=1e-12)


@pytest.mark.parametrize(
    "name",
    [
        *("dmon-entityid-header.txt", "dmon-a5000-numeric-header.txt"),
        *("smi-a100-nounits.csv", "smi-h100-mig-allfields.csv"),
    ],
)
def test_field_log_without_fp_pipes_is_told_what_to_log(name):
    message = refusal(field_log(name))
    assert "lacks fp16_active, fp32_active, fp64_active" in message
    assert "1006,1007,1008" in message


def test_field_log_of_an_idle_gpu_says_so_first():
    log = field_log("dmon-v100-lstm.txt")
    assert shown(log, "--gpu", "v100").startswith("Nearly idle")
    found = roofline(log, "--gpu", "v100")
    assert (found["samples"], found["dropped"], found["zero_dram"]) == (414, 199, 211)
    assert "nearly idle" in found["warnings"][0]
