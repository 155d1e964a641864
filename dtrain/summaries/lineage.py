"""The lineage of an evolving study: which member went on from which, at which step, and with which values."""

from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from dtrain.errors import Error
from dtrain.utils.files import explain_write_errors, replace_file

LINEAGES_FOLDER = "lineages"


class MemberRun(BaseModel):
    """One of a member's trials. It has one for each seed and fold."""

    folder: str  # its name in the study's folder
    step: int = 0  # at which it was forked from the parent's trial of the same seed and fold
    schedule: list[list[Any]] = []  # the changes that it and its ancestors were given, as the setting takes them


class Member(BaseModel):
    """One member of the population. Its number is its index in the lineage."""

    values: dict[str, Any]  # of the swept settings, for as long as the member trains
    parent: int | None = None  # the member whose state it went on from
    born: int = 0  # how many rounds had ended by then
    runs: list[MemberRun]


class Round(BaseModel):
    """The outcome of a round."""

    scores: dict[int, float | None]  # of the members that took part, at its end; None for one that failed
    replaced: list[int]  # the members that train no further


class Lineage(BaseModel):
    """All the members that a population has had, and the rounds that have ended in a selection."""

    members: list[Member]
    rounds: list[Round] = []

    @property
    def replaced(self) -> dict[int, int]:
        """The members that have been replaced, each with the number of its last round, counted from 1."""
        return {member: number for number, ended in enumerate(self.rounds, 1) for member in ended.replaced}

    @property
    def population(self) -> list[int]:
        """The members that have not been replaced."""
        replaced = self.replaced
        return [member for member in range(len(self.members)) if member not in replaced]

    def find(self, folder: str) -> tuple[int, int]:
        """The member that a trial belongs to, and the trial's index among its runs."""
        return next(
            (number, index)
            for number, member in enumerate(self.members)
            for index, run in enumerate(member.runs)
            if run.folder == folder
        )

    def line_of_descent(self, number: int) -> list[int]:
        """The numbers of a member's ancestors, the earliest first, and then its own."""
        parent = self.members[number].parent
        return [number] if parent is None else [*self.line_of_descent(parent), number]

    def ancestry(self, number: int) -> list[Member]:
        return [self.members[ancestor] for ancestor in self.line_of_descent(number)]

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError:
            raise Error(f"{path} is damaged. Restore it, or start the study anew in another model_dir.") from None

    def write(self, path: Path) -> None:
        with explain_write_errors(path.parent):
            path.parent.mkdir(exist_ok=True)
            replace_file(path, self.model_dump_json().encode(), sync=True)
