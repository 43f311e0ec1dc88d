"""The order in which pending tasks start."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from swarm_scheduler import FairQueue
from swarm_task import QueueKey

KEYS = [QueueKey(name, "") for name in "abc"]
keys = st.sampled_from(KEYS)
actions = st.tuples(
    st.sampled_from(["push", "push", "pop", "pop", "fill", "free"]), keys, st.sampled_from("xyz")
)


@given(st.lists(actions, max_size=60))
def test_every_task_with_capacity_is_popped_once_in_order(steps):
    queue, full_keys, waiting = FairQueue(), set(), {}
    for index, (action, key, family) in enumerate([*steps, *[("pop", None, None)] * 60]):
        if action == "push":
            queue.push(key, family, str(index))
            waiting[str(index)] = key, family
        elif action == "fill":
            full_keys.add(key)
        elif action == "free":
            full_keys.discard(key)
            queue.reopen(key)
        elif (popped := queue.pop(lambda key: key not in full_keys)) is None:
            assert {key for key, _ in waiting.values()} <= full_keys
        else:
            assert waiting[popped][0] not in full_keys
            assert popped == next(
                name for name, entry in waiting.items() if entry == waiting[popped]
            )
            del waiting[popped]
        assert bool(queue) == bool(waiting)


def test_wide_family_does_not_starve_a_small_one_and_a_full_key_is_checked_once():
    queue, check_counts = FairQueue(), Counter()

    def has_capacity(key):
        check_counts[key.workspace] += 1
        return key.workspace != "full"

    queue.push(QueueKey("full", ""), "stuck", "never")
    for index in range(150):
        queue.push(QueueKey(f"w{index}", ""), "wide", str(index))
    queue.push(QueueKey("other", ""), "small", "small")
    assert [queue.pop(has_capacity) for _ in range(4)] == ["0", "small", "1", "2"]
    assert check_counts["full"] == 1
