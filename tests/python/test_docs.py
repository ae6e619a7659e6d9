"""Runs every ```python block of README.md and docs/*.md.

The blocks of a page run in order, as one script, in an empty folder and with a fresh server at
$GRADPOOL_ADDRESS. Two HTML comments, which readers do not see, adjust this:

    <!-- setup                  Code that runs at this point: what the next block takes for
    w0 = np.zeros(3)            granted, or assertions on what the last one did.
    -->

    <!-- fragment -->           On the line before a block that cannot run. It is only compiled.
"""

import re
import sys
import textwrap

import pytest

from support import ROOT, run

PIECE = re.compile(
    r"(?P<fragment><!-- fragment -->\s*)?^ *```python\n(?P<block>.*?)^ *```"
    r"|^<!-- setup\n(?P<setup>.*?)^-->",
    re.MULTILINE | re.DOTALL,
)
PAGES = [
    page
    for page in sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/**/*.md")])
    if PIECE.search(page.read_text())
]


def script_of(text):
    """The page's code, each line where the page has it, so that a traceback points there."""
    lines = [""] * (text.count("\n") + 1)
    for piece in PIECE.finditer(text):
        kind = "setup" if piece["block"] is None else "block"
        code = textwrap.dedent(piece[kind])
        if piece["fragment"]:
            compile(code, "fragment", "exec")
        else:
            first = text.count("\n", 0, piece.start(kind))
            lines[first : first + code.count("\n")] = code.splitlines()
    return "\n".join(lines)


def test_blocks_and_setups_run_and_fragments_do_not():
    page = (
        "Hi\n<!-- setup\na = 1\n-->\n```python\nb = a\n```\n<!-- fragment -->\n```python\nc\n```\n"
    )
    assert script_of(page).split("\n") == ["", "", "a = 1", "", "", "b = a", *[""] * 6]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, server, tmp_path):
    script = tmp_path / f"{page.stem}_md.py"
    script.write_text(script_of(page.read_text()))
    run(sys.executable, script, cwd=tmp_path)
