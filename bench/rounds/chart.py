"""Draws results as an SVG: a panel of bars for each size, and in it a column for each team size."""

from rounds.contenders import CONTENDERS
from rounds.job import spelled
from rounds.report import figure
from rounds.results import Case, Results

# Middle tones, on no background, show on light and dark pages alike.
INK = "#7b838d"
GRADPOOL, PEER, FLOOR = "#3987e5", "#d97b29", "#9aa1a9"
LEGEND = {GRADPOOL: "gradpool, from Python", PEER: "Peers", FLOOR: "Floors, in C++"}
BARS = {
    "tensorflow": PEER,
    "gloo": PEER,
    "python-grpc": GRADPOOL,
    "python-bfloat16": GRADPOOL,
    "python-shm": GRADPOOL,
    "python-buffers": GRADPOOL,
    "bare-grpc": FLOOR,
    "bare-shm": FLOOR,
}

LABELS_WIDTH = 170
COLUMN_WIDTH = 320
LONGEST_BAR = 260
LINE = 19


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y + 11}" {attributes}>{words}</text>'


def _box(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="13" fill="{colour}"/>'


def _panel(cases: list[Case], top: int) -> tuple[list[str], int]:
    """Its shapes, and where it ends."""
    names = [name for name in BARS if all(name in case.times for case in cases)]
    if not names:
        return [], top
    longest = max(case.median(name) for case in cases for name in names)
    columns = [(LABELS_WIDTH + i * COLUMN_WIDTH, case) for i, case in enumerate(cases)]
    shapes = [
        _text(x, top, f"{spelled(case.size)}, {case.workers} workers", 'font-weight="bold"')
        for x, case in columns
    ]
    for line, name in enumerate(names, start=1):
        y = top + line * LINE
        label = CONTENDERS[name].title.replace("Python", "gradpool")
        shapes.append(_text(LABELS_WIDTH - 8, y, label, 'text-anchor="end"'))
        for x, case in columns:
            length = LONGEST_BAR * case.median(name) / longest
            shapes.append(_box(x, y, length, BARS[name]))
            shapes.append(_text(x + length + 5, y, figure(case.median(name))))
    return shapes, top + (len(names) + 2) * LINE


def draw(results: Results) -> str:
    by_size: dict[str, list[Case]] = {}
    for case in results.cases:
        by_size.setdefault(case.size, []).append(case)
    title = "Milliseconds a round: shorter is faster"
    shapes = [f"<title>{title}</title>"]
    shapes.append(_text(LABELS_WIDTH, 6, title, 'font-size="15" font-weight="bold"'))
    x = LABELS_WIDTH
    for colour, meaning in LEGEND.items():
        shapes += [_box(x, 30, 13, colour), _text(x + 18, 30, meaning)]
        x += 40 + 7 * len(meaning)
    bottom = 64
    for cases in by_size.values():
        panel, bottom = _panel(cases, bottom)
        shapes += panel
    width = max(x, LABELS_WIDTH + COLUMN_WIDTH * max(map(len, by_size.values())))
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom}" '
        f'viewBox="0 0 {width} {bottom}" font-family="sans-serif" font-size="12" fill="{INK}">'
    )
    return "\n".join([opening, *shapes, "</svg>\n"])
