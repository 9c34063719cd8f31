"""Splitting the arguments of a call on xarray Datasets into those of each variable."""

from collections.abc import Hashable, Mapping

from errfold.errors import InputError, create_unknown_name_error
from errfold.sources.distributions import DISTRIBUTIONS, Ensemble, Quantiles
from errfold.sources.named_arrays import is_dataset

# The data arguments of one call, by the names of their parameters.
type Arguments = dict[str, object]


def split_datasets(arguments: Arguments) -> dict[str, Arguments]:
    """Return the arguments for each variable of the predictions. The truth may have others too."""
    y_pred = arguments["y_pred"]
    models = y_pred if isinstance(y_pred, Mapping) and not is_dataset(y_pred) else {None: y_pred}
    names: dict[Hashable, None] = {}
    for model in models.values():
        dataset = model.values if isinstance(model, DISTRIBUTIONS) else model
        if not is_dataset(dataset):
            raise InputError(
                "{y_true} is a Dataset but {y_pred} is a {type_name}: pass two Datasets, or one "
                "of its variables",
                type_name=type(dataset).__name__,
            )
        names |= dict.fromkeys(dataset)
    if not names:
        raise InputError("the input is empty: {y_pred} has no variables")
    climatology = arguments.get("climatology")
    if len(names) > 1 and climatology is not None and not is_dataset(climatology):
        raise InputError("{climatology} must be a Dataset, with each variable of {y_pred}")
    variables = {}
    for name in names:
        variables[str(name)] = {
            role: _select_variable(role, value, name) for role, value in arguments.items()
        }
    return variables


def _select_variable(role: str, value: object, name: Hashable) -> object:
    if is_dataset(value):
        if name not in value.data_vars:
            error = create_unknown_name_error("variable", name, value.data_vars)
            raise InputError("{role:argument}: {error}", role=role, error=error)
        return value[name]
    if isinstance(value, Ensemble):
        return Ensemble(_select_variable(role, value.values, name), value.axis)
    if isinstance(value, Quantiles):
        values = _select_variable(role, value.values, name)
        return Quantiles(values, value.levels or None, axis=value.axis)
    if isinstance(value, Mapping):
        return {key: _select_variable(role, item, name) for key, item in value.items()}
    return value
