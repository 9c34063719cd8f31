"""The HTML and Markdown of a report."""

import html.parser
import re

import matplotlib
import numpy as np
import pandas as pd
import pytest

import errfold as ef

LABELS = ["<script>x</script>", "$a^$", "a|b\n# c", "[x](y) *z*", "`&amp;`", "店"]


class PageParser(html.parser.HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.links, self.ids, self.texts = set(), [], [], []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]
        self.ids += [value for name, value in attributes if name == "id"]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def report():
    labels = pd.Categorical(LABELS * 30, LABELS, ordered=True)
    y = np.cos(np.arange(180)) + 50 * (labels == LABELS[0])
    return ef.build_report(y, {"<i>$m_$": 0 * y, "_n": y / 2}, "mae", by={"<b>$k^$": labels})


def test_html_is_self_contained_and_labels_are_text(report, tmp_path):
    with matplotlib.rc_context({"text.usetex": True}):
        report.save(tmp_path / "report.html")
    page = PageParser((tmp_path / "report.html").read_text("utf-8"))
    assert "svg" in page.tags and not page.tags & {"script", "b", "link"}
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert {link[1:] for link in page.links if link[0] == "#"} <= set(page.ids)
    assert {"<b>$k^$", "<i>$m_$", *LABELS[:2], *LABELS[3:5]} <= set(page.texts)


def test_markdown_labels_are_text(report, tmp_path):
    report.save(tmp_path / "report.md")
    _, *lines = (tmp_path / "report.md").read_text("utf-8").splitlines()
    unescaped = [re.sub(r"\\.|\*\*", "", line) for line in lines]
    assert not re.search(r"[<>$`\[\]*]", "".join(unescaped))
    for table in re.findall(r"(?:^\|.*\n)+", "\n".join(unescaped), re.MULTILINE):
        assert len({row.count("|") for row in table.splitlines()}) == 1


def test_a_notebook_gets_a_fragment(report):
    assert not PageParser(report._repr_html_()).tags & {"html", "body", "meta"}
    assert report.findings[0] in repr(report)


def test_save_needs_a_known_extension(report, tmp_path):
    with pytest.raises(ef.InputError, match="html"):
        report.save(tmp_path / "report.pdf")
    assert not list(tmp_path.iterdir())


def test_save_never_replaces_an_input(tmp_path):
    table, array = tmp_path / "table.md", tmp_path / "y.npy"
    table.write_text("y,p\n1,2\n")
    np.save(array, [1.0])
    (tmp_path / "link.html").symlink_to(array)
    with pytest.raises(ef.InputError, match="input"):
        ef.build_table_report(table, "y", "p", "mae").save(table)
    with pytest.raises(ef.InputError, match="input"):
        ef.build_report(np.load(array, "r"), [2], "mae").save(tmp_path / "link.html")
    assert (table.read_text(), np.load(array).tolist()) == ("y,p\n1,2\n", [1])


@pytest.mark.parametrize("sentinel", ["0001-01-01", "9999-12-31"])
def test_dates_at_the_ends_of_the_calendar_are_drawn(sentinel, tmp_path):
    days = np.array([sentinel, "2026-01-01", "2026-01-02", "2026-01-03"], "M8[D]")
    ef.build_report([1, 2, 3, 4], 0, "mae", by={"day": days}).save(tmp_path / "report.html")
    assert sentinel in PageParser((tmp_path / "report.html").read_text("utf-8")).texts
