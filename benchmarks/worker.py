"""A process that times one version of errfold, and the class through which it is controlled."""

import gc
import multiprocessing
import os
import subprocess
import sys
import warnings
from multiprocessing.connection import Connection
from pathlib import Path

from agreement import extract_scores
from cases import CASES
from timing import Timer

import errfold


class WorkerError(Exception):
    """The case raised an exception in the worker process, or that process exited."""


class Worker:
    """A process that imports errfold from `source_directory`. It has `Timer`'s interface."""

    def __init__(self, source_directory, cache_directory):
        self.source_directory, self.cache_directory = source_directory, cache_directory
        self.samples = []
        self._start_process()

    def _start_process(self):
        environment = os.environ | {
            "PYTHONPATH": str(self.source_directory),
            "NUMBA_CACHE_DIR": str(self.cache_directory),
        }
        self._connection, child_connection = multiprocessing.Pipe()
        with child_connection:
            descriptor = child_connection.fileno()
            command = [sys.executable, __file__, str(descriptor)]
            self._process = subprocess.Popen(command, env=environment, pass_fds=[descriptor])

    def close(self):
        self._connection.close()
        self._process.wait()

    def _request(self, method, *arguments):
        try:
            self._connection.send((method, arguments))
            response = self._connection.recv()
        except (EOFError, ConnectionError):
            self.close()
            status = self._process.returncode
            self._start_process()
            raise WorkerError(f"the process exited with status {status}") from None
        if isinstance(response, str):
            raise WorkerError(response)
        self.samples, result = response
        return result

    def load_case(self, title, options):
        """Build the case's input and run the first turn. Return its scores and its dtype."""
        return self._request("load_case", title, options)

    def run_turn(self):
        self._request("run_turn")


class _Server:
    def load_case(self, title, options):
        self.workload = self.timer = None
        gc.unfreeze()  # Releases the previous case's input.
        gc.collect()
        case = next(case for case in CASES if case.title == title)
        self.workload = case.create_workload()
        self.timer = Timer(self.workload.prepare_errfold(**options))
        gc.freeze()
        return extract_scores(self.timer.call, self.timer.run_first_turn()), self.workload.dtype

    def run_turn(self):
        self.timer.run_turn()


def serve_requests(connection):
    """Answer each request with (samples, result) or with an error message, until end of file."""
    server = _Server()
    while True:
        try:
            method, arguments = connection.recv()
        except EOFError:
            return
        try:
            result = getattr(server, method)(*arguments)
        except Exception as error:
            connection.send(f"{type(error).__name__}: {error}".splitlines()[0])
        else:
            connection.send((server.timer.samples, result))


if __name__ == "__main__":
    if not Path(errfold.__file__).is_relative_to(os.environ["PYTHONPATH"]):
        sys.exit(f"errfold was imported from {errfold.__file__}, not from PYTHONPATH")
    warnings.simplefilter("ignore")
    serve_requests(Connection(int(sys.argv[1])))
