"""The one exception that means "your input is wrong", as opposed to "this program is"."""

from typing import NamedTuple


class Argument(NamedTuple):
    """An argument that a message names, as it is typed in Python and as it is in a shell."""

    python: str
    flag: str

    def __str__(self) -> str:
        return self.python


class InputError(ValueError):
    """Bad input. The message is one line: what is wrong, where, and what to do. Commands exit 2 on it.

    To name an argument, give the message in pieces: `InputError("Give ", Argument("`model`", "--model"), ".")`.
    """

    def __str__(self) -> str:
        return "".join(map(str, self.args))

    @property
    def in_shell(self) -> str:
        """The message with flags in place of Python's arguments."""
        return "".join(part.flag if isinstance(part, Argument) else str(part) for part in self.args)
