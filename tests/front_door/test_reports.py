import csv
import json
import math
import os
import re
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from attnfuse.tools import reports
from attnfuse.tools.reports import Column, Roofline, Table

COLUMNS = [Column("name", "Name"), Column("tflops", "TFLOP/s")]
ROWS = [
    {"name": "on the slope", "tflops": 20.0, "flops": 10_000_000, "bytes": 1_000_000},
    {"name": "on the ridge", "tflops": 400.0, "flops": 200, "bytes": 1},
    {"name": "untimed", "tflops": math.nan, "flops": 0, "bytes": 0},
]
TABLE = Table("trace", "Title", COLUMNS, ROWS, ["A note."], Roofline("gpu", 400.0, 2.0))


def written(table, path):
    reports.write(table, path)
    return path.read_text(encoding="utf-8")


def with_text(text):
    columns, rows = [Column("name", text)], [ROWS[0] | {"name": text}]
    return Table("trace", text, columns, rows, [text], Roofline(text, 400.0, 2.0))


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.words = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.words.append(data)


def test_json_names_its_format_and_keeps_numbers_whole(tmp_path):
    found = json.loads(written(TABLE, tmp_path / "a.json"))
    assert (found["format"], found["version"], found["kind"]) == ("attnfuse-report", 1, "trace")
    assert found["rows"] == [*ROWS[:2], ROWS[2] | {"tflops": None}]
    assert found["columns"][1] == {"key": "tflops", "heading": "TFLOP/s"}
    assert found["roofline"] == {"name": "gpu", "peak_tflops": 400, "bandwidth_tbs": 2}


def test_csv_holds_every_key_and_no_formula(tmp_path):
    names = ["=1+1", "+1", "-1", "@a", " =1", "\t=1", 'a,"b"\n=1']
    table = replace(TABLE, rows=[{"name": name, "tflops": -1.5, "more": None} for name in names])
    head, *lines = csv.reader(written(table, tmp_path / "a.csv").splitlines())
    assert head == ["name", "tflops", "more"]
    assert [line[0] for line in lines] == ["'=1+1", "'+1", "'-1", "'@a", "' =1", "\\t=1", 'a,"b"\\n=1']
    assert lines[0][1:] == ["-1.5", ""]


def test_names_stay_text_in_the_page(tmp_path):
    name = '"></title></svg><img src="x" onerror="y">&amp;'
    page, plain = (Page(written(with_text(text), tmp_path / "a.html")) for text in (name, "a"))
    assert [tag for tag, _ in page.tags] == [tag for tag, _ in plain.tags]
    assert page.words.count(name) == plain.words.count("a") > 4
    assert not {"src", "href", "onerror"} & {key for _, attributes in page.tags for key in attributes}


def test_points_at_the_limits_lie_on_the_roof(tmp_path):
    tags = Page(written(TABLE, tmp_path / "a.html")).tags
    ridge, slope = [(float(at["cx"]), float(at["cy"])) for tag, at in tags if tag == "circle"]
    (roof,) = [at["d"] for _, at in tags if at.get("class") == "roof"]
    x0, y0, x1, y1, _ = map(float, re.findall(r"[\d.]+", roof))
    assert ridge == (x1, y1)
    assert x0 < slope[0] < x1 and slope[1] == pytest.approx(y0 + (y1 - y0) * (slope[0] - x0) / (x1 - x0), abs=0.2)


def test_a_page_with_no_rows_has_its_notes_and_no_plot(tmp_path):
    page = Page(written(replace(TABLE, rows=[]), tmp_path / "a.html"))
    assert "A note." in page.words and not {"svg", "table"} & {tag for tag, _ in page.tags}


@pytest.mark.parametrize("suffix", [".json", ".csv", ".html"])
def test_a_name_that_is_not_unicode_can_be_written(tmp_path, suffix):
    assert "a\\udcff" in written(with_text("a\udcff"), tmp_path / f"a{suffix}")


def test_the_terminal_gets_no_control_characters():
    text = reports.text(with_text("a\x1b[2J\n\u202e\x9b"))
    assert text.split() == ["a\\x1b[2J\\n\\u202e\\x9b"] * 4


def test_a_narrow_terminal_gets_blocks_that_repeat_the_first_column():
    table = replace(TABLE, columns=[*COLUMNS, Column("flops", "FLOPs")], rows=[ROWS[0] | {"name": "名前です"}])
    assert reports.text(table).split("\n\n")[1] == "Name      TFLOP/s  FLOPs\n名前です       20   10 M"
    assert reports.text(table, 23).split("\n\n")[2] == "Name      FLOPs\n名前です   10 M"


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "a.json").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"cannot write .*a\.json: No space"):
        reports.write(TABLE, path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_a_link_and_the_permissions_survive(tmp_path):
    (real := tmp_path / "real.csv").touch(0o600)
    (link := tmp_path / "link.csv").symlink_to(real)
    assert written(TABLE, link) == real.read_text() != ""
    assert real.stat().st_mode & 0o777 == 0o600


def test_a_check_leaves_nothing_behind(tmp_path):
    reports.check(tmp_path / "a.html")
    assert not list(tmp_path.iterdir())
    (tmp_path / "a.html").mkdir()
    with pytest.raises(OSError, match="it is a folder"):
        reports.check(tmp_path / "a.html")
