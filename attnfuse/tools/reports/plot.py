"""The roofline plot, as SVG."""

import math
from html import escape
from typing import NamedTuple

from attnfuse.tools.reports.table import Roofline, Table, printable, shown

_WIDTH, _HEIGHT = 760, 420
_LEFT, _RIGHT, _TOP, _BOTTOM = 68, 740, 16, 368
_MOST_TICKS = 8
_DIGIT, _LINE = 7.5, 13  # the room that a label takes


class Point(NamedTuple):
    number: int  # of its row, from 1
    label: str
    intensity: float  # FLOPs per byte
    tflops: float


def points(table: Table) -> list[Point]:
    found = []
    for number, row in enumerate(table.rows if table.columns and table.roofline else (), 1):
        values = [x for key in ("flops", "bytes", "tflops") if isinstance(x := row.get(key), int | float)]
        if len(values) == 3 and all(1e-100 < x < 1e100 for x in values):
            label = ", ".join(shown(row[key]) for key in dict.fromkeys((table.columns[0].key, "shape")) if row.get(key))
            found.append(Point(number, label, values[0] / values[1], values[2]))
    return found


class _Axis:
    """A logarithmic axis, over whole decades that hold all `values` with some room to spare."""

    def __init__(self, values: list[float], start: float, end: float) -> None:
        self.low, self.high = math.floor(math.log10(min(values) / 1.3)), math.ceil(math.log10(max(values) * 1.3))
        self.start, self.end = start, end

    def __call__(self, value: float) -> float:
        share = (math.log10(value) - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self) -> list[float]:
        if self.high - self.low <= 2:
            return [n * 10.0**power for power in range(self.low, self.high) for n in (1, 2, 5)] + [10.0**self.high]
        step = math.ceil((self.high - self.low) / _MOST_TICKS)
        return [10.0**power for power in range(self.low, self.high + 1, step)]


def _text(x: float, y: float, words: str, anchor: str, more: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"{more}>{escape(words)}</text>'


def _frame(x: _Axis, y: _Axis) -> list[str]:
    parts = []
    for tick in x.ticks():
        parts.append(f'<path class="grid" d="M{x(tick)} {_TOP}V{_BOTTOM}"/>')
        parts.append(_text(x(tick), _BOTTOM + 18, f"{tick:g}", "middle"))
    for tick in y.ticks():
        parts.append(f'<path class="grid" d="M{_LEFT} {y(tick)}H{_RIGHT}"/>')
        parts.append(_text(_LEFT - 8, y(tick) + 4, f"{tick:g}", "end"))
    parts.append(_text((_LEFT + _RIGHT) / 2, _HEIGHT - 10, "FLOPs per byte", "middle"))
    return [*parts, _text(-(_TOP + _BOTTOM) / 2, 14, "TFLOP/s", "middle", ' transform="rotate(-90)"')]


def _roof(roofline: Roofline, x: _Axis, y: _Axis) -> list[str]:
    _, peak, bandwidth = roofline
    first = max(10.0**x.low, 10.0**y.low / bandwidth)
    x0, y0, x1, y1 = x(first), y(first * bandwidth), x(peak / bandwidth), y(peak)
    slope, middle = math.degrees(math.atan2(y1 - y0, x1 - x0)), ((x0 + x1) / 2, (y0 + y1) / 2)
    turned = f' transform="rotate({slope:.1f} {middle[0]:.1f} {middle[1]:.1f})"'
    return [
        f'<path class="under" d="M{x0} {_BOTTOM}V{y0}L{x1} {y1}H{_RIGHT}V{_BOTTOM}Z"/>',
        f'<path class="roof" d="M{x0} {y0}L{x1} {y1}H{_RIGHT}"/>',
        _text(middle[0], middle[1] - 8, f"{shown(bandwidth)} TB/s", "middle", turned),
        _text(_RIGHT - 4, y1 - 8, f"{shown(peak)} TFLOP/s", "end"),
    ]


def _marks(found: list[Point], x: _Axis, y: _Axis) -> list[str]:
    """Draws the points, each with its row's number where there is room. Earlier rows get room first, and lie on top."""
    places = [(x(point.intensity), y(point.tflops)) for point in found]
    taken = {(round(px / 4) * 4.0, round(py / 4) * 4.0, 5.0) for px, py in places}  # centres and half widths
    dots, labels = [], []
    for point, (px, py) in zip(found, places, strict=True):
        tip = f"{point.number}. {point.label}: {shown(point.tflops)} TFLOP/s at {shown(point.intensity)} FLOPs per byte"
        dots.append(f'<circle cx="{px}" cy="{py}" r="5"><title>{escape(tip)}</title></circle>')
        half = _DIGIT * len(str(point.number)) / 2
        side = half + 9
        spots = (side, 0), (-side, 0), (0, 16), (0, -16), (side, 14), (-side, 14), (side, -14), (-side, -14)
        for lx, ly in ((px + dx, py + dy) for dx, dy in spots if point.number < 100):
            if all(abs(lx - ox) >= half + other or abs(ly - oy) >= _LINE for ox, oy, other in taken):
                taken.add((lx, ly, half + 2))
                labels.append(_text(lx, ly + 4, str(point.number), "middle", ' class="number"'))
                break
    return [*reversed(dots), *labels]


def svg(roofline: Roofline, found: list[Point]) -> str:
    ridge = roofline.peak_tflops / roofline.bandwidth_tbs
    x = _Axis([ridge / 8, ridge * 3, *(point.intensity for point in found)], _LEFT, _RIGHT)
    y = _Axis([roofline.peak_tflops / 8, roofline.peak_tflops, *(point.tflops for point in found)], _BOTTOM, _TOP)
    name = escape(f"Roofline of {printable(roofline.name)}")
    head = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{name}">'
    return "\n".join([head, *_frame(x, y), *_roof(roofline, x, y), *_marks(found, x, y), "</svg>"])
