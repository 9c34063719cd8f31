import json
import os
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest

import errfold as ef

pytestmark = pytest.mark.filterwarnings("ignore::errfold.UndefinedMetricWarning")

NAMES = ["bias", "smape", "mape", "r2", "max_error", "p90ae_approx"]
DATA = Path(__file__).parent / "data"


def generate_chunks(kind):
    rng = np.random.default_rng(3)
    for _ in range(6):
        y, p = rng.integers(0, 5, (2, 50, 4)) * rng.random((50, 4))
        labels = {
            "by": rng.choice(["é", "007", "7", None], (50, 1)),
            "series": rng.integers(0, 3, (1, 4)),
        }
        if kind == "dates":
            labels = {"by": rng.integers(0, 60, (50, 1)).astype("M8[D]")}
        yield {"y_true": y, "y_pred": p, **(labels if kind in ("groups", "dates") else {})}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["flat", "axis", "groups", "dates"])
def test_a_resumed_run_gives_the_same_bits(kind, tmp_path):
    series = np.arange(9) % 3 if kind == "groups" else None
    options = {
        "axis": 0 if kind == "axis" else None,
        "scale": ef.naive_scale(np.arange(9) ** 2, series=series),
    }
    uninterrupted, resumed = (ef.Accumulator([*NAMES, "mase"], **options) for _ in range(2))
    for chunk in generate_chunks(kind):
        resumed.save(tmp_path / "state")
        resumed = ef.Accumulator.load(tmp_path / "state").update(**chunk)
        uninterrupted.update(**chunk)
    assert resumed.result() == uninterrupted.result()
    np.testing.assert_equal(
        dict(resumed.result().undefined), dict(uninterrupted.result().undefined)
    )
    assert np.sum(resumed.merge(uninterrupted).result().count) == 2 * 6 * 200
    assert os.listdir(tmp_path) == ["state"]


@pytest.mark.slow
def test_version_1_files_open():
    grouped = ef.Accumulator.load(DATA / "v1-grouped.checkpoint")
    result = grouped.update([8], [2], by=["south"], series=[2]).result()
    assert result.groups.tolist() == ["north", "south", None]
    assert (result.count.tolist(), result.omitted.tolist()) == ([2, 3, 2], [1, 0, 0])
    assert (result["mae"].tolist(), result["mase"].tolist()) == ([1, 3, 2], [1, 1.5, 2])
    assert (result["medae_approx"].tolist(), result["max_error"].tolist()) == ([1, 2, 2], [2, 6, 3])
    assert result["r2"].tolist() == pytest.approx([0.5, 1 - 41 / 14, -4])
    assert result.undefined["smape"].indices.tolist() == [1]
    lagged = ef.Accumulator.load(DATA / "v1-lagged.checkpoint").update(
        [4, 5], [5, 6], lag_points=[16, 32]
    )
    assert [*lagged.result().values()] == pytest.approx(
        [0.3464101615137755, 0.6928203230275509, 0.4250237185032414]
    )


def test_corruption_raises_or_has_no_effect(tmp_path):
    path, content = tmp_path / "state", (DATA / "v1-grouped.checkpoint").read_bytes()
    expected = ef.Accumulator.load(DATA / "v1-grouped.checkpoint").result()
    for size in (0, 10, len(content) // 2, len(content) - 1):
        path.write_bytes(content[:size])
        with pytest.raises(ValueError, match="truncated"):
            ef.Accumulator.load(path)
    for offset in range(0, len(content), 23):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 0x10]) + content[offset + 1 :])
        try:
            assert ef.Accumulator.load(path).result() == expected
        except ValueError as error:
            assert "corrupt" in str(error)


def test_a_newer_version_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "state", "w") as zip_file:
        zip_file.writestr(
            "header.json", json.dumps({"format": "errfold-accumulator", "version": 4})
        )
    with pytest.raises(ValueError, match=r"version 4.*upgrade"):
        ef.Accumulator.load(tmp_path / "state")


@pytest.mark.skipif(os.name != "posix", reason="needs signals and limits")
class TestFailedSaves:
    SETUP = (
        "import sys, numpy as np, errfold as ef\n"
        "big = ef.Accumulator('mae').update(np.ones(300_000), 0, by=np.arange(300_000))\n"
    )

    def test_kill_9(self, tmp_path):
        path = tmp_path / "state"
        command = [sys.executable, "-c", self.SETUP + "while True: big.save(sys.argv[1])", path]
        with subprocess.Popen(command) as process:
            while process.poll() is None and not (path.exists() and len(os.listdir(tmp_path)) > 1):
                time.sleep(0.001)
            process.send_signal(signal.SIGKILL)
        assert ef.Accumulator.load(path).result().count.sum() == 300_000

    def test_a_full_disk(self, tmp_path, python):
        output_directory = tmp_path / "saved"
        output_directory.mkdir()
        ef.Accumulator("mae").update([3], [0]).save(output_directory / "state")
        script = self.SETUP + (
            "import resource\n"
            "resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))\n"
            "try: big.save(sys.argv[1])\n"
            "except OSError as error: print(error.filename)\n"
        )
        assert python(script, output_directory / "state") == str(output_directory / "state")
        assert ef.Accumulator.load(output_directory / "state").result()["mae"] == 3
        assert os.listdir(output_directory) == ["state"]


def test_saving_ignores_source_date_epoch(tmp_path, monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "0")
    ef.Accumulator("mae").update([3], [0]).save(tmp_path / "state")
    assert ef.Accumulator.load(tmp_path / "state").result()["mae"] == 3


def test_two_checkpoints_of_one_stream_do_not_merge(tmp_path):
    accumulator = ef.Accumulator("mae")
    accumulator.save(tmp_path / "empty")
    accumulator.update([1], [0]).save(tmp_path / "early")
    accumulator.update([2], [0]).save(tmp_path / "late")
    accumulator.reset()
    accumulator.update([6], [0]).save(tmp_path / "next")

    def merge_files(*names):
        return sum(ef.Accumulator.load(tmp_path / name) for name in names)

    with pytest.raises(ValueError, match="twice"):
        merge_files("early", "next", "late")
    assert merge_files("empty", "late", "empty", "next").result()["mae"] == 3
