import gzip
import json
import tracemalloc

import pytest

from attnfuse.tools import traces
from attnfuse.tools.traces import stream
from tests.traces import FLASH, flash, launch, span, text

EVENTS = [flash(), *launch(1, 2, 12.5), span("python_function", 'é "\\ ]}', 0, 1e-7, flag=True, nothing=None)]
GOOD = text(EVENTS).encode()


def read(tmp_path, data):
    path = tmp_path / "trace.json"
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return traces.table(path)


def nested(levels):
    return '[{"args":' + "[" * (levels - 1) + "]" * (levels - 1) + "}," + json.dumps(EVENTS)[1:]


FORMS = {
    "gzip": gzip.compress(GOOD),
    "byte-order mark": b"\xef\xbb\xbf" + GOOD,
    "gzip with a mark": gzip.compress(b"\xef\xbb\xbf" + GOOD),
    "utf-16": GOOD.decode().encode("utf-16"),
    "bare list": json.dumps(EVENTS),
    "indented": json.dumps(json.loads(GOOD), indent=2, ensure_ascii=False).replace("\n", "\r\n"),
    "raw bytes in a name": GOOD.replace(b"\\u00e9", b"\xff\x01"),
    "deepest": nested(stream.DEEPEST),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_read_the_same(tmp_path, form):
    (row,) = read(tmp_path, FORMS[form]).rows
    assert row == read(tmp_path, GOOD).rows[0] and row["kernel_us"] == 12.5


BAD = {
    "empty": ("", "is empty"),
    "text": ("name,time\n", "not a PyTorch profiler trace"),
    "binary": (b"\x89PNG\r\n\x1a\n\x00", "not a PyTorch profiler trace"),
    "config": ('{"hidden_size": 8}', "no list of traceEvents"),
    "numbers": ("[1, 2]", "not JSON objects"),
    "a browser's": (text([span("v8", "compile", 0, 1)]), "not a PyTorch profiler trace"),
    "newer": (text(EVENTS, schemaVersion=2), "schemaVersion, 2, is newer"),
    "no shapes": (text([span("cpu_op", FLASH, 0, 1)]), "record_shapes=True"),
    "no host": (text(launch(1, 0, 5)), "ProfilerActivity.CPU"),
    "short gzip": (gzip.compress(GOOD)[:-20], "truncated"),
    "bad checksum": (gzip.compress(GOOD)[:-8] + bytes(8), "gzip data is damaged"),
    "syntax": ('[\n{},\n{"a": ;}, {}]', "not valid JSON at line 3"),
    "two traces": (GOOD + GOOD, "more text follows"),
    "long number": ("[" + "1" * 5000 + "]", "too many digits"),
    "deep": (nested(stream.DEEPEST + 1), "more than 64 levels"),
    "very deep": ("[" * 100_000, "more than 64 levels"),
    "large": (json.dumps([{"name": "x" * stream.LARGEST}]), "larger than 4 MiB"),
    "very large": (json.dumps([{"name": "x" * 3 * stream.LARGEST}]), "larger than 4 MiB"),
    "time as text": (text([{}, flash(start="soon")]), "event 2"),
    "endless kernel": (text(launch(1, 0, float("nan"))), "event 1"),
    "merged": (text([*EVENTS, flash(process=2), *launch(1, 2, 5, process=2)]), "one process's trace"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_traces_get_one_line(tmp_path, case):
    data, cause = BAD[case]
    with pytest.raises(ValueError, match=rf"\A.*trace\.json: .*{cause}.*\Z"):
        read(tmp_path, data)


def test_a_cut_anywhere_is_called_truncated(tmp_path):
    for length in range(1, len(GOOD)):
        with pytest.raises(ValueError, match=": the trace is truncated"):
            read(tmp_path, GOOD[:length])


def test_memory_is_a_small_part_of_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "LARGEST", 4096)  # so that events also straddle many windows
    steps = [[flash(start=20 * n), *launch(n, 20 * n + 1, 2.0)] for n in range(1500)]
    path = tmp_path / "long.json"
    path.write_text(text([event for step in steps for event in step]))
    read(tmp_path, GOOD)  # compiles the formulas
    tracemalloc.start()
    (row,) = traces.table(path).rows
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (row["calls"], row["total_us"]) == (1500, 3000)
    assert peak < path.stat().st_size / 2
