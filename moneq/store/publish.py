"""Pages, pictures and exports appear whole or not at all, and never in place of a run."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import h5py

from moneq.common.errors import Error, cause


@contextmanager
def replacing(path: str) -> Iterator[str]:
    """Yields a name to write to, with the same suffix. It becomes `path` if all goes well."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise Error(f"{path} is not a plain file. Give the name of a file to write.")
    target = os.path.realpath(path)
    try:
        if os.path.exists(target) and h5py.is_hdf5(target):
            raise Error(f"{path} may hold a run, so it is not replaced. Give another name.")
        with tempfile.TemporaryDirectory(prefix=".moneq-", dir=os.path.dirname(target)) as folder:
            draft = os.path.join(folder, os.path.basename(path))
            yield draft
            os.replace(draft, target)
    except OSError as error:
        raise Error(f"cannot write {path} ({cause(error)}). Name another place.") from None
