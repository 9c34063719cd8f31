"""Threads, processes and signals, without mocks."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import errfold as ef
from errfold.engine.aggregator import Aggregator
from errfold.grouping.key_kernels import remap_codes
from errfold.runtime import threads
from errfold.runtime.cpu_quota import get_cpu_quota

requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs fork, signals and limits")


@pytest.mark.slow
def test_many_threads_calling_concurrently(rng):
    inputs = [rng.random(size) for size in (20, 5000, 400_000, 700_000) * 6]

    def compute_scores(y):
        return ef.evaluate(y[::-1], 0.5, ["rmse", "medae"]), ef.evaluate(y, 0.5, by=y > 0.3)

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(compute_scores, inputs)) == list(map(compute_scores, inputs))


@pytest.mark.parametrize("grouped", [False, True])
def test_many_threads_updating_one_accumulator(grouped):
    accumulator = ef.Accumulator("mae")

    def update_accumulator(index):
        y = np.full(200_000 if index % 50 == 0 else 10, float(index))
        target = ef.Accumulator("mae") if index % 3 == 0 else accumulator
        target.update(y, 0, by=np.full(y.size, index % 7) if grouped else None)
        if target is not accumulator:
            accumulator.merge(target).result()
        return y.size, y.sum()

    with ThreadPoolExecutor(8) as pool:
        size, total = np.sum(list(pool.map(update_accumulator, range(600))), axis=0)
    result = accumulator.result()
    assert np.sum(result.count) == size
    assert np.sum(result["mae"] * result.count) == pytest.approx(total, rel=1e-14)


@requires_posix
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_process_pools_after_the_parent_has_used_threads(python, method):
    script = """
        import atexit, multiprocessing, sys
        import numpy as np
        import errfold as ef

        def score(value):
            return ef.mae(np.full(2_000_000, value), 0.0, threads=4)

        if __name__ == "__main__":
            score(1.0)
            with multiprocessing.get_context(sys.argv[1]).Pool(2) as pool:
                print(pool.map(score, [2.0, 3.0, 4.0]))
            atexit.register(lambda: print(score(5.0)))
        """
    assert python(script, method).split("\n") == ["[2.0, 3.0, 4.0]", "5.0"]


def test_exit_does_not_wait_for_a_daemon_thread(python):
    script = """
        import threading, time
        import numpy as np
        import errfold as ef

        ef.mae([1.0], 0.0)
        huge_array = np.broadcast_to(1.0, 10**14)
        threading.Thread(target=lambda: ef.mae(huge_array, 0.0, threads=3), daemon=True).start()
        time.sleep(0.3)
        print("done")
        """
    assert python(script) == "done"


@requires_posix
def test_ctrl_c_stops_a_run_and_leaves_the_accumulator_unchanged(python):
    script = """
        import os, signal, threading, time
        import numpy as np
        import errfold as ef

        signal.signal(signal.SIGINT, signal.default_int_handler)
        accumulator = ef.Accumulator("mae").update([2.0], [0.0])
        signal_times = []

        def send_interrupt():
            signal_times.append(time.monotonic())
            os.kill(os.getpid(), signal.SIGINT)

        threading.Timer(0.3, send_interrupt).start()
        try:
            accumulator.update(np.broadcast_to(1.0, 10**13), 0.0)
        except KeyboardInterrupt:
            delay, result = time.monotonic() - signal_times[0], accumulator.result()
            print(delay < 0.5, result["mae"], result.count)
        """
    assert python(script) == "True 2.0 1"


def test_a_file_that_shrinks_during_the_run(tmp_path, monkeypatch):
    np.save(path := tmp_path / "y.npy", np.ones(1_000_000))
    add_chunk = Aggregator.add_chunk
    monkeypatch.setattr(
        Aggregator,
        "add_chunk",
        lambda *arguments: (add_chunk(*arguments), os.truncate(path, 2_000_000)),
    )
    with pytest.raises(ValueError, match="truncated or changed"):
        ef.mae(path, 0)


@pytest.mark.slow
def test_more_than_2_to_the_32_pairs():
    values = np.int8([[1], [1], [1], [0]])
    truth, p = (np.broadcast_to(array, (4, 1_500_000_000)) for array in (np.int8(0), values))
    with pytest.warns(ef.UndefinedSMAPEWarning):
        result = ef.evaluate(truth, p, "smape", max_indices=2)
    assert (result["smape"], result.count) == (75, 6_000_000_000)
    assert result.undefined["smape"].count == 1_500_000_000
    assert result.undefined["smape"].indices.tolist() == [4_500_000_000, 4_500_000_001]


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_the_default_thread_count(python):
    script = """
        import os, sys, threading
        import numpy as np
        import errfold as ef

        if sys.argv[1:]:
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        ef.mae(np.ones(5_000_000), 0.0)
        print(threading.active_count())
        """
    assert (
        python(script, "pinned")
        == python(script, env={**os.environ, "NUMBA_NUM_THREADS": "1"})
        == "1"
    )
    assert (python(script, env={**os.environ, "NUMBA_NUM_THREADS": "2"}) == "2") == (
        len(os.sched_getaffinity(0)) > 1
    )


@pytest.mark.parametrize(
    ("cgroups", "files", "quota"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/pod/task", {"pod/cpu.max": "150000 100000", "pod/task/cpu.max": "max 100000"}, 2),
        (
            "3:cpu,cpuacct:/docker/a",
            {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
            1,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, sys.maxsize),
    ],
)
def test_a_containers_quota(tmp_path, monkeypatch, cgroups, files, quota):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": cgroups, **contents}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert get_cpu_quota(tmp_path) == quota
    monkeypatch.setattr(threads, "get_cpu_quota", lambda: 1)
    assert threads.resolve_thread_count(None) == 1


def test_the_suite_checks_every_kernel_call():
    codes = np.zeros(4, np.int32)
    for arguments in [(codes.astype(np.int64), codes), (codes[::2], codes), (codes + 4, codes)]:
        with pytest.raises(AssertionError, match="remap_codes"):
            remap_codes(*arguments)


def test_small_models_share_their_undefined_indices_and_their_omissions(either_path):
    y = np.array([0.0, 0, 1, 0])
    models = {"a": np.array([0.0, 1, 1, 0]), "b": np.array([1.0, 0, 3, 0])}
    with pytest.warns(ef.UndefinedSMAPEWarning):
        result = ef.evaluate(y, models, "smape", max_indices=2)
    assert result["smape"].tolist() == [25, 37.5]
    assert (result.undefined["smape"].count, [*result.undefined["smape"].indices]) == (4, [0, 1])
    models["a"][2] = np.nan
    assert ef.evaluate(y, models, "mae", nan_policy="omit")["mae"].tolist() == [1 / 3] * 2
