"""Errors that the command shows as one line."""


class ModelError(ValueError):
    """MODEL cannot be loaded. The message is one line."""


def first_line(error: BaseException) -> str:
    """Returns the first line of an error's message, joined to any lines that it announces by ending in a colon."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    count = next((at for at, line in enumerate(lines, 1) if not line.endswith(":")), len(lines))
    return " ".join(lines[:count]) or type(error).__name__
