"""A later format's columns, tables and attributes read as their defaults in an earlier file."""

import math
import shutil
from typing import Annotated, NamedTuple

import h5py
import pytest
from harness import TESTS

import moneq
from moneq.store import schema
from moneq.store.read.hdf5 import opened, read_attributes, read_table
from moneq.store.schema import Joules, Since, Text, columns_of

SAMPLE = TESTS / "samples/format-1.h5"


class Later(NamedTuple):
    kind_of_region: Annotated[Text, Since(2)] = "tag"
    others_j: Annotated[Joules, Since(2)] = math.nan


@pytest.fixture
def format_2(monkeypatch):
    monkeypatch.setattr(schema, "FORMAT_VERSION", 2)
    monkeypatch.setitem(schema.TABLES, "regions", schema.TABLES["regions"] + columns_of(Later))
    monkeypatch.setitem(schema.TABLES, "later", columns_of(Later))
    monkeypatch.setattr(schema, "ATTRIBUTES", schema.ATTRIBUTES + columns_of(Later))


def test_an_earlier_file_has_the_defaults_of_what_it_lacks(format_2):
    run = moneq.load(SAMPLE)
    assert set(run.regions["kind_of_region"]) == {"tag"}
    assert all(map(math.isnan, run.regions["others_j"]))
    with opened(str(SAMPLE)) as file:
        assert run.regions["energy_j"].tolist() == file["regions"]["energy_j"].tolist()
        assert read_attributes(file).energy_j == file.attrs["energy_j"]
        later = read_table(file, "later")
    assert (len(later), later.dtype.names) == (0, Later._fields)


def test_a_file_that_lacks_a_column_of_its_own_version_is_damaged(format_2):
    with h5py.File(shutil.copy(SAMPLE, "run.h5"), "r+") as file:
        file.attrs["format_version"] = 2
    with pytest.raises(moneq.Error, match="is damaged"):
        moneq.load("run.h5")
