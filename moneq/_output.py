"""Names on the file system around a run's output. No earlier file is ever overwritten."""

import itertools
import os
from collections.abc import Iterator
from contextlib import suppress

PARTS_SUFFIX = ".parts"


def parts_folder(output: str, run_id: str) -> str:
    """Where nodes leave their bundles when there is no gather."""
    return f"{output}.{run_id}{PARTS_SUFFIX}"


def departure_marker(output: str, run_id: str) -> str:
    """Exists once some rank is certain never to join the gather."""
    return os.path.join(parts_folder(output, run_id), "rank-left")


def temporary_name(output: str, run_id: str) -> str:
    return f"{output}.{run_id}.tmp"


def numbered_names(path: str) -> Iterator[str]:
    """`run.h5`, `run.1.h5`, `run.2.h5` and so on."""
    yield path
    stem, suffix = os.path.splitext(path)
    for number in itertools.count(1):
        yield f"{stem}.{number}{suffix}"


def move_to_free_name(source: str, wanted: str) -> str:
    """Moves a file to the first free one of the numbered names, and returns that."""
    return next(name for name in numbered_names(wanted) if move_if_free(source, name))


def move_if_free(source: str, target: str) -> bool:
    try:
        os.link(source, target)  # Unlike rename, it fails if another job was first.
    except FileExistsError:
        return False
    except OSError:  # Some file systems have no hard links.
        if os.path.lexists(target):
            return False
        os.rename(source, target)
    else:
        with suppress(FileNotFoundError):
            os.unlink(source)
    return True


def remove_folder(path: str) -> None:
    """Removes a flat folder of ours, as far as that is possible."""
    with suppress(OSError):
        for entry in os.listdir(path):
            with suppress(FileNotFoundError):
                os.unlink(os.path.join(path, entry))
        os.rmdir(path)
