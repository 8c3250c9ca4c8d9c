"""The two outcomes of a check."""

from __future__ import annotations

from typing import NamedTuple

MODES = ("forward", "reverse")


class GradcheckError(AssertionError):
    """A derivative is wrong, or the function does not allow it to be checked.

    The message names the entry of the Jacobian, and both values.

    Examples:
        >>> import crossgrad as cg, torch
        >>> halved = cg.wrap("torch", "numpy", vjp=lambda args, out, seed: (args[0] * seed,))
        >>> try:
        ...     cg.gradcheck(halved(lambda x: x * x), torch.tensor([3.0]), modes=["reverse"])
        ... except cg.GradcheckError as error:
        ...     print(error)
        gradcheck(<lambda>): ... is wrong: reverse mode gives 3, but finite differences give ...
    """

    __module__ = "crossgrad"


class Report(NamedTuple):
    """What a successful check covered."""

    function: str
    framework: str
    order: int
    modes: tuple[str, ...]
    comparisons: int
    resolution: dict[str, float]
    """Per input: about the least relative error in its first derivatives that would fail."""

    def __str__(self) -> str:
        text = (
            f"gradcheck({self.function}) passed in {self.framework}: order {self.order}, "
            f"{' and '.join(self.modes)} mode, {self.comparisons:,} comparisons"
        )
        if self.resolution:
            text += f", resolution {max(self.resolution.values()):.1e}"
        return text
