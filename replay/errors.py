"""Failures that a user can mend. Each message names the place, the cause and the cure."""


class ReplayError(Exception):
    """The work could not be done: the server was not usable, or the machine failed."""

    exit_code = 1


class InputError(ReplayError):
    """A file, flag or argument is wrong."""

    exit_code = 2
