"""Running the partitions of a call, and merging their states in a fixed order."""

from collections.abc import Callable
from typing import Protocol

from errfold.engine.aggregator import Aggregator
from errfold.engine.job import Job
from errfold.engine.strategy import OutputBlock
from errfold.runtime.reduction import ReductionTree
from errfold.runtime.regions import Region
from errfold.runtime.threads import ShouldContinue, parallel_map
from errfold.state.aggregation import AggregationState

# Receives an output block's region and its merged state, on any thread. Without kept axes, there
# is one block, and its region means nothing.
BlockConsumer = Callable[[Region, AggregationState], None]


class Executor(Protocol):
    def run(self, consume: BlockConsumer) -> None:
        """Aggregate every pair, and pass each block's state to `consume` once it is complete."""


class ThreadExecutor:
    def __init__(
        self,
        job: Job,
        blocks: list[OutputBlock],
        create_aggregator: Callable[[OutputBlock], Aggregator],
    ) -> None:
        self._job, self._blocks, self._create_aggregator = job, blocks, create_aggregator

    def run(self, consume: BlockConsumer) -> None:
        tasks = []
        for block in self._blocks:
            tree = ReductionTree(len(block.partitions), AggregationState.merge)
            tasks += [(block, tree, index) for index in range(len(block.partitions))]
            if not block.partitions:  # a table without rows
                consume(block.region, self._create_aggregator(block).close())

        def aggregate_partition(
            block: OutputBlock, index: int, should_continue: ShouldContinue
        ) -> AggregationState:
            aggregator = self._create_aggregator(block)
            for batch, region in block.partitions[index]():
                if not should_continue():
                    break
                aggregator.add_chunk(batch, region)
            return aggregator.close()

        def run_task(task_index: int, should_continue: ShouldContinue) -> None:
            block, tree, index = tasks[task_index]
            state = tree.add_leaf(index, aggregate_partition(block, index, should_continue))
            if state is not None and should_continue():
                consume(block.region, state)

        parallel_map(run_task, len(tasks), self._job.threads)
