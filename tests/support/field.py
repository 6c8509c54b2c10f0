"""Where the captures from real machines are. Tests that need them skip without."""

import os
from pathlib import Path

FIELD = os.environ.get("FIELD_DATA") and Path(os.environ["FIELD_DATA"]).resolve()
