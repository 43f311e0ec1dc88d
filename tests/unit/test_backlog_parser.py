"""Backlog files, as people and `gh` write them."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from swarm_backlog import parse_backlog
from swarm_errors import SwarmError

SECTION = "\n\nIn the backlog, this is under: "


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\ufeff# Tonight\r\n\r\n- [ ] a\r\n- [x] b\r\n* [ ] c\r\n+ [X] d\r\n", ["a", "c"]),
        ("- [ ]a\n- [x]done\n- [ ] b\n- [x](link)\n- []byte", ["a", "b"]),
        ("1. [ ] a\n2) [] b\n3) [-] dropped\n4) note", ["a", "b"]),
        (
            "- [ ] a\n  - detail\n    - [ ] step\n\n  more\n- [ ] b",
            ["a\n- detail\n  - [ ] step\n\nmore", "b"],
        ),
        ("1. [ ] a\n  - [ ] two spaces\n2. [ ] b", ["a\n- [ ] two spaces", "b"]),
        ("- [ ] a\n\t- tab\nlazy line\n\nparagraph", ["a\n\t- tab\nlazy line"]),
        ("- [ ] a\n  ```\n  - [ ] code\n  ```\n", ["a\n```\n- [ ] code\n```"]),
        ("```\n- [ ] code\n```\n<!--\n- [ ] comment\n-->\n\n> - [ ] quote\n\n- [ ] a", ["a"]),
        ("- [ ] a\n<details>\n<summary>x</summary>\n- [ ] b\n\n  c\n</details>", ["a", "b\n\nc"]),
        ("<div>\n    <p>x</p>\n    2. [ ] a\n    3. [ ] b\n</div>", ["a", "b"]),
        ("<div><!--\n- [ ] x\n-->\n\n<pre>\n- [ ] x\n</pre>\n- [ ] a", ["a"]),
        ("- [ ] a\n  <details>\n  - [ ] b\n  </details>", ["a\n<details>\n- [ ] b\n</details>"]),
        ("- a\n  - detail\n- [link](x) b\n", ["a\n- detail", "[link](x) b"]),
        (
            "- [x] done\n  - [ ] rest\n- group\n  - [ ] b",
            [f"rest{SECTION}done", f"b{SECTION}group"],
        ),
        ("# x\n- [ ] test\n# y\n- [ ] test", [f"test{SECTION}x", f"test{SECTION}y"]),
        ("- [ ] a\n- [ ] a\n- [ ]\n- [ ] `b` *c* \\_", ["a", "`b` *c* \\_"]),
    ],
)
def test_checklist_gives_the_open_items_with_their_details(text, expected):
    assert [request.payload for request in parse_backlog(text)] == expected


def test_identity_survives_reformatting_and_a_new_heading():
    [before] = parse_backlog("# Monday\n- [ ] a\n  b")
    [after, _] = parse_backlog("# Tuesday\r\n1. [ ] a b\r\n# Later\r\n* [ ] c")
    assert before.identity == after.identity


def test_issues_keep_their_order_and_number_and_closed_ones_are_omitted():
    issues = [
        {"number": 9, "title": "a\nb", "body": None},
        {"number": 5, "title": "old", "state": "CLOSED"},
        {"number": 2, "title": "c \ud800", "body": "x\ry"},
    ]
    requests = parse_backlog(json.dumps(issues, indent=2))
    assert [(r.issue_number, r.title) for r in requests] == [(9, "a b"), (2, "c ?")]
    assert requests[1].payload.endswith("\n\n> x\n> y\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no open item"),
        ("[]", "no open item"),
        ("- [x] done\n- note", "no open item"),
        ('[{"number": 1', "invalid JSON"),
        ('[{"title": "x"}]', "entry 1 .* `number`"),
        ('[{"number": true, "title": "x"}]', "entry 1"),
        ('[{"number": 1, "title": "x"}, {"number": 2, "title": "x", "body": 3}]', "entry 2"),
        ("- [ ] a".encode("utf-16-le").decode(), "UTF-8"),
        ("".join(f"- [ ] {index}\n" for index in range(1001)), "1,001 open items"),
    ],
    ids=range(9),
)
def test_invalid_backlog_is_rejected_with_its_cause(text, message):
    with pytest.raises(SwarmError, match=message):
        parse_backlog(text)


FRAGMENTS = [
    "- ",
    "1. ",
    "[ ] ",
    "[x] ",
    "\n",
    "\r",
    "  ",
    "\t",
    "```",
    "#",
    "> ",
    "a",
    "---",
    "[{",
    "<div>",
    "\x0c",
]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=30).map("".join))
def test_any_text_gives_titled_requests_or_an_error(text):
    with suppress(SwarmError):
        assert all(
            request.payload.startswith(request.title) and request.title
            for request in parse_backlog(text)
        )
