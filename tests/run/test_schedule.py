"""The schedule against a simulated clock, on seeded workloads."""

import heapq
import random

import pytest

from replay.run.shard.schedule import NEVER, Job, Schedule


def workload(rng):
    turns = [(rng.randint(0, 300), session) for session in range(25) for _ in range(rng.choice([1, 1, 2, 5]))]
    turns.sort()
    jobs, latest = [], {}
    for position, (arrival, session) in enumerate(turns):
        before = latest.get(session)
        if before:
            before.last = False
        latest[session] = Job(position, arrival, rng.randint(0, 9), before.position if before else -1)
        jobs.append(latest[session])
    return jobs, [session for _, session in turns]


def simulate(rng, jobs, slots, closed):
    """Feeds jobs as late as is allowed. Gives (start, end, failed) by position, and the positions skipped."""
    schedule, unfed, running, spans, now = Schedule(slots, closed), jobs[::-1], [], {}, 0
    while unfed or running or schedule.held:
        next_ns = min(schedule.next_ns(), running[0][0] if running else NEVER)
        if unfed and (schedule.starved if closed else unfed[-1].arrival_ns <= next_ns):
            schedule.add(unfed.pop())
            continue
        assert next_ns < NEVER, "stuck"
        now = max(now, next_ns)
        schedule.upcoming(now + rng.randint(0, 50))
        if running and running[0][0] <= now:
            end, position = heapq.heappop(running)
            schedule.end(jobs[position], end, "failed" if spans[position][2] else None)
        else:
            job = schedule.pop()
            assert job.position not in spans and job.released_ns == now
            spans[job.position] = (now, now + rng.randint(1, 40), rng.random() < 0.1)
            heapq.heappush(running, (spans[job.position][1], job.position))
    return spans, [job.position for job, _ in schedule.skipped]


def open_at(spans, at):
    return sum(start <= at < end for start, end, *_ in spans)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize(("slots", "closed"), [(None, False), (3, False), (3, True)])
def test_each_job_runs_once_as_soon_as_its_rules_allow(seed, slots, closed):
    rng = random.Random(seed)
    jobs, sessions = workload(rng)
    spans, skipped = simulate(rng, jobs, slots, closed)
    assert sorted([*spans, *skipped]) == list(range(len(jobs)))
    for job in jobs:
        blocked = job.after in skipped or (job.after >= 0 and spans[job.after][2])
        assert (job.position in skipped) == blocked
        if blocked or (closed and job.after < 0):
            continue
        start = spans[job.position][0]
        due = max(0 if closed else job.arrival_ns, spans[job.after][1] + job.think_ns if job.after >= 0 else 0)
        assert job.scheduled_ns == due <= start
        assert all(slots and not closed and open_at(spans.values(), at) == slots for at in range(due, start))
    if closed:
        talks = [[span for position, span in spans.items() if sessions[position] == s] for s in set(sessions)]
        seats = [(min(talk)[0], max(talk)[1]) for talk in talks]
        assert {open_at(seats, at) for at in range(max(seats)[0])} == {slots}
    elif slots:
        assert max(open_at(spans.values(), start) for start, _, _ in spans.values()) <= slots
