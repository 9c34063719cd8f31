"""Assigning a slot to each term, and generating the source code that fills the slots."""

import functools
from collections.abc import Hashable, Iterable

from errfold.kernels.spec import BASE_SLOT_NAMES, Program, Slots
from errfold.metrics.ranking_terms import find_ranking_slots
from errfold.metrics.terms import Covariance, SlotKind, Term, TermFunction, Undefined, Variable

_PAIR_ARGUMENTS = ("y", "p", "position", "remaining")


class Layout:
    """The slots that `terms` need, without duplicates."""

    def __init__(self, terms: Iterable[Term], has_quantiles: bool) -> None:
        self._has_quantiles = has_quantiles
        distinct = {term.name: term for term in terms if term.name not in BASE_SLOT_NAMES}
        self.terms = sorted(distinct.values(), key=lambda term: term.sort_key)
        self._variables = [term for term in self.terms if isinstance(term, Variable)]
        term_names = [term.name for term in self.terms]
        self._centre_names = [variable.centre_name for variable in self._variables]
        self.names = (*BASE_SLOT_NAMES, *term_names, *self._centre_names)
        self.slots = self._build_slots()
        self.undefined = {term.kind: term for term in self.terms if isinstance(term, Undefined)}
        self.counters = dict(zip(self.undefined, self.slots.counters, strict=True))

        # Formatting the expressions appends to these, in the order in which a kernel takes them.
        self.others: list[Hashable] = []
        self.parameters: tuple[float, ...] = ()
        self._functions: list[TermFunction] = []
        self._expressions = [
            term.format_expression(self._format_value(term)) for term in self.terms
        ]

    @functools.cached_property
    def program(self) -> Program:
        values = [self._format_call(variable, centre="0.0") for variable in self._variables]
        arguments = self.slots, self._functions, self._expressions, values, len(self.parameters)
        return Program(*arguments, find_ranking_slots(self.names))

    def _build_slots(self) -> Slots:
        variables = []
        products = []
        unweighted_centres = []
        for term in self.terms:
            if isinstance(term, Variable):
                variance_slot = self.names.index(term.variance.name)
                variables.append((*self._get_variable_slots(term), variance_slot))
                if not term.is_weighted:
                    unweighted_centres.append(self.names.index(term.centre_name))
            elif isinstance(term, Covariance):
                first_slots, second_slots = map(self._get_variable_slots, term.factors)
                products.append((self.names.index(term.name), *first_slots, *second_slots))
        return Slots(
            self._count_slots_through(SlotKind.SUM),
            self._count_slots_through(SlotKind.COUNTER),
            self._count_slots_through(SlotKind.MAXIMUM),
            len(self.names),
            tuple(variables),
            tuple(products),
            self._get_slope_slots("remaining"),
            self._get_slope_slots("position"),
            tuple(unweighted_centres),
        )

    def _count_slots_through(self, last_kind: SlotKind) -> int:
        return len(BASE_SLOT_NAMES) + sum(term.slot_kind <= last_kind for term in self.terms)

    def _get_variable_slots(self, variable: Variable) -> tuple[int, int]:
        """Return the slots of the centre and of the deviations."""
        return self.names.index(variable.centre_name), self.names.index(variable.name)

    def _get_slope_slots(self, argument: str) -> tuple[tuple[int, int], ...]:
        """Return the slots of each term that takes `argument`, and of its slope."""
        slots = []
        for term in self.terms:
            if term.slope and argument in term.arguments:
                slots.append((self.names.index(term.name), self.names.index(term.slope.name)))
        return tuple(slots)

    def _format_value(self, term: Term) -> str:
        if isinstance(term, Covariance):
            return " * ".join(map(self._format_value, term.factors))
        if isinstance(term, Variable):
            index = self._centre_names.index(term.centre_name)
            return self._format_call(term, centre=f"centres[{index}]")
        conditions = []
        for bound in term.domain:
            argument = self._format_argument(bound.argument)
            conditions.append(f"({argument} >= {self._format_argument(bound.min_float)})")
        call = self._format_call(term)
        if not conditions:
            return call
        # Adding NaN, rather than selecting it, leaves no branch around an expensive term.
        return f"({call} + (0.0 if {' & '.join(conditions)} else nan))"

    def _format_call(self, term: Term, **argument_code: str) -> str:
        """Return a call of the term's function. `argument_code` overrides some arguments."""
        if term.function not in self._functions:
            self._functions.append(term.function)
        arguments = []
        for name in term.arguments:
            if name in argument_code:
                arguments.append(argument_code[name])
            else:
                arguments.append(self._format_argument(term.get_source(name, self._has_quantiles)))
        return f"f{self._functions.index(term.function)}({', '.join(arguments)})"

    def _format_argument(self, source: Hashable) -> str:
        if isinstance(source, float):
            self.parameters += (source,)
            return f"parameters[{len(self.parameters) - 1}]"
        if source in _PAIR_ARGUMENTS:
            return str(source)
        if source not in self.others:
            self.others.append(source)
        return f"others[{self.others.index(source)}]"
