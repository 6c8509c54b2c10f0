"""moneq beside other energy profilers, on the same planted sensors. See The performance page."""

from peers.accuracy import accuracy_sheets
from peers.cost import cost_sheets

__all__ = ["accuracy_sheets", "cost_sheets"]
