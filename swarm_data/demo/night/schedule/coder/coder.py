"""A scripted coder. It fails the gate once, asks one question, and resolves a conflict."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

README = Path("README.md")
QUESTION = "Which format should the export use?"
TEST_SOURCE = """\
import unittest

from textstats.{name} import {name}


class FunctionTest(unittest.TestCase):
    def test_result(self):
        self.assertEqual({name}({arguments}), {expected!r})
"""


def write_function(signature, expression, arguments, expected):
    """Write a module with one function, and its test."""
    name = signature.partition("(")[0]
    Path(f"textstats/{name}.py").write_text(f"def {signature}:\n    return {expression}\n")
    test_source = TEST_SOURCE.format(name=name, arguments=arguments, expected=expected)
    Path(f"test_{name}.py").write_text(test_source)
    print(f"Added {name}, with a test.")


def add_to_readme(name):
    """Append `name` to the README. Two requests do this at once, so their changes conflict."""
    if name not in README.read_text():
        README.write_text(f"{README.read_text()}- `{name}`\n")


def write_export(prompt):
    if QUESTION not in prompt:
        options = ["--option", "JSON", "--option", "CSV"]
        subprocess.run(["onlyne-swarm", "ask", QUESTION, *options], check=True)
    elif re.findall("json|csv", prompt.lower())[-1:] == ["csv"]:
        write_function("export(text)", 'f"characters,{len(text)}"', "'ab'", "characters,2")
    else:
        expression = """f'{{"characters": {len(text)}}}'"""
        write_function("export(text)", expression, "'ab'", '{"characters": 2}')


prompt = sys.stdin.read()
time.sleep(float(os.environ.get("DEMO_PACE", "0")) * 2)
if "<<<<<<<" in README.read_text():
    README.write_text(re.sub(r"(?m)^[<=>|]{7}.*\n", "", README.read_text()))
    print("Kept both entries in README.md.")
elif "Count words" in prompt:
    write_function("count_words(text)", "len(text.split())", "'a  b'", 2)
    add_to_readme("count_words")
elif "Count lines" in prompt:
    is_second_attempt = Path("textstats/count_lines.py").exists()
    lines = "text.splitlines()" if is_second_attempt else 'text.split("\\n")'
    write_function("count_lines(text)", f"len({lines})", repr("a\nb\n"), 2)
    add_to_readme("count_lines")
elif "longest word" in prompt:
    write_function("find_longest(text)", "max(text.split(), key=len)", "'a swarm'", "swarm")
elif "Filter words" in prompt:
    expression = "[word for word in text.split() if eval(condition)]"
    write_function("filter_words(text, condition)", expression, "'a bee', 'len(word) > 1'", ["bee"])
else:
    write_export(prompt)
