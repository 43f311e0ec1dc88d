"""The workload of `hops` under Huey and LangGraph.

`peers.py NAME DIRECTORY [--no-fsync]` runs one entry of `BENCHMARKS`, with its database in
DIRECTORY, and prints the elapsed seconds. Each entry runs one warm-up task, starts the hop as the
lower bound does, and stores its output. `--no-fsync` applies only to Huey.
"""

import operator
import os
import sys
import threading
from typing import Annotated, TypedDict

lazy from huey import SqliteHuey
lazy from huey.signals import SIGNAL_COMPLETE
lazy from langgraph.checkpoint.sqlite import SqliteSaver
lazy from langgraph.graph import END, START, StateGraph
lazy from langgraph.types import Send

from measurement import time_call
from workload import (
    FAN_OUT_CONCURRENCY,
    FAN_OUT_HOP_COUNT,
    RING_HOP_COUNT,
    build_payload,
    parse_hop_count,
    run_hop,
)

HUEY_POLL_INTERVAL_S = 0.01


def time_huey(directory, worker_count, initial_payloads, hop_count, **storage_options):
    """Time `initial_payloads` and their descendants, which must be `hop_count` tasks in total."""
    queue = SqliteHuey(filename=f"{directory}/huey.db", **storage_options)
    completions = threading.Semaphore(0)

    @queue.task()
    def enqueue_hop(payload):  # a call enqueues the task, and a worker runs this body
        output = run_hop(payload)
        remaining_count = parse_hop_count(payload) - 1
        if remaining_count:
            enqueue_hop(build_payload(remaining_count))
        return output

    @queue.signal(SIGNAL_COMPLETE)
    def record_completion(*_):
        completions.release()

    def run_tasks(payloads, expected_count):
        for payload in payloads:
            enqueue_hop(payload)
        for _ in range(expected_count):
            completions.acquire()

    queue.create_consumer(
        workers=worker_count,
        worker_type="thread",
        initial_delay=HUEY_POLL_INTERVAL_S,
        max_delay=HUEY_POLL_INTERVAL_S,
        periodic=False,
    ).start()
    run_tasks([build_payload(1)], 1)
    elapsed_s = time_call(run_tasks, initial_payloads, hop_count)
    assert queue.result_count() == hop_count + 1
    return elapsed_s


def time_huey_ring(directory, **storage_options):
    payloads = [build_payload(RING_HOP_COUNT)]
    return time_huey(directory, 1, payloads, RING_HOP_COUNT, **storage_options)


def time_huey_fan_out(directory, **storage_options):
    payloads = [build_payload(1)] * FAN_OUT_HOP_COUNT
    return time_huey(directory, FAN_OUT_CONCURRENCY, payloads, len(payloads), **storage_options)


class RingState(TypedDict):
    payload: str
    output: str
    completed_count: int


class FanOutState(TypedDict):
    hop_count: int
    outputs: Annotated[list, operator.add]


def time_langgraph(directory, graph, warm_up_state, initial_state):
    """Return the elapsed seconds and the final state of `graph`, run from `initial_state`."""
    with SqliteSaver.from_conn_string(f"{directory}/langgraph.db") as saver:
        compiled_graph = graph.compile(checkpointer=saver)
        final_states = []

        def invoke_graph(state):
            config = {
                "recursion_limit": RING_HOP_COUNT + 1,
                "max_concurrency": FAN_OUT_CONCURRENCY,
                "configurable": {"thread_id": str(len(final_states))},
            }
            final_states.append(compiled_graph.invoke(state, config, durability="sync"))

        invoke_graph(warm_up_state)
        elapsed_s = time_call(invoke_graph, initial_state)
        return elapsed_s, final_states[-1]


def time_langgraph_ring(directory):
    def run_node(state):
        return {
            "output": run_hop(state["payload"]),
            "payload": build_payload(parse_hop_count(state["payload"]) - 1),
            "completed_count": state["completed_count"] + 1,
        }

    def select_next_node(state):
        return "hop" if parse_hop_count(state["payload"]) else END

    graph = StateGraph(RingState).add_node("hop", run_node).add_edge(START, "hop")
    graph.add_conditional_edges("hop", select_next_node)
    elapsed_s, final_state = time_langgraph(
        directory,
        graph,
        warm_up_state={"payload": build_payload(1), "completed_count": 0},
        initial_state={"payload": build_payload(RING_HOP_COUNT), "completed_count": 0},
    )
    assert final_state["completed_count"] == RING_HOP_COUNT
    return elapsed_s


def time_langgraph_fan_out(directory):
    def run_node(payload):
        return {"outputs": [run_hop(payload)]}

    def send_tasks(state):
        return [Send("hop", build_payload(1))] * state["hop_count"]

    graph = StateGraph(FanOutState).add_node("hop", run_node)
    graph.add_conditional_edges(START, send_tasks)
    elapsed_s, final_state = time_langgraph(
        directory,
        graph,
        warm_up_state={"hop_count": 1},
        initial_state={"hop_count": FAN_OUT_HOP_COUNT},
    )
    assert len(final_state["outputs"]) == FAN_OUT_HOP_COUNT
    return elapsed_s


BENCHMARKS = {
    "huey_ring": time_huey_ring,
    "huey_fan_out": time_huey_fan_out,
    "langgraph_ring": time_langgraph_ring,
    "langgraph_fan_out": time_langgraph_fan_out,
}


def main():
    name, directory, *flags = sys.argv[1:]
    storage_options = {"fsync": False} if "--no-fsync" in flags else {}
    print(BENCHMARKS[name](directory, **storage_options), flush=True)
    os._exit(0)  # Huey's worker threads would keep polling


if __name__ == "__main__":
    main()
