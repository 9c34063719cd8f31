"""Copy-on-write for `first + later`, so that `sum` does not copy each intermediate total."""

import copy
import threading
import weakref

from errfold.state.aggregation import AggregationState, UndoLog


class _SharedState:
    """A state that was merged into in place, and the undo log that reverts the merge."""

    def __init__(self, state: AggregationState, undo_log: UndoLog) -> None:
        self.before = state
        self.after = state
        self.undo_log = undo_log
        self.lock = threading.Lock()
        self.versions: weakref.WeakSet[StateVersion] = weakref.WeakSet()


class StateVersion:
    """The state before or after a merge in place. It is copied only if both are still in use."""

    def __init__(self, shared: _SharedState, is_before: bool) -> None:
        self._shared = shared
        self._is_before = is_before
        shared.versions.add(self)

    def resolve(self) -> AggregationState:
        """Return this version as a state that the other version does not refer to."""
        shared = self._shared
        with shared.lock:
            if shared.before is shared.after and len(shared.versions) > 1:
                shared.after = copy.deepcopy(shared.after)
            if not self._is_before:
                return shared.after
            roll_back(shared.undo_log)
            return shared.before


def create_versions(
    state: AggregationState, undo_log: UndoLog
) -> tuple[StateVersion, StateVersion]:
    """Return the versions of `state` before and after the changes that `undo_log` will record."""
    shared = _SharedState(state, undo_log)
    return StateVersion(shared, is_before=True), StateVersion(shared, is_before=False)


def roll_back(undo_log: UndoLog) -> None:
    """Run and remove the steps, last first. After an interrupt, another call completes them."""
    while undo_log:
        undo_log[-1]()
        undo_log.pop()
