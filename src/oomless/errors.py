"""Errors that reach the user as one message."""


class OomlessError(Exception):
    """A wrong call or an unfit machine. The message names the cause and the way out."""

    exit_code = 2
