"""The kernel cache, from separate processes. It suppresses its errors, so only these find them."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import errfold as ef

pytestmark = pytest.mark.slow
requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs limits and terminals")

# It prints the score, and whether the process compiled, which is when it imports Numba.
SCRIPT = "import sys, errfold; print(errfold.rmse([1.0, 7.0], [0.0, 0.0]), 'numba' in sys.modules)"
COMPILED, LOADED = "5.0 True", "5.0 False"


def with_cache(directory, **variables):
    return {**os.environ, "NUMBA_CACHE_DIR": str(directory), **variables}


@pytest.fixture(scope="module")
def original_cache(tmp_path_factory):
    """Four processes compile into one empty cache at once."""
    directory = tmp_path_factory.mktemp("cache")
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", SCRIPT], env=with_cache(directory), stdout=subprocess.PIPE
        )
        for _ in range(4)
    ]
    assert [process.communicate()[0].split()[0] for process in processes] == [b"5.0"] * 4
    return directory


@pytest.fixture
def cache(original_cache, tmp_path):
    return shutil.copytree(original_cache, tmp_path / "cache")


def test_a_cached_kernel_loads_without_numba(python, cache):
    assert python(SCRIPT, env=with_cache(cache)) == LOADED
    assert len([*(cache / "errfold").iterdir()]) == 1


@pytest.mark.parametrize("damage", ["truncated", "flipped", "foreign"])
def test_a_damaged_file_is_replaced(python, cache, damage):
    (path,) = (cache / "errfold").iterdir()
    content = path.read_bytes()
    half = len(content) // 2
    if damage == "truncated":
        content = content[:half]
    elif damage == "flipped":
        content = content[:half] + bytes([content[half] ^ 1]) + content[half + 1 :]
    else:  # the intact file of another kernel
        python(SCRIPT.replace("rmse", "mae"), env=with_cache(cache))
        (other,) = {*path.parent.iterdir()} - {path}
        content = other.read_bytes()
    path.write_bytes(content)
    assert [python(SCRIPT, env=with_cache(cache)) for _ in range(2)] == [COMPILED, LOADED]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names the levels of x86-64")
def test_the_cache_serves_every_processor_of_its_level_and_no_other(python, cache):
    script = f"""
        import sys
        from llvmlite import binding

        features = binding.get_host_cpu_features()
        features[sys.argv[1]] = not features[sys.argv[1]]
        binding.get_host_cpu_features = lambda: features
        binding.get_host_cpu_name = lambda: "skylake"
        {SCRIPT}
        """
    assert python(script, "sse4a", env=with_cache(cache)) == LOADED
    assert python(script, "popcnt", env=with_cache(cache)) == COMPILED


def test_numba_settings_do_not_change_a_cached_kernel(python, cache, tmp_path):
    def read_machine_code(directory):
        (path,) = (directory / "errfold").iterdir()
        return path.name, path.stat().st_size

    settings = {"NUMBA_OPT": "0", "NUMBA_LOOP_VECTORIZE": "0", "NUMBA_DEBUGINFO": "1"}
    script = f"import numba; numba.config.BOUNDSCHECK = 1; {SCRIPT}"
    assert python(script, env=with_cache(tmp_path / "other", **settings)) == COMPILED
    assert read_machine_code(tmp_path / "other") == read_machine_code(cache)
    assert python(SCRIPT, env=with_cache(cache, NUMBA_BOUNDSCHECK="1")) == COMPILED


def test_custom_terms_are_cached_unless_they_point_into_the_process(python):
    script = """
        import math
        import sys
        import numpy as np
        import errfold as ef

        table = np.arange(200_000.0)
        term = {
            "plain": lambda y, p: 3 * (y - p) if y > p else p - y,
            "helper": lambda y, p: math.gamma(y) + p,  # Numba implements it in C
            "table": lambda y, p: table[int(y)] + 3 * p,
        }[sys.argv[1]]
        print(ef.Metric("cost", term)([3.0], [4.0]), "numba" in sys.modules)
        """
    for name, expected in {
        "plain": "1.0 False",
        "helper": "6.0 True",
        "table": "15.0 True",
    }.items():
        first, second = python(script, name), python(script, name)
        assert (first.split()[0], second) == (expected.split()[0], expected)


@requires_posix
def test_a_full_disk_costs_only_a_compilation(python, tmp_path):
    script = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)); {SCRIPT}"
    assert python(script, env=with_cache(tmp_path / "cache")) == COMPILED
    assert not [*(tmp_path / "cache" / "errfold").iterdir()]


@pytest.fixture
def installed_copy(tmp_path):
    """Return a copy of the package beside the scripts, which therefore import it."""
    source = Path(ef.__file__).parent
    return shutil.copytree(
        source, tmp_path / "errfold", ignore=shutil.ignore_patterns("__pycache__")
    )


def test_a_read_only_install_uses_the_cache_of_the_user(installed_copy, tmp_path, python):
    # A file occupies the path of the directory. Unlike permissions, that also blocks root.
    (installed_copy / "kernels" / "__pycache__").touch()
    environment = with_cache("", XDG_CACHE_HOME=str(tmp_path / "home"))
    assert [python(SCRIPT, env=environment) for _ in range(2)] == [COMPILED, LOADED]
    shutil.rmtree(tmp_path / "home")
    (tmp_path / "home").touch()
    assert python(SCRIPT, env=environment) == COMPILED


def test_an_edited_kernel_is_compiled_again(installed_copy, cache, python):
    script = SCRIPT.replace("0.0]),", "0.0], by=[1, 1])[0],")
    assert [python(script, env=with_cache(cache)) for _ in range(2)] == [COMPILED, LOADED]
    with open(installed_copy / "grouping" / "key_kernels.py", "a") as source:
        source.write("# edited")
    assert python(script, env=with_cache(cache)) == COMPILED


def test_an_edited_term_never_runs_a_stale_kernel(installed_copy, cache, python):
    assert python(SCRIPT, env=with_cache(cache)) == LOADED
    terms = installed_copy / "metrics" / "errors.py"
    terms.write_text(terms.read_text().replace("p: (y - p) * (y - p)", "p: 4 * (y - p) * (y - p)"))
    assert python(SCRIPT, env=with_cache(cache)) == "10.0 True"


@requires_posix
def test_a_process_that_compiles_says_so_once(python, tmp_path):
    script = """
        import logging, os, pty, sys
        import numpy as np
        from errfold.grouping.key_kernels import count_groups, remap_codes
        from errfold.kernels import compiler

        compiler.NOTICE_DELAY = 0.001
        logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(name)s")
        reader, writer = pty.openpty()
        if sys.argv[1] == "terminal":
            sys.stderr = open(writer, "w", closefd=False)
        codes = np.zeros(1, np.int32)
        remap_codes(codes, codes)
        count_groups(codes, codes, np.zeros(1, np.int64))
        os.write(writer, b"end\\n")
        with open(reader) as terminal:
            print(sum("precompile" in line for line in iter(terminal.readline, "end\\n")))
        """
    assert python(script, "terminal", env=with_cache(tmp_path / "first")) == "1"
    assert python(script, "pipe", env=with_cache(tmp_path / "second")) == "errfold\n0"
    assert python(script, "terminal", env=with_cache(tmp_path / "first")) == "0"


def test_compiling_imports_scipy_only_for_functions_that_use_it(python, tmp_path):
    script = """
        import sys
        import numba
        import numpy as np
        import errfold as ef

        print(ef.mae([1.0], [3.0]), "scipy.linalg" in sys.modules)
        with_blas = numba.njit(lambda a: np.correlate(a, a)[0])
        print(with_blas(np.ones(3)), "scipy.linalg" in sys.modules)
        """
    assert python(script, env=with_cache(tmp_path)).split() == ["2.0", "False", "3.0", "True"]
