"""`moneq model fit` on tables: made-up ones with a known law, and two from real machines."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from field import FIELD
from harness import command as subprocess_command
from in_process import command
from models import model_value
from seeds import seeds

from moneq.analysis.model import fit as model_fit
from moneq.analysis.model.dataset import FitRequest
from moneq.analysis.model.prediction import Trials, predict
from moneq.common import model_file
from moneq.exchange.importers import model_table


@pytest.fixture
def tables():
    if not FIELD or not (FIELD / "tables").is_dir():
        pytest.skip("FIELD_DATA does not name the folder of field captures")
    return FIELD / "tables"


def fit(*words, path="table.csv"):
    return json.loads(command("model", "fit", path, "--json", *words).stdout)


def refusal(*words, status=1):
    result = command("model", "fit", "table.csv", *words, status=status)
    assert not result.stdout
    return result.stderr


def save(columns):
    rows = [columns, *zip(*columns.values(), strict=True)]
    Path("table.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows), "utf-8")


def plain(rows=24, **more):
    """Power is 20 W, with 2 W for each of `a` and half a watt for each of `b`."""
    a, b = np.random.default_rng(0).integers(1, 99, (2, rows)).tolist()
    power = [20 + 2 * one + other / 2 for one, other in zip(a, b, strict=True)]
    return {"app": [f"app{row % 4}" for row in range(rows)], "a": a, "b": b, "power": power} | more


PLAIN = pytest.approx({"intercept": 20, "a": 2, "b": 0.5})


def scaled(seed, noise=0.0):
    """Eight programs at four clock rates. `branches` follows `instructions`, and costs nothing."""
    chance = np.random.default_rng(seed)
    app, ghz = np.arange(320) // 40, np.tile([1.2, 1.6, 2.0, 2.4], 80)
    work, misses, idle = chance.uniform(0.2, 1, (3, 8))[:, app] * chance.uniform(0.5, 1, (3, 320))
    power = 30 + 2 * ghz**3 + 20 * work * ghz**2 + 25 * misses
    return {
        "app": app,
        "freq": ghz,
        "branches": work * chance.uniform(0.18, 0.22, 320) * 1e9,
        "instructions": work * 1e9,
        "misses": misses * 1e7,
        "unrelated": idle,
        "power": power * chance.normal(1, noise, 320),
    }


@pytest.mark.parametrize(
    ("name", "coefficients", "error"),
    [
        (
            "odroid-xu3-a15-parsec.tsv",
            {"CPU_CYCLES": 1.54195e-9, "INST_RETIRED": 1.28044e-10}
            | {"L1D_CACHE_ACCESS": 2.23067e-10, "intercept": -0.504119},
            0.2127,
        ),
        (
            "dcgm-hpc-apps-dvfs.csv",
            {"sm_app_clock": 0.0377081, "fp_active": 96.6643}
            | {"dram_active": 216.95, "intercept": -2.42312},
            0.0877,
        ),
    ],
)
def test_linear_reproduces_the_reference_fits(tables, name, coefficients, error):
    shown = fit("--linear", "--counters", ",".join(list(coefficients)[:3]), path=tables / name)
    assert shown["coefficients"] == pytest.approx(coefficients, rel=5e-6, abs=0)
    assert shown["error"] == pytest.approx(error, abs=5e-5)


def test_default_model_is_within_13_percent_on_odroid_benchmarks_that_it_has_not_seen(tables):
    shown = fit("--group", "Benchmark", path=tables / "odroid-xu3-a15-parsec.tsv")
    assert (shown["rows"], len(shown["groups"])) == (1999, 9)
    assert shown["error"] < shown["held_out_error"] <= 0.13
    for word in ("Voltage", "Current", "Power", "Temperature", "Timestamp", "Run"):
        assert not any(word in name for name in shown["coefficients"])


@pytest.mark.parametrize(
    ("application", "most"), [("LAMMPS", 0.05), ("LSTM", 0.025), ("NAMD", 0.06)]
)
@pytest.mark.slow
def test_four_gpu_clocks_predict_the_energy_at_the_others(tables, application, most):
    path = str(tables / "dcgm-hpc-apps-dvfs.csv")
    own = model_table.observations(path, FitRequest(group="application")).groups == application
    trials = model_table.trials(path)
    hertz, watts, time_s = (v[own] for v in (trials.frequency_hz, trials.power_w, trials.time_s))
    run = np.isin(hertz, [510e6, 802e6, 1087e6, 1380e6])
    found = predict(Trials(hertz[run], None, None, watts[run], time_s[run], []), list(hertz), [])
    energy_j = np.array([setting.energy_j for setting in found.settings])
    assert (~run).sum() == 113
    assert abs(energy_j / (watts * time_s) - 1)[~run].mean() < most


def test_linear_fit_on_all_dcgm_columns_names_the_ones_that_make_it_singular(tables):
    result = command("model", "fit", tables / "dcgm-hpc-apps-dvfs.csv", "--linear", status=1)
    assert '"fp_active" is collinear with "fp64_active", "fp32_active"' in result.stderr


@seeds(4)
def test_exact_law_comes_back_without_the_counters_that_play_no_part(seed):
    save(scaled(seed))
    shown = fit("--group", "app")
    law = {"intercept": 30, "freq^3": 2, "instructions*freq^2": 20e-9, "misses": 25e-7}
    assert shown["coefficients"] == pytest.approx(law, rel=1e-6, abs=0)
    assert shown["counters"] == ["instructions", "misses"]
    assert shown["held_out_error"] < 1e-9


@seeds(4)
def test_held_out_error_of_a_noisy_law_is_that_of_the_noise(seed):
    save(scaled(seed, noise=0.02))
    shown = fit("--group", "app")
    assert shown["held_out_error"] == pytest.approx(0.02 * (2 / np.pi) ** 0.5, rel=0.15)
    assert shown["counters"] == ["instructions", "misses"]


def test_each_groups_error_is_that_of_a_whole_fit_that_never_saw_it():
    columns = scaled(0, noise=0.02)
    # Only the last program's power follows this, so only a fit that sees it can choose it.
    columns["rare"] = np.where(columns["app"] == 7, columns["unrelated"], 0)
    columns["power"] += 100 * columns["rare"]
    save(columns)
    request = FitRequest(group="app")
    data = model_table.observations("table.csv", request)
    errors = model_fit.fit(data, request).group_errors
    for name, error in errors.items():
        model = model_fit.fit(data.where(data.groups != name), request).model
        unseen = data.where(data.groups == name)
        modelled = model_value(model, unseen.inputs)
        assert error == pytest.approx(abs(modelled / unseen.measured - 1).mean())
    assert errors["7"] > 0.15


@seeds(8)
def test_linear_matches_numpy_whatever_the_columns_scales(seed):
    chance = np.random.default_rng(seed)
    x, scales = chance.uniform(1, 2, (3, 40)), 10.0 ** chance.integers(-9, 13, 3)
    power, app = 50 + chance.normal(0, 5, 3) @ x + chance.normal(0, 1, 40), np.arange(40) % 5
    save({f"x{n}": x[n] * scales[n] for n in range(3)} | {"app": app, "power": power})
    shown, whole = fit("--linear", "--group", "app"), np.vstack([np.ones(40), x]).T

    def solved(rows):
        return np.linalg.lstsq(whole[rows], power[rows], rcond=None)[0]

    expected = solved(app >= 0) / [1, *scales]
    assert list(shown["coefficients"].values()) == pytest.approx(expected, rel=1e-8, abs=0)
    errors = [abs(whole[app == n] @ solved(app != n) / power[app == n] - 1) for n in range(5)]
    assert shown["held_out_error"] == pytest.approx(np.mean(errors))


@pytest.mark.parametrize(
    "title",
    [
        "A15 Voltage(V)",
        "Current",
        "total_energy_consumption",
        "vcore",
        "cpu [mA]",
        "pkg_j",
        "core_v",
        "dramPower",
        "Amps",
        "power/energy-pkg/",
        "meter (kWh)",
    ],
)
def test_voltage_current_and_energy_are_never_inputs(title):
    columns = plain()
    save({title: [watts / 12 for watts in columns["power"]]} | columns)
    assert fit("--power", "power")["coefficients"] == PLAIN
    for words in (["--counters", f"a,{title}"], ["--linear", "--frequency", title]):
        assert f'"{title}" is a voltage, current, power or' in refusal("--power", "power", *words)


def test_a_letter_is_a_current_only_beside_a_voltage():
    save(plain(V=[12] * 24))
    assert list(fit("--linear")["coefficients"]) == ["intercept", "b"]


def test_a_current_clock_is_a_frequency_and_a_limit_is_not_power():
    columns = scaled(0)
    columns["clocks.current.sm [MHz]"] = columns.pop("freq") * 1000
    columns["power.draw [mW]"] = columns.pop("power") * 1000
    save(columns | {"power.limit [W]": [400] * 320, "clocks.current.memory [MHz]": [1215] * 320})
    coefficients = fit()["coefficients"]
    assert coefficients["intercept"] == pytest.approx(30)
    assert coefficients["clocks.current.sm [MHz]^3"] == pytest.approx(2e-9, rel=1e-6)


@pytest.mark.parametrize(
    ("columns", "words", "message"),
    [
        (plain(5), [], "too few rows: the fit needs 8, and has 5"),
        (plain(4), ["--linear"], "too few rows: a plain fit on 2 inputs needs 5, and has 4"),
        (plain(0), [], "too few rows"),
        (plain(c=[7] * 24), ["--linear", "--counters", "a,c"], '"c" is constant'),
        (plain(a=[1] * 24, b=[0] * 24), [], 'every input is constant ("a", "b")'),
        (plain(power=[5] * 24), [], "power is 5 in every row"),
        (plain(c=[3 * a + 1 for a in plain()["a"]]), ["--linear"], '"c" is collinear with "a", so'),
        (plain(b=[""] * 24), ["--counters", "a,b"], 'no row is whole ("b" is missing in 24'),
        (plain(b=[*range(23), "oops"]), [], 'line 25: "oops" in column 3 is not a number with'),
        (plain(b=[*range(23), 1e200]), [], '"b" is 1e+200 at line 25'),
        (plain(app=["x"] * 23 + [""]), ["--group", "app"], "line 25: its group is missing"),
        (plain(), ["--counters", "z"], 'no one column "z". It has "app", "a", "b", "power"'),
        (plain(), ["--counters", "power"], "never an input"),
        (plain(gpu_power=range(24)), [], 'several columns of power: "power", "gpu_power". Name'),
        (plain(freq=range(24), clock=range(24)), [], "Name one with --frequency"),
        (plain(pkg_j=range(24)), ["--power", "pkg_j"], "in J. Name one in watts"),
        ({"a": range(9), "b": range(9)}, [], "no column that is plainly power"),
        ({"app": "abcdefghi", "power": range(1, 10)}, [], "there is no counter"),
        (plain(), ["--target", "time"], "no column of run time"),
        (plain(**{f"x{n}": range(24) for n in range(63)}), [], "65 counters, and the limit is 64"),
    ],
)
def test_table_that_cannot_be_fitted_is_refused_with_the_cause(columns, words, message):
    save(columns)
    assert message in refusal(*words, "-o", "model.json")
    assert os.listdir() == ["table.csv"]


def test_constant_and_repeated_columns_are_named_and_do_no_harm():
    save(plain(c=[7] * 24, twin=plain()["a"]))
    shown = fit()
    assert shown["coefficients"] == PLAIN
    assert shown["warnings"] == [
        'left out "c": constant in these rows.',
        '"twin" is collinear with "a", so their effects cannot be told apart.',
    ]


def test_linear_warns_of_columns_that_are_nearly_collinear():
    save(plain(c=[a + row % 2 / 10 for row, a in enumerate(plain()["a"])]))
    assert '"c" is nearly collinear with "a"' in fit("--linear")["warnings"][0]


@pytest.mark.parametrize("blank", ["", "NA", "#N/A", "nan", "-", "<not counted>", "#DIV/0!"])
def test_rows_with_a_missing_cell_are_left_out_and_counted(blank):
    columns = plain(sparse=[1, blank, 2] * 8)
    columns["a"][3] = columns["a"][9] = columns["power"][5] = blank
    columns["power"][7] = 0
    save(columns)
    shown = fit()
    assert (shown["rows"], shown["coefficients"]) == (20, PLAIN)
    assert shown["warnings"] == [
        'left out "sparse": over 20% of the values are missing.',
        'left out 4 of 24 rows: "a" is missing in 2, from line 5; power is missing in 1, from '
        "line 7; power is not above zero in 1, from line 9.",
    ]


def test_fit_that_explains_nothing_says_so():
    save(plain(200, power=np.random.default_rng(1).uniform(20, 200, 200)))
    no_counter, poor = fit()["warnings"]
    assert "no counter helped" in no_counter
    assert "off on rows that it has not seen" in poor


def test_one_group_gives_no_held_out_error_and_says_why():
    save(plain(app=["same"] * 24))
    shown = fit("--group", "app")
    assert (shown["held_out_error"], shown["groups"]) == (None, {})
    assert "no held-out error" in shown["warnings"][0]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace(",", "\t").encode("utf-16"),
        lambda text: text.replace(",", ";").replace(".", ",").encode(),
        lambda text: text.replace(",", "   ").encode(),
        lambda text: f"Calibration of 3 May,,,\n,,,\n{text}\n,,,\n".encode(),
        lambda text: f"{text}Total,1200,1100,3400\n".encode(),
        lambda text: f"{text}{text}".encode(),
        lambda text: text.replace("\n", " W\n").replace("power W", "power").encode(),
        lambda text: "".join(
            '"' + row.replace(",", '","') + '"\n' for row in text.split()
        ).encode(),
    ],
)
def test_table_as_people_save_it_reads_like_a_clean_one(saved):
    save(plain())
    Path("table.csv").write_bytes(saved(Path("table.csv").read_text()))
    assert fit("--linear", "--counters", "A, B")["coefficients"] == PLAIN


def test_group_is_one_however_it_is_spelt():
    save(plain(app=["FFT", "fft", "caf\u00e9", "cafe\u0301", "lu  cb", "LU cb"] * 4))
    assert list(fit("--group", "app")["groups"]) == ["FFT", "caf\u00e9", "lu  cb"]


def test_mark_that_is_in_doubt_is_asked_for():
    rows = [f"{row};{row + 1},250\n" for row in range(9)]
    Path("table.csv").write_text("".join(["a;power\n", *rows]))
    assert "Give --decimal point or --decimal comma" in refusal()
    assert fit("--decimal", "comma")["coefficients"] == pytest.approx({"intercept": 1.25, "a": 1})


def test_table_over_a_limit_is_refused_before_any_fit():
    Path("table.csv").write_text("a,power\n" + "1,2\n" * 500_001)
    assert "over 500000 rows" in refusal()
    os.truncate("table.csv", 2**28 + 1)
    assert "over 256 MiB" in refusal()


def test_time_is_fitted_from_a_table_of_runs():
    ghz, ranks = np.tile([1.2, 1.8, 2.4], 3), np.repeat([2, 4, 8], 3)
    save({"GHz": ghz, "nprocs": ranks, "run time [ms]": 3000 + 48_000 / ghz / ranks})
    law = {"intercept": 3, "1/nprocs/GHz": 48}
    assert fit("--target", "time")["coefficients"] == pytest.approx(law)


def test_saved_model_gives_the_law_and_replaces_only_a_model():
    save(scaled(0))
    before = Path("table.csv").read_bytes()
    assert "table.csv is not an earlier model, so it is kept" in refusal("-o", "table.csv")
    assert "cannot write none/model.json" in refusal("-o", "none/model.json")
    assert Path("table.csv").read_bytes() == before
    fit("--linear", "-o", "model.json")
    shown, model = fit("-o", "model.json"), model_file.load("model.json")
    watts = model_value(model, {"freq": 2, "instructions": 1e9, "misses": 1e7})
    assert watts == pytest.approx(151)
    assert (model.frequency, model.ranges["freq"], model.is_from_runs) == (
        "freq",
        (1.2, 2.4),
        False,
    )
    assert model.held_out_error == shown["held_out_error"]
    assert sorted(os.listdir()) == ["model.json", "table.csv"]


def test_text_has_the_errors_terms_and_groups():
    save(plain(c=[1, 5, 2] * 8, timestamp=range(24), volts=[1, 2] * 12))
    shown = command("model", "fit", "table.csv", "--group", "app").stdout
    lines = [" ".join(line.split()) for line in shown.splitlines()]
    assert lines[:5] == [
        "Power in watts, from 24 rows",
        "Error: 0.00%",
        "Held-out error: 0.00%, over 4 groups by app",
        "Not chosen: c",
        "Not counters: timestamp, volts",
    ]
    assert {"intercept 20", "a 2", "b 0.5", "app3 0.0%"} <= set(lines)


@pytest.mark.parametrize("library", ["scipy", pytest.param("pyarrow", marks=pytest.mark.slow)])
def test_missing_library_gives_the_install_line(library):
    save(plain())
    Path(f"{library}.py").write_text(f"raise ModuleNotFoundError(name={library!r})")
    result = subprocess_command("model", "fit", "table.csv", status=1)
    assert f'{library}, which is not installed. Run: pip install "moneq[all]"' in result.stderr
