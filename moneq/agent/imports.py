"""Imports what the agent needs from outside the standard library."""

import os
import sys
from importlib import import_module
from types import ModuleType


def add_installed_path() -> None:
    """Gives a native program's agent the installed packages.

    PYTHONPATH may be meant for another Python, so it goes last.
    """
    if "site" not in sys.modules:
        import_module("site").main()
        sys.path += filter(os.path.isabs, os.environ.get("PYTHONPATH", "").split(os.pathsep))


def import_installed(name: str) -> ModuleType:
    """Imports a module, with the help of `site` if it cannot be found without."""
    try:
        return import_module(name)
    except ImportError:
        if not sys.flags.no_site or "site" in sys.modules:
            raise
        # The agent starts without site, which some ways of installing a package rely on.
        import_module("site").main()
        return import_module(name)
