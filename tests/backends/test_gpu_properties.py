"""Seeded properties of what the GPU back ends parse and work out."""

import random
import struct
from pathlib import Path

import pytest
from planted import overwrite

from moneq import _sampler
from moneq.backends.contract import WHOLE_GPU
from moneq.backends.support import gpus, intel_gpus

JUNK = [*"0123456789", *",,,..", " ", "-", "+", "GPU-", "MIG-", "²", "\0", "9" * 5000, '"']


def junk(chance):
    return "".join(chance.choices(JUNK, k=chance.randrange(12)))


@pytest.mark.parametrize("seed", range(3))
def test_a_list_names_its_gpus_however_it_is_typed_and_junk_names_no_others(seed):
    chance = random.Random(seed)
    uuids = [f"GPU-{chance.getrandbits(128):032x}" for _ in range(8)]
    for _ in range(300):
        wanted = chance.sample(range(8), chance.randrange(1, 9))
        forms = [(str(i), f" {i} ", uuids[i], uuids[i][:14].upper(), f'"{i}"') for i in wanted]
        text = ",".join(map(chance.choice, forms))
        assert [i for i, _ in gpus.visible(text, uuids)] == wanted
        assert [i for i, _ in gpus.visible(f"{text},x,{junk(chance)}", uuids)] == wanted
        assert {i for i, _ in gpus.visible(junk(chance), uuids)} <= set(range(8))


def test_a_flat_and_a_dotted_mask_name_the_same_tiles_and_junk_names_no_others():
    chance = random.Random(0)
    tiles = {f"0000:{0x18 + number:x}:00.0": 2 for number in range(6)}
    for _ in range(300):
        wanted = chance.sample(range(12), chance.randrange(1, 13))
        masks = [",".join(map(str, wanted)), ",".join(f"{i // 2}.{i % 2}" for i in wanted)]
        flat, dotted, other = (
            intel_gpus.assign(tiles, {"ZE_AFFINITY_MASK": m}) for m in (*masks, junk(chance))
        )
        assert flat == dotted
        assert sum(len(assignment.usable) for assignment in flat.values()) == len(wanted)
        assert {piece for own in other.values() for piece in own.usable} <= {"0", "1", WHOLE_GPU}


def test_a_word_is_read_from_any_place_and_a_rate_follows_the_devices_clock():
    chance, path = random.Random(0), Path("table")
    path.write_bytes(b"head" + bytes(4092))
    table = _sampler.TableSnapshot(str(path))
    for size in chance.choices((2, 4, 8), k=200):
        offset, value = chance.randrange(4, 4097 - size), chance.getrandbits(8 * size - 1)
        overwrite(path, value.to_bytes(size, "little"), offset)
        assert _sampler.WordReader(table, b"head", offset, size).read() == value

    words = (_sampler.WordReader(table, b"head", offset, 8) for offset in (8, 16))
    rate, count, ticks = _sampler.RateReader(*words, 10), 2**40, 2**50
    for turn in range(200):
        step, span = chance.randrange(1, 10**6), chance.randrange(10**4, 10**7)
        count, ticks = count + step, ticks + span
        overwrite(path, struct.pack("<QQ", count, ticks), 8)
        assert rate.read() == (pytest.approx(step / (span * 1e-8), abs=0.51) if turn else 0)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("S: 94Mhz *\n0: 500Mhz\n", 94),
        ("0: 500Mhz \r\n1:   1700Mhz *\r\n", 1700),
        *((text, None) for text in ("0: 500Mhz\n", "*", "0: 5\n*", "1: Mhz *", "1: -5Mhz *")),
    ],
)
def test_the_clock_is_on_the_line_with_the_star(text, expected):
    Path("levels").write_text(text)
    reader = _sampler.MarkedLineReader(_sampler.TableSnapshot("levels"))
    if expected:
        assert reader.read() == expected
    else:
        with pytest.raises(OSError, match=r"No data|Bad message"):
            reader.read()
