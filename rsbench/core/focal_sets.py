"""The family of class sets on which a random-set model puts its mass."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rsbench.core.errors import InputError

MAX_SETS = 10_000  # the belief head holds a square matrix of this side


@dataclass(frozen=True, init=False)
class FocalSets:
    """The N singletons, then the compound sets by size and by class. Column k of a head is ``sets[k]``.

    ``FocalSets(3, [(1, 2)])`` is the family {0}, {1}, {2}, {1, 2}.
    """

    n_classes: int
    compound: tuple[tuple[int, ...], ...]

    def __init__(self, n_classes: int, compound: Iterable[Sequence[int]] = ()) -> None:
        sets = {tuple(sorted({int(member) for member in members})) for members in compound}
        if n_classes < 2:
            raise InputError(f"Focal sets need at least 2 classes, not {n_classes}.")
        for members in sets:
            if len(members) < 2 or members[0] < 0 or members[-1] >= n_classes:
                raise InputError(
                    f"A compound set needs two or more different classes from 0 to {n_classes - 1}, not {members}."
                )
        if n_classes + len(sets) > MAX_SETS:
            raise InputError(f"{n_classes + len(sets)} focal sets are too many; the limit is {MAX_SETS}.")
        object.__setattr__(self, "n_classes", n_classes)
        object.__setattr__(self, "compound", tuple(sorted(sets, key=lambda members: (len(members), members))))

    def __len__(self) -> int:
        return self.n_classes + len(self.compound)

    @property
    def sets(self) -> tuple[tuple[int, ...], ...]:
        return tuple((k,) for k in range(self.n_classes)) + self.compound

    def with_full_set(self) -> "FocalSets":
        """This family and the set of all classes, which comes last."""
        return FocalSets(self.n_classes, [*self.compound, range(self.n_classes)])

    def membership(self) -> Tensor:
        """[F, N]: 1 where the set holds the class."""
        matrix = torch.zeros(len(self), self.n_classes)
        for row, members in enumerate(self.sets):
            matrix[row, list(members)] = 1
        return matrix

    def subsets(self) -> Tensor:
        """ζ, [F, F]: 1 where set j lies within set i, so that Bel = ζ·m. It is lower triangular."""
        membership = self.membership()
        return (membership @ membership.T == membership.sum(1)).float()
