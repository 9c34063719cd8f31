"""The role of each column of a table, and the conversion of its chunks to batches."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from errfold.grouping.groups import UNGROUPED, Grouping
from errfold.sources.batch import Batch, assemble_batch
from errfold.tables.model_columns import ModelColumns, build_forecasts
from errfold.tables.table import Chunk, ColumnRequest, TablePartition


class Roles(NamedTuple):
    """The column names of the truth, the models, the weights and the labels."""

    truth: Hashable
    models: list[ModelColumns]
    weights: dict[str, Any] = {}  # keyed by "sample_weight", "lag_points" or "climatology"
    labels: list[Any] = []
    grouping: Grouping = UNGROUPED
    time: Hashable = None  # set if each group's first time is needed
    has_roles_in_messages: bool = True  # "y_true column 'a'" rather than "column 'a'"
    has_forecasts: bool = False  # the plan needs more than a point prediction from each model

    @property
    def cutoff(self) -> Hashable:
        return self.labels[self.grouping.cutoff[0]] if self.grouping.cutoff else None

    @classmethod
    def from_columns(cls, numbers: list[Any], labels: list[Any]) -> "Roles":
        """Return roles that only serve to read the numeric columns `numbers`, and `labels`."""
        models = [ModelColumns(name, name) for name in numbers[1:]]
        return cls(numbers[0], models, labels=labels, has_roles_in_messages=False)

    @property
    def predictions(self) -> list[Any]:
        return [column for model in self.models for column in model.columns]

    def build_request(self, allows_missing: bool) -> ColumnRequest:
        numbers = [self.truth, *self.predictions, *self.weights.values()]
        labels = list(self.labels)
        if self.time is not None:
            labels.append(self.time)
        return ColumnRequest(numbers, labels, allows_missing)

    def build_batch(self, chunk: Chunk, first_row: int = 0) -> Batch:
        truth_prefix = "y_true " if self.has_roles_in_messages else ""
        prediction_prefix = "y_pred " if self.has_roles_in_messages else ""
        labels = {f"column {name!r}": chunk[name] for name in self.labels}
        if self.time is not None:
            labels[f"the time column {self.time!r}"] = chunk[self.time]
        weights_by_role = {}
        for role, name in self.weights.items():
            weights_by_role[role] = {f"{role} column {name!r}": chunk[name]}
        predictions: dict[str, object] = {}
        for name in self.predictions:
            description = f"{prediction_prefix}column {name!r}"
            if description in predictions:  # two models may share a column
                description = f"{description} ({len(predictions)})"
            predictions[description] = chunk[name]
        batch = assemble_batch(
            (f"{truth_prefix}column {self.truth!r}", chunk[self.truth]),
            predictions,
            weights_by_role.get("sample_weight", {}),
            labels,
            self.grouping,
            weights_by_role.get("lag_points", {}) | weights_by_role.get("climatology", {}),
        )
        batch.origin_offset = (first_row,)
        batch.reports_row_numbers = True
        batch.forecasts = build_forecasts(self.models, self.has_forecasts)
        return batch

    def iter_batches(self, *partitions: TablePartition) -> Iterator[Batch]:
        for partition in partitions:
            first_row = partition.first_row
            for chunk in partition.iter_chunks():
                batch = self.build_batch(chunk, first_row)
                if batch.size:
                    yield batch
                    first_row += batch.size
