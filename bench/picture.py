"""Capture the TUI in tmux while the demo runs, and write the screenshot to docs/tui.svg."""

import re
from html import escape

from harness import PROJECT, Screen, wait_until
from measurement import create_swarm
from swarm_starter import copy_package_data

COLUMN_COUNT = 120
ROW_COUNT = 22
CELL_WIDTH_PX = 8.4
CELL_HEIGHT_PX = 18
BASELINE_OFFSET_PX = 14
MARGIN_PX = 10
FOREGROUND_COLOR = "#d7dae0"
BACKGROUND_COLOR = "#1b1e24"

# SGR codes
RESET = 0
BOLD = 1
DIM = 2
REVERSE = 7
COLORS = {31: "#ef6b73", 32: "#8fce72", 33: "#e5c07b", 35: "#c792ea", 36: "#5ccfe6"}
CLEARED_CODES = {22: {BOLD, DIM}, 27: {REVERSE}, 39: set(COLORS)}


def apply_sgr_code(active_codes, code):
    """Return the set of SGR codes that are active after `code`."""
    if code == RESET:
        return set()
    cleared_codes = set(COLORS) if code in COLORS else CLEARED_CODES.get(code, set())
    return (active_codes - cleared_codes) | {code}


def render_screen(screen_text):
    """Yield the SVG elements for `screen_text`, which contains SGR sequences."""
    active_codes = set()
    for row, line in enumerate(screen_text.splitlines()):
        column = 0
        for parameters, text in re.findall(r"\x1b\[([\d;]*)m|([^\x1b]+)", line):
            if text:
                yield from render_span(text, row, column, active_codes)
                column += len(text)
            else:
                for parameter in parameters.split(";"):
                    active_codes = apply_sgr_code(active_codes, int(parameter or RESET))


def render_span(text, row, column, codes):
    x = MARGIN_PX + column * CELL_WIDTH_PX
    y = MARGIN_PX + row * CELL_HEIGHT_PX
    color = next((COLORS[code] for code in codes if code in COLORS), FOREGROUND_COLOR)
    if REVERSE in codes:
        size = f'width="{len(text) * CELL_WIDTH_PX:.1f}" height="{CELL_HEIGHT_PX}"'
        yield f'<rect x="{x:.1f}" y="{y}" {size} fill="{color}"/>'
        color = BACKGROUND_COLOR
    style = f'fill="{color}"'
    if BOLD in codes:
        style += ' font-weight="bold"'
    if DIM in codes:
        style += ' opacity=".55"'
    # SVG collapses consecutive spaces, so the text between them is positioned separately.
    for match in re.finditer(r"\S+( \S+)*", text):
        position = f'x="{x + match.start() * CELL_WIDTH_PX:.1f}" y="{y + BASELINE_OFFSET_PX}"'
        length = f'textLength="{len(match[0]) * CELL_WIDTH_PX:.1f}"'
        yield f"<text {position} {length} {style}>{escape(match[0])}</text>"


def format_svg(screen_text):
    width_px = COLUMN_COUNT * CELL_WIDTH_PX + 2 * MARGIN_PX
    height_px = ROW_COUNT * CELL_HEIGHT_PX + 2 * MARGIN_PX
    size = f'width="{width_px:.0f}" height="{height_px}"'
    font = 'font-family="Menlo, Consolas, DejaVu Sans Mono, monospace" font-size="14"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>',
        f'<rect {size} rx="6" fill="{BACKGROUND_COLOR}"/>',
        *render_screen(screen_text),
        "</svg>",
    ]
    return "\n".join(lines) + "\n"


def capture_demo_screen():
    with create_swarm() as swarm:
        copy_package_data("demo/project", str(swarm.root))
        copy_package_data("demo/schedule", f"{swarm.root}/.agents/.schedule")
        swarm.start(env={"DEMO_PACE": "2"})
        with Screen(swarm, "attach", size=(COLUMN_COUNT, ROW_COUNT)) as screen:
            swarm.submit("planner", "Write the textstats package.")
            wait_until(lambda: len(swarm.list_tasks("state = 'closed'")) == 5)
            screen.wait_for_text("5 done", "Fix module")
            return screen.capture_text("-e", "-N")


if __name__ == "__main__":
    (PROJECT / "docs/tui.svg").write_text(format_svg(capture_demo_screen()))
