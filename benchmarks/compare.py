"""Times errfold at a commit beside the working tree, and checks that their results agree.

Each version runs in its own process with its own kernel cache, on the same data, in interleaved
turns. A ratio above 1 means that the working tree is slower. A case that fails at the commit is
reported as unsupported. The exit status is 1 if results differ or only the working tree fails.
Sources and caches are kept in .benchmarks/, which can be deleted. Requires Linux or macOS.
"""

import argparse
import contextlib
import io
import statistics
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

from agreement import TOLERANCES, DisagreementError, assert_agreement
from cases import select_cases
from timing import format_duration, run_interleaved
from worker import Worker, WorkerError

REPOSITORY = Path(__file__).resolve().parent.parent
STATE_DIRECTORY = REPOSITORY / ".benchmarks"
TURN_COUNT, BUDGET_SECONDS = 12, 2
MAX_RATIO_WITHIN_NOISE = 1.1


@dataclass
class Comparison:
    commit_seconds: float | None = None
    tree_seconds: float | None = None
    ratio: float | None = None
    note: str = ""
    has_failed: bool = False


def run_git(*arguments):
    command = ["git", "-C", REPOSITORY, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def extract_commit(revision):
    """Return a directory that contains the `src` directory of `revision`."""
    commit_hash = run_git("rev-parse", "--verify", f"{revision}^{{commit}}").decode().strip()
    directory = STATE_DIRECTORY / commit_hash
    if not (directory / "src").exists():
        directory.mkdir(parents=True, exist_ok=True)
        archive = io.BytesIO(run_git("archive", commit_hash, "src"))
        # The rename is atomic, so an interrupted run leaves no incomplete source tree.
        with tempfile.TemporaryDirectory(dir=directory) as staging_directory:
            with tarfile.open(fileobj=archive) as tar:
                tar.extractall(staging_directory, filter="data")
            Path(staging_directory, "src").rename(directory / "src")
    return directory


def compare_case(title, commit_worker, tree_worker, options):
    commit_error = None
    try:
        commit_scores, _ = commit_worker.load_case(title, options)
    except WorkerError as error:
        commit_error = error
    try:
        tree_scores, dtype = tree_worker.load_case(title, options)
    except WorkerError as error:
        if commit_error:
            return Comparison(note=f"unsupported by both: {error}")
        return Comparison(note=f"FAILED in the working tree: {error}", has_failed=True)
    if commit_error:
        run_interleaved([tree_worker], TURN_COUNT, BUDGET_SECONDS)
        note = f"unsupported at the commit: {commit_error}"
        return Comparison(tree_seconds=min(tree_worker.samples), note=note)
    try:
        assert_agreement("the working tree", tree_scores, commit_scores, TOLERANCES[dtype])
        run_interleaved([commit_worker, tree_worker], TURN_COUNT, BUDGET_SECONDS)
    except (DisagreementError, WorkerError) as error:
        return Comparison(note=f"FAILED: {error}", has_failed=True)
    commit_seconds, tree_seconds = min(commit_worker.samples), min(tree_worker.samples)
    ratio = tree_seconds / commit_seconds
    note = "slower" if ratio > MAX_RATIO_WITHIN_NOISE else ""
    return Comparison(commit_seconds, tree_seconds, ratio, note)


def format_row(title, comparison):
    cells = [title]
    for seconds in (comparison.commit_seconds, comparison.tree_seconds):
        cells.append("" if seconds is None else format_duration(seconds))
    cells.append("" if comparison.ratio is None else f"{comparison.ratio:.2f}")
    return [*cells, comparison.note]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="any Git revision")
    parser.add_argument("--cases", default="", metavar="REGEX", help="run only the matching titles")
    parser.add_argument("--threads", type=int, help="pass this `threads` to both versions")
    arguments = parser.parse_args()
    options = {} if arguments.threads is None else {"threads": arguments.threads}
    cases = select_cases(arguments.cases)
    if not cases:
        parser.error(f"--cases {arguments.cases!r} matches no title")
    try:
        commit_directory = extract_commit(arguments.commit)
    except subprocess.CalledProcessError:
        parser.error(f"cannot read src/ at commit {arguments.commit!r}")

    title_width = max(len(case.title) for case in cases)
    row_format = f"{{:{title_width}}}  {{:>12}}  {{:>12}}  {{:>5}}  {{}}"
    print(row_format.format("case", arguments.commit[:12], "working tree", "ratio", "").rstrip())
    comparisons = []
    commit_worker = Worker(commit_directory / "src", commit_directory / "kernels")
    tree_worker = Worker(REPOSITORY / "src", STATE_DIRECTORY / "working-tree" / "kernels")
    with contextlib.closing(commit_worker), contextlib.closing(tree_worker):
        for case in cases:
            comparison = compare_case(case.title, commit_worker, tree_worker, options)
            comparisons.append(comparison)
            print(row_format.format(*format_row(case.title, comparison)).rstrip(), flush=True)

    if ratios := [comparison.ratio for comparison in comparisons if comparison.ratio]:
        mean = statistics.geometric_mean(ratios)
        print(f"Cases that agree: {len(ratios)} of {len(cases)}. Geometric mean ratio: {mean:.2f}")
    sys.exit(int(any(comparison.has_failed for comparison in comparisons)))


if __name__ == "__main__":
    main()
