"""The blackboard's state and snapshot."""

import random

from swarm_board import MAX_SNAPSHOT_BYTES, SCHEDULER, BoardState, format_snapshot
from swarm_task import (
    ChallengeEntry,
    GoalEntry,
    GraveyardEntry,
    ReleaseEntry,
    StakeEntry,
    VerifiedEntry,
)


def build_goal(name):
    return GoalEntry(author="user", goal=name, text=f"goal {name}", verify=[], after=[])


def build_stake(name, author="hop", text="idea"):
    return StakeEntry(author=author, goal=name, text=text, ttl_s=1, workspace="w")


def build_failure(name):
    return GraveyardEntry(author="hop", goals=[name], text="", summary=name, evidence="")


def test_indexes_match_the_goals_after_random_entries():
    generator = random.Random(1)
    names = [f"g{number}" for number in range(1, 9)]
    state = BoardState(map(build_goal, names))
    for _ in range(500):
        name = generator.choice(names)
        author = generator.choice(["a", "b", SCHEDULER])
        entries = [
            build_stake(name, author),
            ReleaseEntry(author=author, goal=name),
            ChallengeEntry(author=author, goal=name, text="汉" * 300),
            build_failure(name),
            VerifiedEntry(author=author, goals=[name], text="idea", patch=""),
        ]
        state.apply_entry(*generator.choices(entries, [40, 20, 20, 10, 1]))
        goals = state.goals.values()
        assert set(state.list_stakes()) == {goal.stake for goal in goals} - {None}
        assert list(state.open_goals) == [goal.name for goal in goals if not goal.met]
    assert len(format_snapshot(state).encode()) <= MAX_SNAPSHOT_BYTES


def test_snapshot_shows_open_goals_after_many_met_ones():
    state = BoardState(build_goal(f"g{number}") for number in range(1, 202))
    met_names = list(state.goals)[:200]
    state.apply_entry(VerifiedEntry(author="hop", goals=met_names, text="idea", patch=""))
    assert "- g201: goal g201\n- 200 met\n" in format_snapshot(state)


def test_hypothesis_stays_refuted_after_it_leaves_the_displayed_graveyard():
    state = BoardState([build_goal("g1")])
    for number in range(60):
        state.apply_entry(build_stake("g1", text=f"x < {number}"))
        state.apply_entry(build_failure("g1"))
    assert state.find_refutation(state.goals["g1"], "X  < 0.")
    assert state.find_refutation(state.goals["g1"], "x > 0") is None
