"""What is written down twice, in C or Cython and in Python, says the same on both sides."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from harness import ROOT, execute
from planted import write
from simulation import MS, START_NS, Node, counter, described
from toolchains import LIBRARY_SOURCES, PROGRAMS, c_compiler, compile_with

from moneq import _sampler
from moneq.accounting import uncertainty
from moneq.client import process_info
from moneq.common import gpu_visibility, protocol
from moneq.store import bundle, run_info, schema, staging


def source(path):
    return (ROOT / path).read_text()


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    """Runs programs/layouts.c on a record."""
    program = tmp_path_factory.mktemp("layouts") / "layouts"
    flags = ["-std=gnu11", f"-I{ROOT}/include", f"-I{ROOT}/native", "-pthread", "-ldl"]
    compile_with(c_compiler(), PROGRAMS / "layouts.c", *LIBRARY_SOURCES, *flags, "-o", program)

    def run(fields, *words):
        Path("given").write_bytes(protocol.encode(fields))
        execute([program, *words])

    return run


def test_ranks_and_agents_have_the_same_letters_for_requests():
    in_c = dict(re.findall(r"ASK_(\w+) = '(.)'", source("native/ipc/agent_connection.h")))
    (in_c["FAILURE"],) = re.findall(r"REPLY_FAILURE '(.)'", source("native/ipc/agent_connection.c"))
    in_python = {
        name: value.decode()
        for name, value in vars(protocol).items()
        if isinstance(value, bytes) and name != "REPLY"  # Ranks take any other letter for that.
    }
    assert in_c == in_python
    assert len({*in_c.values(), protocol.REPLY.decode()}) == len(in_c) + 1


def test_the_glue_and_mpi4py_number_the_operations_alike():
    # The module is read as text, since importing it would start MPI in this process.
    in_python = source("moneq/client/communicator.py")
    (names,) = re.findall(r"^(_BARRIER.*) = range\(\d+\)$", in_python, re.MULTILINE)
    (enum,) = re.findall(r"enum \{\n(.*?)\};", source("native/shipped/moneq_glue.h"), re.DOTALL)
    assert "=" not in enum
    assert re.findall(r"MONEQ(_\w+)", enum) == names.split(", ")
    (alert_tag,) = re.findall(r"ALERT_TAG = (\d+)", source("native/shipped/moneq_glue.c"))
    assert re.findall(r"ALERT_TAG = (\d+)", in_python) == [alert_tag]


def test_a_python_rank_encodes_its_record_as_the_agent_does():
    words = ["solve", "", "a=b", "two\nlines", "求解", os.fsdecode(b"\xff")]
    encoded = process_info.record([("word", word) for word in words])
    assert encoded == protocol.encode({"word": words})
    assert protocol.Record.decode(encoded).all("word") == words


def test_a_lost_node_record_from_c_has_the_head_and_the_name_of_a_bundle(layouts):
    node = run_info.NodeInfo(described(nodes=20, ranks=40), 12, "n12", [24, 25])
    fields = run_info.node_to_record(node) | {"lost": "it is gone", "parts": "staged"}
    layouts(fields, "lost_node", "12")
    path = staging.path_of("staged", 12, staging.BUNDLE)
    assert staging.node_files("staged") == {12: [path]}
    saved = bundle.decode(Path(path).read_bytes())
    expected = bundle.lost_node(node.run, "n12", "it is gone", [24, 25])
    assert (saved.run.id, saved.node, saved.arrays) == (node.run.id, expected.node, expected.arrays)


def test_ranks_and_agents_list_the_same_gpu_files(layouts, tmp_path):
    gpus = ["nvidia0", "nvidia12", "dri/renderD128"]
    others = ["nvidia", "nvidiactl", "nvidia-uvm", "nvidia1x", "dri/card0", "renderD129"]
    for name in gpus + others:
        write(tmp_path / "dev" / name, "")
    (tmp_path / "dev/nvidia3").symlink_to("nowhere")  # Not even root may open it.
    layouts({"device_stem": [tmp_path / stem for stem in gpu_visibility.DEVICE_STEMS]}, "rank")
    answers = protocol.Record.decode(Path("answers").read_bytes())
    assert sorted(answers.all("device")) == ["nvidia0", "nvidia12", "renderD128"]
    assert sorted(answers.all("device")) == gpu_visibility.open_devices(str(tmp_path))
    assert answers.all("denied_device") == ["nvidia3"]


def test_the_samplers_rows_of_calls_are_those_of_the_schema(built):
    node = Node(built, [counter(lambda: 0)])
    node.tag(0, "solve", True, START_NS + 250 * MS)
    node.tag(0, "solve", False, START_NS + 750 * MS)
    rows = node.spool.timers.calls(0, 10, 7, [5, 4, 0], START_NS, START_NS + 1000 * MS)
    row = schema.CallRow(*schema.row_layout(schema.TABLES["calls"]).unpack(rows))
    assert row._asdict() == pytest.approx(
        {"rank": 7, "region": 2, "thread": 0, "start_s": 0.25, "end_s": 0.75, "left_open": False}
    )


def test_the_samplers_timelines_have_the_widths_and_types_of_the_schema(built):
    first, second = iter([0, 10**6, 3 * 10**6]), iter([0, None, 8 * 10**6])
    node = Node(built, [counter(first.__next__, "first"), counter(second.__next__, "second")])
    for tick in range(3):
        node.sample(START_NS + tick * 10 * MS)
    (stream,) = node.spool.streams
    blocks = stream.export(START_NS)._asdict()
    assert list(blocks) == list(schema.TIMELINE_ARRAYS)
    assert [len(block) / 3 for block in blocks.values()] == list(schema.timeline_row_bytes(2))
    arrays = {name: np.frombuffer(blocks[name], schema.TIMELINE_ARRAYS[name]) for name in blocks}
    assert arrays["time_s"] == pytest.approx([0, 0.01, 0.02])
    assert arrays["value"][-2:] == pytest.approx([3, 8])
    assert arrays["peak"][-2:] == pytest.approx([200, 400])
    assert arrays["gaps"].tolist() == [0, 0, 0, 1, 0, 0]


def test_the_sampler_and_accounting_agree_on_which_calls_are_short():
    assert _sampler.SAMPLES_PER_CALL == uncertainty.SAMPLES_PER_CALL
