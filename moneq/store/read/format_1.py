"""What a reader must work out for a file of format version 1."""

from moneq.common.diagnostics import Code, Diagnostic

# It keeps only a warning's text. These phrases tell the codes that anything depends on, so the
# warnings that have them cannot be reworded while this format is written.
_PHRASES = {
    "no power was measured.": Code.ESTIMATED,
    "too short for the sensors:": Code.TOO_SHORT,
    "have a whole-node meter in use": Code.PARTLY_METERED,
}


def diagnostic(text: str) -> Diagnostic:
    """Returns the diagnostic that a row of the table `warnings` was written from."""
    codes = (code for phrase, code in _PHRASES.items() if phrase in text)
    return Diagnostic(next(codes, Code.UNKNOWN), text)
