"""Errors that the user can mend, which are shown as one message instead of a traceback."""


class UserError(Exception):
    """Bad input. The message names the flag or file, what was given, and what would work."""
