"""Draws loss against time as an SVG."""

import math
from collections.abc import Mapping, Sequence
from html import escape

Curve = Sequence[tuple[float, float]]  # Seconds and losses.

# Middle tones, on no background, show on light and dark pages alike.
INK = "#7b838d"
COLOURS = ("#3987e5", "#d97b29", "#b568c9", "#2fa58b")
WIDTH, HEIGHT = 720, 400
LEFT, RIGHT, TOP, BOTTOM = 56, 700, 44, 354
SPAN = 0.8  # Of the losses that are shown, above the lowest. The first ones are far higher.


def _ticks(low: float, high: float) -> list[float]:
    """At most nine round numbers."""
    unit = 10 ** math.floor(math.log10((high - low) / 8))
    gap = next(unit * n for n in (1, 2, 5, 10) if (high - low) / (unit * n) <= 8)
    return [i * gap for i in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y + 4:.0f}" {attributes}>{escape(words)}</text>'


def _rule(y: float, attributes: str) -> str:
    return f'<path d="M{LEFT} {y:.1f}H{RIGHT}" stroke="{INK}" {attributes}/>'


def draw(title: str, curves: Mapping[str, Curve], target: float | None = None) -> str:
    end = max(seconds for curve in curves.values() for seconds, _ in curve)
    low = min(loss for curve in curves.values() for _, loss in curve) - 0.03

    def x(seconds: float) -> float:
        return LEFT + (RIGHT - LEFT) * seconds / end

    def y(loss: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * (loss - low) / SPAN

    middle, right = 'text-anchor="middle"', 'text-anchor="end"'
    shapes = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" '
        f'viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="12" fill="{INK}">',
        f"<title>{escape(title)}</title>",
        f'<clipPath id="plot"><path d="M0 {TOP}H{WIDTH}V{BOTTOM}H0z"/></clipPath>',
        _text(LEFT, 16, title, 'font-size="15" font-weight="bold"'),
        _text((LEFT + RIGHT) / 2, BOTTOM + 32, "seconds", middle),
        _text(-(TOP + BOTTOM) / 2, 10, "held-out loss", f'{middle} transform="rotate(-90)"'),
        _rule(BOTTOM, ""),
    ]
    shapes += [_text(x(tick), BOTTOM + 14, f"{tick:g}", middle) for tick in _ticks(0, end)]
    for tick in _ticks(low, low + SPAN):
        shapes += [_rule(y(tick), 'opacity="0.2"'), _text(LEFT - 8, y(tick), f"{tick:.1f}", right)]
    if target is not None and low < target < low + SPAN:
        shapes.append(_rule(y(target), 'stroke-dasharray="4 4"'))
        shapes.append(_text(RIGHT, y(target) - 9, f"{target:g}", right))
    for i, (name, curve) in enumerate(curves.items()):
        stroke = f'fill="none" stroke="{COLOURS[i % len(COLOURS)]}" stroke-width="2"'
        points = " ".join(f"{x(seconds):.1f},{y(loss):.1f}" for seconds, loss in curve)
        line = TOP + 14 + 18 * i
        shapes.append(f'<polyline points="{points}" {stroke} clip-path="url(#plot)"/>')
        shapes.append(f'<path d="M{RIGHT - 250} {line}h20" {stroke}/>')
        shapes.append(_text(RIGHT - 224, line, name))
    return "\n".join([*shapes, "</svg>\n"])
