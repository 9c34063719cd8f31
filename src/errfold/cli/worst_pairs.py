"""Printing the worst pairs after the scores, for `--worst`."""

from errfold.output import rendering
from errfold.output.frames import Columns
from errfold.output.worst_pairs import Worst, WorstPairs, WorstPairsByModel, build_worst_columns


def name_single_model(worst: Worst | None, name: str) -> Worst | None:
    """Name the pairs of a single prediction, since the command always prints a model column."""
    return WorstPairsByModel({name: worst}) if isinstance(worst, WorstPairs) else worst


def format_output(format_name: str, scores: Columns, worst: Worst | None, count: int | None) -> str:
    """Return the scores, and if `count` is given, that many worst pairs of each model."""
    format_table = rendering.FORMATS[format_name]
    scores_text = format_table(scores)
    if count is None or worst is None:
        return scores_text
    worst_text = format_table(build_worst_columns(worst, count))
    if format_name == "json":
        return f'{{"scores": {scores_text},\n"worst": {worst_text}}}'
    return f"{scores_text}\n\n{worst_text}"
