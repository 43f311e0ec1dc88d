"""The TUI's text measurement, pane contents, navigation and frame layout, without a terminal."""

import subprocess
import sys
import time
from dataclasses import dataclass, field, replace
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import PROJECT
from swarm_task import Task, TerminalAddress
from swarm_tui_render import (
    Cursor,
    DataQuery,
    Page,
    Snapshot,
    Span,
    View,
    build_family_rows,
    build_workspace_rows,
    clip_text,
    compute_column_widths,
    fit_text,
    format_age,
    list_alert_messages,
    measure_width,
    render_header,
    render_key_hints,
    render_prompt,
    wrap_text,
)

MIXED_WIDTH_TEXT = st.lists(st.sampled_from(["a", " ", "汉", "🐝", "e\u0301"])).map("".join)
NO_SPEND = {"tokens": 0, "cost_usd": None, "unpriced": 0}


@dataclass
class FakeDataSource:
    snapshot: Snapshot
    query: DataQuery = field(default_factory=DataQuery)

    def get_activity_time(self, task):
        return task.started_at


def build_task(task_id, parent_id="", **fields):
    defaults = {"from_ws": ".", "to_ws": "a", "family": "family", "queued_at": time.time()}
    return Task(task_id=task_id, transfer_send_to=parent_id, **defaults | fields)


def build_workspace(path, back_edges=()):
    return {
        "path": path,
        "back_edges": list(back_edges),
        "swarm": "on",
        "terminal": "local",
        "channel": "embedded",
        "daemon": "ready",
    }


def build_status(scheduler_state="running", **fields):
    return {
        "scheduler": {"state": scheduler_state},
        "tasks_by_state": {},
        "paused": False,
        "paused_families": {},
        "holds": [],
        "questions": [],
        "messages": [],
        "alerts": [],
        "ledger_tail": [],
        "spend": NO_SPEND,
    } | fields


def build_alert(text):
    return {"kind": "notify", "message": text, "at": time.time(), "count": 1}


def build_detail(**fields):
    return {
        "task_id": "first",
        "from_ws": ".",
        "to_ws": "a",
        "state": "running",
        "outcome": None,
        "terminal": "",
        "started_at": time.time(),
        "ended_at": None,
        "tokens": None,
        "cost_usd": None,
        "cost_estimated": False,
        "unpriced": 0,
        "questions": [],
        "notes": [],
        "family_spend": NO_SPEND,
        "payload": "the payload",
        "result": None,
        "reason": "",
    } | fields


def build_source(**snapshot_fields):
    defaults = {
        "status": build_status(),
        "workspaces": [build_workspace("."), build_workspace("a")],
    }
    return FakeDataSource(Snapshot(**defaults | snapshot_fields))


def join_spans(line):
    return "".join(span.text for span in line)


def render_text(view, width=100, height=30):
    """Return the text of a frame, clipped as `Screen` clips it."""
    return "\n".join(
        "".join(clip_text(join_spans(segment.line), segment.width) for segment in row)
        for row in view.render_frame(width, height, footer=[Span("footer")])
    )


def find_span(view, text):
    frame = view.render_frame(120, 30, footer=[])
    spans = (span for row in frame for segment in row for span in segment.line)
    return next(span for span in spans if span.text.strip() == text)


@pytest.mark.parametrize(
    ("text", "width", "expected"),
    [("abc", 2, "ab"), ("abc", -1, ""), ("汉字", 3, "汉"), ("e\u0301x", 1, "e\u0301")],
)
def test_clip_text_splits_no_grapheme(text, width, expected):
    assert clip_text(text, width) == expected


@given(MIXED_WIDTH_TEXT, st.integers(0, 20))
def test_fit_text_returns_the_exact_width(text, width):
    assert measure_width(fit_text(text, width)) == width


def test_fit_text_marks_truncation_with_an_ellipsis():
    assert fit_text("汉字汉字", 6) == "汉字… "


@given(MIXED_WIDTH_TEXT, st.integers(8, 20))
def test_wrap_text_preserves_content_within_the_width(text, width):
    lines = list(wrap_text(text, width))
    assert "".join(lines) == text
    assert all(measure_width(line) <= width for line in lines)


def test_wrap_text_breaks_at_spaces_and_removes_control_sequences():
    assert list(wrap_text("\x1b[2Jthe first word\nnext", 12)) == ["the first ", "word", "next"]


def test_wrap_text_terminates_for_a_negative_width():
    assert list(islice(wrap_text("ab", -2), 3)) == ["a", "b"]


@pytest.mark.parametrize(
    ("age_s", "expected"), [(-5, "0s"), (30, "30s"), (90, "1m"), (7300, "2h"), (90_000, "1d")]
)
def test_age_uses_the_largest_whole_unit(age_s, expected):
    assert format_age(time.time() - age_s) == expected


def test_header_counts_closed_tasks_as_done():
    status = build_status(tasks_by_state={"done": 1, "closed": 1000})
    assert "1,001 done" in join_spans(render_header(status, 0, width=100))


def test_header_abbreviates_states_on_a_narrow_screen():
    status = build_status(tasks_by_state={"pending": 2, "failed": 3})
    assert "2 pen 3 fail " in join_spans(render_header(status, 0, width=40))


@pytest.mark.parametrize(("state", "expected"), [("running", "paused"), ("stopped", "stopped")])
def test_header_shows_a_pause_only_while_a_scheduler_runs(state, expected):
    assert f"● {expected}" in join_spans(render_header(build_status(state, paused=True), 0, 100))


def test_alerts_list_the_read_error_then_blockers_then_the_newest_alert():
    status = build_status(paused=True, alerts=[build_alert("older"), build_alert("newer")])
    read_error, blocker, *alerts = list_alert_messages(Snapshot(status, read_error="unreadable"))
    assert read_error == "unreadable"
    assert "`onlyne-swarm resume`" in blocker
    assert [alert.split()[0] for alert in alerts] == ["newer", "older"]


def test_prompt_shows_the_end_of_long_input():
    assert join_spans(render_prompt("Task: ", "one\ntwo\nthree", 17)) == " Task: two↵three "


def test_key_hints_omit_those_that_do_not_fit():
    assert join_spans(render_key_hints(20)).split() == ["?", "help", "q", "quit"]


def test_workspace_rows_are_depth_first_with_the_root_first():
    workspaces = [build_workspace(path) for path in ("a-b", "a/c", "a", "-x", ".")]
    rows = build_workspace_rows(Snapshot(workspaces=workspaces))
    assert [row.workspace["path"] for row in rows] == [".", "-x", "a", "a/c", "a-b"]


def test_workspace_rows_list_back_edges_and_at_most_five_hops():
    tasks = [build_task(str(index)) for index in range(7)]
    snapshot = Snapshot(workspaces=[build_workspace("a", ["b"])], running_tasks=tasks)
    _, edge_row, *hop_rows, omitted_row = build_workspace_rows(snapshot)
    assert edge_row.back_edges == ["b"]
    assert [row.running_task for row in hop_rows] == tasks[:5]
    assert omitted_row.omitted_hop_count == 2


def test_family_rows_are_depth_first_and_indent_only_siblings():
    parent_ids = {"top": "", "left": "top", "right": "top", "child": "left", "leaf": "child"}
    rows = build_family_rows([build_task(*item) for item in parent_ids.items()])
    assert [row.tree_prefix + row.task.task_id for row in rows] == [
        "top",
        "├ left",
        "│ ↳ child",
        "│ ↳ leaf",
        "└ right",
    ]


@given(st.integers(0, 300), st.integers(0, 60), st.booleans())
def test_columns_fit_in_the_pane(width, name_width, is_family_tree):
    widths = compute_column_widths(width, name_width, is_family_tree=is_family_tree)
    assert sum(widths.values()) + len(widths) <= width


def test_columns_of_a_narrow_pane_are_those_with_the_highest_priority():
    assert list(compute_column_widths(28, 4, is_family_tree=False)) == ["ID", "TO", "STATE", "AGE"]


def test_cursor_scrolls_only_when_it_leaves_the_visible_rows():
    cursor = Cursor()
    cursor.move_by(12, row_count=100)
    assert cursor.scroll_into_view(100, height=10) == range(3, 13)
    cursor.move_by(-5, row_count=100)
    assert cursor.scroll_into_view(100, height=10) == range(3, 13)


def test_cursor_is_clamped_when_the_list_shrinks():
    cursor = Cursor(index=50, first_visible_index=45)
    assert cursor.scroll_into_view(3, height=10) == range(3)
    assert cursor.index == 2


@given(st.integers(1, 250), st.integers(1, 60), st.sampled_from([None, *Page]))
def test_frame_covers_the_screen_exactly(width, height, page):
    view = View(build_source(tasks=[build_task("first")], detail=build_detail()))
    if page:
        view.toggle_page(page)
    frame = view.render_frame(width, height, footer=[])
    assert len(frame) == height
    assert {sum(segment.width for segment in row) for row in frame} == {width}


def test_frame_shows_only_the_read_error_before_the_first_status():
    assert render_text(View(FakeDataSource(Snapshot(read_error="unreadable")))) == "unreadable"


def test_narrow_frame_shows_only_the_focused_pane():
    view = View(build_source())
    assert "Workspaces" not in render_text(view, width=60)
    view.switch_pane()
    text = render_text(view, width=60)
    assert "Workspaces" in text
    assert "Tasks" not in text


def test_frame_counts_the_alerts_that_do_not_fit():
    status = build_status(alerts=[build_alert(str(index)) for index in range(5)])
    assert "(+3: a)" in render_text(View(build_source(status=status))).splitlines()[2]


def test_task_row_highlights_a_hop_with_no_recent_output():
    idle_task = build_task("idle", state="running", started_at=time.time() - 7300)
    view = View(build_source(tasks=[build_task("selected"), idle_task]))
    assert find_span(view, "2h").style == "red bold"


def test_task_row_describes_a_queued_cluster_job():
    address = TerminalAddress(kind="slurm", job_id="7", is_queued=True)
    task = build_task("first", state="running", terminal="job 7", terminal_address=address)
    text = render_text(View(build_source(tasks=[task], titles={"first": "title"})), width=140)
    assert " queued " in text
    assert "job 7: title" in text


def test_selection_follows_the_focused_pane():
    running_task = build_task("running", state="running")
    listed_task = build_task("listed", to_ws=".")
    view = View(build_source(tasks=[listed_task], running_tasks=[running_task]))
    assert view.get_selected_task() == listed_task
    assert view.get_selected_workspace()["path"] == "."
    view.switch_pane()
    assert view.get_selected_task() is None
    view.workspace_cursor.move_by(2, row_count=3)
    assert view.get_selected_task() == running_task
    assert view.get_selected_workspace()["path"] == "a"


def test_detail_page_omits_output_that_equals_the_result():
    view = View(
        build_source(detail=build_detail(result="final text"), detail_output="final text\n")
    )
    view.toggle_page(Page.DETAIL)
    assert render_text(view).count("final text") == 1


def test_detail_page_follows_new_output_only_at_its_end():
    output = "".join(f"line {index}\n" for index in range(100))
    source = build_source(detail=build_detail(), detail_output=output)
    view = View(source)
    view.toggle_page(Page.DETAIL)
    assert "line 99" in render_text(view)

    view.scroll_page(-1)
    source.snapshot = replace(source.snapshot, detail_output=output + "second batch\n")
    assert "line 99" not in render_text(view)

    view.scroll_page(2)
    source.snapshot = replace(source.snapshot, detail_output=output + "second batch\nthird batch\n")
    assert "third batch" in render_text(view)


def test_terminal_query_timeout_is_set_before_blessed_reads_it():
    code = "import swarm_tui, blessed.keyboard as k; print(k.TERMINAL_QUERY_TIMEOUT_SECONDS)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=PROJECT, env={}) == b"0.05\n"
