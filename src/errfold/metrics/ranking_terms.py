"""The terms that the option `worst` adds to a plan."""

from errfold.metrics.errors import SQUARED_ERROR
from errfold.metrics.terms import Maximum


class _WeightedMaximum(Maximum):
    def format_expression(self, value_code: str) -> str:
        return f"weight * {value_code}"


RANKING_TERMS = (SQUARED_ERROR, _WeightedMaximum("max_weighted_square", SQUARED_ERROR.function))


def find_ranking_slots(slot_names: tuple[str, ...]) -> tuple[int, int] | None:
    """Return the slots of the sum and the maximum of the weighted squared errors, if both exist."""
    total, maximum = RANKING_TERMS
    if maximum.name not in slot_names:
        return None
    return slot_names.index(total.name), slot_names.index(maximum.name)
