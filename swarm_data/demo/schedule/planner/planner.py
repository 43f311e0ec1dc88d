"""Fans out a task for each module that the tests import, and has the reviewer join them."""

import os
import re
import subprocess
import time
from pathlib import Path


def send(*words):
    subprocess.run(["onlyne-swarm", "send", *words], check=True, stdout=subprocess.DEVNULL)


time.sleep(float(os.environ.get("DEMO_PACE", "0")))
modules = re.findall(r"from textstats\.(\w+)", Path("test_textstats.py").read_text())
for module in modules:
    send("coder", f"Write module {module}.")
send("reviewer", "Review the package.", "--after", "sent")  # once, when all three have ended
print(f"Planned {len(modules)} modules: {', '.join(modules)}.")
