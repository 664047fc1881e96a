import numpy as np
import pytest
from pytest import approx

from replay.analyze.run import Run
from replay.analyze.sessions import Activity
from tests.analyze.results import failed, ns, row, summarize, unsent, write


def agent(first_id=0, start=0, **columns):
    """A call, two sub-agents of which the second ends later, and a call that joins them."""
    calls = [
        {"due": 0, "at": [100, 200]},
        {"due": 250, "at": [400, 500], "after": [0], "agent": "quick", "think_ns": ns(50)},
        {"due": 300, "at": [30, 600], "after": [0], "agent": "slow", "think_ns": ns(100), "wait": 7},
        {"due": 1907, "at": [20, 93], "after": [1, 2], "think_ns": ns(1000)},
    ]
    return [
        row(
            first_id + turn,
            tokens=2,
            turn=turn,
            **{"session_id": first_id, **each, "due": each["due"] + start} | columns,
        )
        for turn, each in enumerate(calls)
    ]


def test_a_conversations_time_is_split_along_its_critical_path(tmp_path):
    summary = summarize(write(tmp_path / "r", agent() + agent(4, start=500)))
    assert (summary["median_session_ms"], summary["samples"]["session"]) == (2000, 2)
    assert summary["session_split_ms"] == {"thinking": 1100, "waiting": 7, "first_tokens": 150, "decoding": 743}
    assert {name: each["median_ttft_ms"] for name, each in summary["by_agent"].items()} == {
        "(main)": 60,
        "quick": 400,
        "slow": 30,
    }


def test_each_pass_of_a_loop_is_a_conversation_of_its_own(tmp_path):
    rows = [each for number in range(3) for each in agent(start=5000 * number, **{"pass": number})]
    times = Run.read(write(tmp_path / "r", rows)).sessions
    assert times.total.tolist() == [2000] * 3
    assert times.critical.tolist() == [True, False, True, True] * 3


def test_a_conversation_that_did_not_finish_is_left_out_and_counted(tmp_path):
    rows = [*agent(), row(4), unsent(5, session_id=4, turn=1), failed(6), unsent(7)]
    summary = summarize(write(tmp_path / "r", rows))
    assert (summary["samples"]["session"], summary["min_session_ms"]) == (1, 2000)
    assert "2 more began" in summary["notes"][0]


def test_with_no_finished_conversation_the_note_promises_no_times(tmp_path):
    summary = summarize(write(tmp_path / "r", [row(0), unsent(1, session_id=0, turn=1)]))
    assert "No conversation finished, of 1 that began" in summary["notes"][0]


def test_a_result_that_lost_a_turn_still_gets_its_report(tmp_path):
    summary = summarize(write(tmp_path / "r", [each for each in agent() if each["turn"] != 2]))
    assert (summary["completed"], summary["median_session_ms"]) == (3, None)
    assert "cannot be timed" in summary["notes"][0]


@pytest.mark.parametrize("seed", range(5))
def test_the_split_equals_a_plain_walk_back_through_any_graph(tmp_path, seed):
    random, rows, expected = np.random.default_rng(seed), [], []
    for session in range(8):
        paths = []  # each turn's end, and the thinking, first tokens and decoding that led to it
        for turn in range(random.integers(1, 9)):
            after = np.flatnonzero(random.random(turn) < 0.4).tolist()
            think, ttft, decode = random.uniform(1, 500, 3).round(3) * [turn > 0, 1, 1]
            due, *spent = max((paths[each] for each in after), default=(0, 0, 0, 0))
            paths.append((due + think + ttft + decode, *np.add(spent, [think, ttft, decode])))
            times = {"due": due + think, "at": [ttft, ttft + decode], "think_ns": ns(think)}
            rows.append(row(len(rows), tokens=2, session_id=session, turn=turn, after=after, **times))
        expected.append(max(paths))
    times = Run.read(write(tmp_path / "r", [rows[i] for i in random.permutation(len(rows))])).sessions
    found = [
        times.total,
        *(times.activities[each] for each in (Activity.THINKING, Activity.FIRST_TOKENS, Activity.DECODING)),
    ]
    by_session = np.argsort(times.keys)
    assert np.transpose(found)[by_session] == approx(np.array(expected), abs=1e-4)


def test_turns_that_were_lost_after_a_failure_miss_the_slo(tmp_path):
    rows = [row(i, session_id=i // 20, turn=i % 20) for i in range(180)]
    rows += [failed(180, session_id=9), *(unsent(i, session_id=9, turn=i - 180) for i in range(181, 200))]
    summary = summarize(write(tmp_path / "r", rows), slo="ttft=1s")
    assert (summary["slo_attainment"], summary["lost_turns"], summary["failed"]) == (0.9, 19, 1)


def test_rows_of_another_phase_are_in_no_figure(tmp_path):
    measured = [*agent(), *agent(4, start=500, phase="measured")]
    primed = [each | {"phase": "primer" if each["turn"] < 2 else None} for each in agent(8, start=900)]
    summary = summarize(write(tmp_path / "r", [failed(20, phase="primer"), *primed, *measured]))
    assert (summary["statuses"], summary["errors"], summary["total_output_tokens"]) == ({"ok": 10}, [], 20)
    assert (summary["samples"]["itl"], summary["samples"]["session"], summary["mean_session_ms"]) == (10, 2, 2000)
