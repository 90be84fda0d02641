"""The definition of a timed feature."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


class Remark(str):
    """Text that a timed call may return, which is printed beside its time."""


@dataclass(frozen=True)
class Job:
    """Each phase runs in its own process, in a directory that contains the inputs.

    Attributes:
        sizes: A small size, a typical size and ten times that, in `unit`.
        write_inputs: Writes inputs of a size into the directory. Jobs with the same function share them.
        prepare: Imports and loads, and returns the function to time.
        command: The arguments of `untrain`, with `-o out` where it writes. None if there is no command.
    """

    name: str
    unit: str
    sizes: tuple[int, int, int]
    write_inputs: Callable[[Path, int], None]
    prepare: Callable[[], Callable[[], object]]
    command: str | None
