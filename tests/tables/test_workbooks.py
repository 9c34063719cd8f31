"""Which sheet of a workbook is read, and how its cells are."""

import zipfile

import pandas as pd
import pytest

import errfold as ef
from errfold.errors import InputError

FRAME = pd.DataFrame({"sku": list("aaabb"), "week": [1, 2, 3, 1, 2], "y": [1, 1, 1, 5, 5], "p": 0})


def test_a_hidden_sheet_is_skipped(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "t.xlsx", engine="xlsxwriter") as writer:
        FRAME.assign(p=100).to_excel(writer, sheet_name="old")
        FRAME.to_excel(writer, sheet_name="new")
        writer.sheets["new"].activate()
        writer.sheets["old"].hide()
    assert ef.evaluate_table(path, "y", "p", "mae")["mae"].item() == 2.6


def test_a_missing_column_names_the_sheet(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "t.xlsx", engine="xlsxwriter") as writer:
        FRAME[["sku"]].to_excel(writer, sheet_name="Notes")
        FRAME.to_excel(writer, sheet_name="Data")
    with pytest.raises(InputError, match="Notes"):
        ef.evaluate_table(path, "y", "p")


def test_a_merged_label_applies_to_all_its_rows(tmp_path):
    FRAME.set_index(["sku", "week"]).to_excel(path := tmp_path / "t.xlsx", startrow=2, startcol=1)
    assert ef.evaluate_table(path, "y", "p", "mae", series="sku")["mae"].item() == 3


@pytest.mark.parametrize("text", ["1.250", "1,250", "904,21", "1.250,5", "$1.250"])
def test_a_number_in_text_with_an_unknown_decimal_mark(tmp_path, text):
    FRAME.assign(y=[1, text, 1, 5, 5]).to_excel(path := tmp_path / "t.xlsx", index=False)
    with pytest.raises(InputError, match=r"line 3: .* text"):
        ef.evaluate_table(path, "y", "p")


def test_labels_and_headers_that_resemble_such_numbers_are_unchanged(tmp_path):
    frame = FRAME.assign(sku="100.200").rename(columns={"p": "v1.250"})
    frame.to_excel(path := tmp_path / "t.xlsx", index=False)
    assert ef.evaluate_table(path, "y", "v1.250", "mae", by="sku")["sku"].item() == "100.200"


def test_an_opendocument_sheet(tmp_path):
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = ""
    for values in (["y", "p"], ["3", "1"]):
        rows += f"<table:table-row>{''.join(map(cell.format, values))}</table:table-row>"
    with zipfile.ZipFile(path := tmp_path / "t.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="S">{rows}</table:table>')
    assert ef.evaluate_table(path, "y", "p", "mae")["mae"].item() == 2
