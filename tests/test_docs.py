"""The manual and the docstrings match the code, and every example in the manual runs."""

import contextlib
import doctest
import functools
import inspect
import io
import re
import runpy
import shlex
import tomllib
import warnings
from pathlib import Path

import pytest

import errfold as ef
from errfold import cli, pyinterpolate, sklearn
from errfold.api import FUNCTIONS
from errfold.cli.flags import build_parser
from errfold.metrics.registry import list_metrics

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
DOCTEST_FLAGS = doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS
# Set-up commands, which install packages or take minutes. .ci/run runs the README's and the site's.
SETUP_COMMAND_PATTERN = re.compile(r"(pip|python3 -m venv|zensical|pytest|python \S+\.py)\b")

# These have no underscore because other modules of the package call them.
INTERNAL = {"Metric.identity", "Result.columns", "Result.coordinates"}
# Only errfold makes these, so their constructors' arguments are not for users.
NOT_CONSTRUCTED_BY_USERS = {"Result", "Scale", "Undefined", "UndefinedMetricWarning"}
NOT_CONSTRUCTED_BY_USERS |= {"BadValueError", "InputError", "Report", "WorstPairs"}


def find_public_objects():
    objects = {name: getattr(ef, name) for name in ef.__all__}
    for owner, owner_class in [*objects.items()]:
        for name, member in vars(owner_class).items() if inspect.isclass(owner_class) else ():
            is_code = inspect.isfunction(member) or isinstance(
                member, property | functools.cached_property | classmethod
            )
            if is_code and (name == "__call__" or not name.startswith("_")):
                objects[f"{owner}.{name}"] = getattr(owner_class, name)
    for module in (sklearn, pyinterpolate):
        objects |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    return {name: value for name, value in objects.items() if name not in INTERNAL}


PUBLIC = find_public_objects()


def run_command(arguments):
    """Return the exit status and stdout of `errfold` or `cat`."""
    if arguments[0] == "cat":
        return 0, Path(*arguments[1:]).read_text("utf-8")
    assert arguments[0] == "errfold"
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            status = cli.main(arguments[1:])
        except SystemExit as system_exit:
            status = system_exit.code
    return status, output.getvalue()


def run_console_session(text):
    """Compare each command's output. A command must succeed, unless `echo $?` follows it."""
    status = 0
    for entry in re.split(r"^\$ ", text.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
        command, _, expected = entry.partition("\n")
        if command == "echo $?":
            status, output = 0, f"{status}\n"
        else:
            assert status == 0
            status, output = run_command(shlex.split(command, comments=True))
        assert doctest.OutputChecker().check_output(expected, output, DOCTEST_FLAGS), (
            f"{command}\n{output}"
        )
    assert status == 0


def run_shell_script(text):
    for command in text.replace("\\\n", "").splitlines():
        if not SETUP_COMMAND_PATTERN.match(command):
            assert run_command(shlex.split(command, comments=True))[0] == 0, command
        for script in re.findall(r"\S+\.py\b", command):
            assert (ROOT / script).exists()


def run_doctest(text, page, line_number, namespace):
    test = doctest.DocTestParser().get_doctest(text, {}, page.name, str(page), line_number)
    test.globs = namespace
    runner = doctest.DocTestRunner(verbose=False, optionflags=DOCTEST_FLAGS)
    failed_count, example_count = runner.run(test, clear_globs=False)
    assert example_count and not failed_count


def run_python_script(text, namespace):
    """Return its warnings, and then what it printed."""
    with (
        warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught,
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        exec(text, namespace)
    messages = [f"{warning.category.__name__}: {warning.message}\n" for warning in caught]
    return "".join(messages) + output.getvalue()


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_examples_run(page, tmp_path, monkeypatch):
    """The code blocks of a page run in order, in one directory and one namespace.

    A `text` block after a `python` block that prints must hold its output.
    """
    monkeypatch.chdir(tmp_path)
    source = page.read_text("utf-8")
    namespace = {"__name__": "__main__"}
    script_output = ""
    for block in re.finditer(r"^```(\w*)\n(.*?)^```", source, re.DOTALL | re.MULTILINE):
        language, text = block.groups()
        previous_output, script_output = script_output, ""
        if language == "text" and previous_output:
            assert text == previous_output
        elif language == "pycon":
            run_doctest(text, page, source.count("\n", 0, block.start()) + 1, namespace)
        elif language == "python":
            if "import torch" in text and not pytest.importorskip("torch").cuda.is_available():
                pytest.skip("the example needs a GPU")
            script_output = run_python_script(text, namespace)
        elif language == "console":
            run_console_session(text)
        elif language == "sh":
            run_shell_script(text)
        elif language in ("yaml", "dockerfile"):
            for arguments in re.findall(r"\berrfold (\w+ .*)", text.replace("\\\n", "")):
                build_parser().parse_args(shlex.split(arguments, comments=True))
        else:
            assert language == "text" and not re.search(r"^(>>>|\$) ", text, re.MULTILINE)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_has_its_arguments_and_an_example(name):
    text = inspect.cleandoc(PUBLIC[name].__doc__ or "")
    examples = doctest.DocTestParser().get_examples(text)
    assert examples
    assert any(example.want for example in examples) or name.endswith(".patch")
    if callable(PUBLIC[name]) and name not in NOT_CONSTRUCTED_BY_USERS:
        argument_lists = re.findall(r"^    ([\w, ]+): ", text.partition("Args:\n")[2], re.MULTILINE)
        described = {name for names in argument_lists for name in names.split(", ")}
        assert inspect.signature(PUBLIC[name]).parameters.keys() - {"self"} <= described


def test_each_metric_function_shows_the_registry_formula():
    for name, function in FUNCTIONS.items():
        assert f"    {name} = {list_metrics()[name].formula}\n" in function.__doc__
    assert "    rmse = sqrt(mean(e^2))\n" in ef.nrmse.__doc__  # which its formula refers to
    for module in (sklearn, pyinterpolate):
        for name in {*module.__all__} - {"patch", "UndefinedSMAPEWarning"}:
            assert re.search(r"\n\n    [\w.]+ = ", getattr(module, name).__doc__), name


def test_doctest_finds_the_examples_of_generated_functions():
    found = {test.name for test in doctest.DocTestFinder().find(ef.api) if test.examples}
    assert {f"errfold.api.{name}" for name in FUNCTIONS} <= found


def test_the_generated_pages_are_current():
    for name, text in runpy.run_path(ROOT / "docs" / "generate.py")["render_pages"]().items():
        assert (ROOT / "docs" / name).read_text("utf-8") == text, "run python docs/generate.py"


def test_the_reference_has_every_public_name_and_metric():
    api_page = (ROOT / "docs" / "api.md").read_text("utf-8")
    for name in ef.__all__:
        assert f"### {name}\n" in api_page or f"`{name}`" in api_page
    metrics_page = (ROOT / "docs" / "metrics.md").read_text("utf-8")
    for name in list_metrics():
        assert f"\n| `{name}` |" in metrics_page


def test_the_readme_and_the_site_list_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    navigation = str(tomllib.loads((ROOT / ".zensical.toml").read_text("utf-8"))["project"]["nav"])
    for page in ROOT.glob("docs/*.md"):
        assert f"](docs/{page.name}" in readme
        assert repr(page.name) in navigation


def test_every_link_between_pages_has_a_target():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
                assert anchor in anchors, (page.name, path, anchor)


def test_the_changelog_starts_with_this_version():
    changelog = (ROOT / "CHANGELOG.md").read_text("utf-8")
    assert re.search(r"^## (.*)", changelog, re.MULTILINE)[1] == ef.__version__
