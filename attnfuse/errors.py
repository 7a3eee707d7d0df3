"""Errors that the command shows as one line."""


class ModelError(ValueError):
    """MODEL cannot be loaded. The message is one line."""


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
