"""Line charts as SVG. Their colours come from the page's style."""

import math
from collections.abc import Mapping, Sequence
from html import escape

_WIDTH, _HEIGHT = 440, 290
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 18, 12, 44
_COLOURS, _MOST_DOTS = 5, 40


def line_chart(
    title: str, series: Mapping[str, Sequence[tuple[float, float]]], x_label: str, y_label: str, diagonal: bool = False
) -> str:
    """With `diagonal`, both axes have one range, and a line marks where they are equal."""
    if not (series := {name: points for name, points in series.items() if points}):
        return ""
    xs, ys = ([point[axis] for points in series.values() for point in points] for axis in (0, 1))
    whole = not diagonal and all(x == int(x) for x in xs)
    x_ticks, y_ticks = (_ticks(xs + ys),) * 2 if diagonal else (_ticks(xs, whole), _ticks(ys))

    def at(x: float, y: float) -> tuple[float, float]:
        across, up = ((value - ticks[0]) / (ticks[-1] - ticks[0]) for value, ticks in ((x, x_ticks), (y, y_ticks)))
        return round(_LEFT + across * (_WIDTH - _LEFT - _RIGHT), 1), round(
            _HEIGHT - _BOTTOM - up * (_HEIGHT - _BOTTOM - _TOP), 1
        )

    def line(kind: str, points: Sequence[tuple[float, float]]) -> str:
        return f'<polyline class="{kind}" points="{" ".join("{},{}".format(*at(*point)) for point in points)}"/>'

    parts = [line("grid", [(x_ticks[0], y), (x_ticks[-1], y)]) for y in y_ticks]
    parts += [_text(_LEFT - 8, at(0, y)[1] + 4, _short(y), "end") for y in y_ticks]
    parts += [_text(at(x, 0)[0], _HEIGHT - _BOTTOM + 18, _short(x)) for x in x_ticks]
    parts += [_text((_LEFT + _WIDTH - _RIGHT) / 2, _HEIGHT - 6, x_label)]
    parts += [f'<g transform="rotate(-90)">{_text(-(_HEIGHT - _BOTTOM + _TOP) / 2, 12, y_label)}</g>']
    parts += [line("equal", [(tick, tick) for tick in x_ticks])] * diagonal
    keys = []
    for number, (name, points) in enumerate(series.items()):
        dots = (
            '<circle cx="{}" cy="{}" r="3"><title>{:.4g}, {:.4g}</title></circle>'.format(*at(*p), *p) for p in points
        )
        parts.append(
            f'<g class="c{number % _COLOURS}">{line("series", points)}{"".join(dots) * (len(points) <= _MOST_DOTS)}</g>'
        )
        keys.append(f'<span class="key c{number % _COLOURS}">{escape(name)}</span>')
    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
    return f"<figure><figcaption><b>{escape(title)}</b>{''.join(keys) * (len(keys) > 1)}</figcaption>{svg}</figure>"


def _ticks(values: Sequence[float], whole: bool = False) -> list[float]:
    """Round numbers from below the least to above the greatest."""
    low, high = min(values), max(values)
    rough = max((high - low) / 5 or abs(high) / 10 or 1, whole, abs(high) * 1e-4)
    unit = 10 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough * (1 - 1e-9))
    first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
    return [number * step for number in range(first, max(last, first + 1) + 1)]


def _short(value: float) -> str:
    size, mark = next(
        ((size, mark) for size, mark in ((1e9, "G"), (1e6, "M"), (1e4, "k")) if abs(value) >= size), (1, "")
    )
    return f"{value / (1e3 if mark == 'k' else size):.5g}{mark}"


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(text)}</text>'
