"""Writes one module. Like any coder, it gets one of them wrong the first time."""

import os
import re
import sys
import time
from pathlib import Path

FIRST_DRAFTS = {
    "words": "def count_words(text):\n    return len(text.split())\n",
    "lines": "def count_lines(text):\n    return len(text.split('\\n'))\n",
    "longest": "def longest_word(text):\n    return max(text.split(), key=len)\n",
}
SECOND_DRAFTS = {"lines": "def count_lines(text):\n    return len(text.splitlines())\n"}

verb, module = re.search(r"^(Write|Fix) module (\w+)", sys.stdin.read(), re.MULTILINE).groups()
time.sleep(float(os.environ.get("DEMO_PACE", "0")) * len(module) / 3)
file = Path("textstats", f"{module}.py")
file.parent.mkdir(exist_ok=True)
file.write_text((FIRST_DRAFTS if verb == "Write" else SECOND_DRAFTS)[module])
print(f"{'Wrote' if verb == 'Write' else 'Fixed'} {file}.")
