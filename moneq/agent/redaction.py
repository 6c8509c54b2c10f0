"""Keeps secrets out of the file. A shell puts a variable's value where the user typed its name."""

import os
import re

_HIDDEN = "***"
_SECRET_WORDS = r"token|secret|passw|passphrase|credential|cookie|jwt|api.?key"
_SECRET_NAME = rf"{_SECRET_WORDS}|(?:\b|_)(?:key|auth|pass|pw)(?:\b|_)"
_SECRET_OPTION = r"--?[\w-]*(?:token|secret|password|passwd|passphrase|api.?key)"
# A shorter value is a switch or a count, and hiding it would only spoil other words.
_MIN_SECRET_LENGTH = 6


def redact(text: str) -> str:
    """Hides the values of variables that are named like secrets, and passwords in URLs."""
    secrets = [
        value
        for name, value in os.environ.items()
        if len(value) >= _MIN_SECRET_LENGTH and value in text
        if not os.path.exists(value) and re.search(_SECRET_NAME, name, re.IGNORECASE)
    ]
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, _HIDDEN)
    return re.sub(r"(://[^/:@\s]*:)[^/@\s]+@", rf"\1{_HIDDEN}@", text) if "://" in text else text


def redact_command(words: list[str]) -> list[str]:
    """Redacts each word, and options such as --password, which no variable need have held."""
    redacted, is_next_secret = [], False
    for word in words:
        option, equals, _ = word.partition("=")
        is_option = option[:1] == "-" and re.fullmatch(_SECRET_OPTION, option, re.IGNORECASE)
        if is_next_secret and not word.startswith("-"):
            word = _HIDDEN
        elif is_option and equals:
            word = f"{option}={_HIDDEN}"
        redacted.append(redact(word))
        is_next_secret = bool(is_option) and not equals
    return redacted
