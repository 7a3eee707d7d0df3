"""What the benchmarks do without a GPU."""

from benchmarks import page, workers
from benchmarks.suites import SUITES


def test_every_suite_has_its_table_on_the_page(monkeypatch, tmp_path):
    monkeypatch.setattr(page, "machine", lambda: "No GPU.")
    monkeypatch.setattr(page, "_chart", lambda *_: None)
    page.write({name: {f"row of {name}": {s.ours: 2.0, s.peer or "-": 3.0}} for name, s in SUITES.items()}, tmp_path)
    text = (tmp_path / page.PAGE.name).read_text()
    for name, suite in SUITES.items():
        assert f"| row of {name} | 2.0 | 3.0 |" + " 1.50x |" * bool(suite.peer) in text


def test_rows_that_compile_together_fit_in_memory():
    rows = [(name, row) for name, suite in SUITES.items() for row in suite.rows]
    waves = workers._waves(rows, 20)
    assert [row for wave in waves for row in wave] == rows
    assert all(len(wave) <= 20 and sum(SUITES[name].gigabytes for name, _ in wave) <= 50 for wave in waves)
