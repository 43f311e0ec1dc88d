"""Runs the real tests, and sends each failure back along the back edge."""

import os
import re
import subprocess
import sys
import time


def send(*words):
    subprocess.run(["onlyne-swarm", "send", *words], check=True, stdout=subprocess.DEVNULL)


time.sleep(float(os.environ.get("DEMO_PACE", "0")))
tests = subprocess.run([sys.executable, "-B", "-m", "unittest"], capture_output=True, text=True)
failing = re.findall(r"^(?:FAIL|ERROR): .*test_textstats\.(\w+)", tests.stderr, re.MULTILINE)
for module in map(str.lower, failing):
    send("coder", f"Fix module {module}.\n\n{tests.stderr}")
    print(f"Sent {module} back: {re.search(r'.*Error.*', tests.stderr)[0]}")
if failing:
    send("reviewer", "Review the fixes.", "--after", "sent")
else:
    tests.check_returncode()
    print("Approved: all the tests pass.")
