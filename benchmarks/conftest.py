"""Adds the option `--cases`."""

import re


def pytest_addoption(parser):
    parser.addoption("--cases", default="", metavar="REGEX", help="run only the matching titles")


def pytest_collection_modifyitems(config, items):
    pattern = re.compile(config.option.cases)
    selected = []
    for item in items:
        if pattern.search(item.callspec.id if hasattr(item, "callspec") else item.name):
            selected.append(item)
    items[:] = selected
