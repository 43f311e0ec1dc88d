"""An equal peer: it races for a goal, avoids approaches in the graveyard, and meets the gate."""

import json
import os
import subprocess
import time
from pathlib import Path

APPROACHES = {
    "prime": {
        "odd numbers are prime": "def is_prime(n):\n    return n % 2 == 1\n",
        "trial division": "def is_prime(n):\n    return n > 1 and all(n % d for d in range(2, n))\n",
    },
    "fib": {"recursion": "def fib(n):\n    return n if n < 2 else fib(n - 1) + fib(n - 2)\n"},
    "both": {
        "combine the two": "from fib import fib\nfrom prime import is_prime\n\n\n"
        "def prime_fibs(count):\n    return [fib(n) for n in range(count) if is_prime(fib(n))]\n"
    },
}


def swarm(*words):
    answer = subprocess.run(["onlyne-swarm", *words, "--json"], capture_output=True, check=False)
    return json.loads(answer.stdout)


def stake():
    """The module and approach of a goal that this peer has won, if any is left."""
    while True:
        board = swarm("board")["data"]
        dead_ends = {entry["text"] for entry in board["graveyard"]}
        if not (goals := [goal for goal in board["goals"] if not goal["met"]]):
            return None
        for goal in goals:
            module = goal["text"].split()[-1].removesuffix(".py")
            approach = next(name for name in APPROACHES[module] if name not in dead_ends)
            if not goal["stake"] and swarm("board", "stake", goal["name"], approach)["ok"]:
                return module, approach
        time.sleep(0.3)


if won := stake():
    module, approach = won
    time.sleep(float(os.environ.get("DEMO_PACE", "0")))
    Path(f"{module}.py").write_text(APPROACHES[module][approach])
    for _ in range(3):  # a script cannot learn from the gate's output, so a bad idea is buried
        if swarm("complete", f"Wrote {module}.py: {approach}.")["ok"]:
            break
else:
    print("Every goal was met.")
