"""A ring through the real onlyne daemon, compared with the Rust scheduler's event subscription."""

import json
import subprocess
from functools import partial

from harness import FIXTURES, build_message, wait_until
from measurement import create_swarm, measure_interleaved, print_table, time_call

SWARM_HOP_COUNT = 50
BASELINE_HOP_COUNT = 2


def time_swarm_hop(channel):
    with create_swarm() as swarm:
        swarm.link_programs("onlyne")
        swarm.install_program("pi", FIXTURES / "fake_pi_onlyne.py")
        swarm.write_template("a", "pi-onlyne", limits={"concurrency": 1})
        swarm.start("--channel", channel)
        elapsed_s = time_call(swarm.run_task, "a", {"ring": SWARM_HOP_COUNT - 1})
        assert len(swarm.wait_for_starts()) == SWARM_HOP_COUNT
        return elapsed_s / SWARM_HOP_COUNT


def wait_for_event_text(connection, expected_text):
    """Return the first event whose JSON contains `expected_text`, and discard all received events."""
    encoded_text = json.dumps(expected_text)[1:-1]
    event = connection.wait_for_event(lambda event: encoded_text in json.dumps(event))
    connection.events.clear()
    return event


def relay_hop_messages(scheduler, agent):
    """Exchange the three messages of one hop: the task, the agent's readiness and the delivery."""
    task = build_message("the raw task")
    agent.request("loopback", channel_id="loopback", text=task)
    wait_for_event_text(scheduler, task)

    agent.request("swarm_ready", channel_id="loopback", text="{}")
    event = wait_for_event_text(scheduler, "swarm_ready")
    scheduler.request("consume", event_seq=event["event_seq"])
    scheduler.events.clear()

    delivery = build_message("the delivery")
    agent.request("loopback", channel_id="loopback", text=delivery)
    wait_for_event_text(agent, delivery)


def time_baseline_hop():
    """Time only a hop's messages, with no process and no ledger, at 400 ms per event and tier."""
    with create_swarm() as swarm:
        swarm.link_programs("onlyne")
        swarm.write(".onlyne/config.toml", "")
        subprocess.Popen(["onlyne", "--workspace", ".", "run"], cwd=swarm.root, env=swarm.env)
        wait_until((swarm.root / ".onlyne/channels/loopback/out").exists)
        with swarm.connect_channel(".") as scheduler, swarm.connect_channel(".") as agent:
            scheduler.request("subscribe_events", priority=2**32 - 1, consume_timeout_ms=400)
            agent.request("subscribe_events", priority=1)
            relay_hop_messages(scheduler, agent)  # so that every timed hop follows another hop
            elapsed_s = sum(
                time_call(relay_hop_messages, scheduler, agent) for _ in range(BASELINE_HOP_COUNT)
            )
            return elapsed_s / BASELINE_HOP_COUNT


def main():
    measurements = {
        "baseline": time_baseline_hop,
        "onlyne-swarm, real daemon": partial(time_swarm_hop, "onlyne"),
        "onlyne-swarm, embedded": partial(time_swarm_hop, "embedded"),
    }
    times_s = measure_interleaved(measurements, 3)
    rows = [(name, hop_s * 1000, times_s["baseline"] / hop_s) for name, hop_s in times_s.items()]
    print_table("Ring of fake pi-onlyne agents", rows, ("", "ms per hop", "speedup"))


if __name__ == "__main__":
    main()
