"""Measurements of speed. Each takes a session, and yields (label, value, unit)."""

import statistics
import time
from contextlib import closing

from benchmarks import harness, work

PER_SECOND = "/s"
OLD_TRANSACTION_SECONDS = 300
WARM_UP_CALLS = 10


def build_rate_measurement(label, body, count, **counts):
    """`counts` gives other sizes by entrant, so that each runs for a few seconds."""

    def measure(session):
        size = session.scale_count(counts.get(session.entrant.key.replace("-", "_"), count))
        session.warm_up(body, max(size // 5, 1))
        yield label, session.measure_rate(body, size), PER_SECOND

    return measure


def measure_latency(session):
    session.warm_up("empty", 20)
    yield from _measure_latency(session, "when idle", session.scale_count(150), 0.02, 0.06)
    yield from _measure_latency(session, "at 200 a second", session.scale_count(600), 0, 0.009)


def _measure_latency(session, when, count, *intervals):
    session.clear_timings()
    sent = session.run_driver("trickle", WARM_UP_CALLS + count, *intervals)
    session.wait(len(sent))
    waits = [
        1000 * (s.start - sent[s.number])
        for s in session.read_timings()
        if s.number >= WARM_UP_CALLS
    ]
    p99 = statistics.quantiles(waits, n=100, method="inclusive")[-1]
    yield f"Enqueue to start {when}, median", statistics.median(waits), "ms"
    yield f"Enqueue to start {when}, p99", p99, "ms"


def measure_enqueue(session):
    seconds = max(1.5 * session.scale, 0.1)
    yield "Enqueue, one producer", session.run_driver("produce", 1, seconds), PER_SECOND
    yield "Enqueue, 16 producers", session.run_driver("produce", 16, seconds), PER_SECOND


def measure_bulk_enqueue(session):
    count = session.scale_count(100_000)
    yield (
        f"Enqueue {count:,} at once",
        count / session.run_driver("fill", "empty", count),
        PER_SECOND,
    )


def measure_old_transaction(session):
    count, rates = session.scale_count(50_000), []
    session.warm_up("empty", count // 5)
    baseline_rate = statistics.median(session.measure_rate("empty", count) for _ in range(3))
    with closing(harness.connect(session.env["DATABASE_URL"])) as old:
        old.cursor().execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT txid_current()")
        until = time.monotonic() + OLD_TRANSACTION_SECONDS * session.scale
        while not rates or time.monotonic() < until:
            rates.append(session.measure_rate("empty", count))
    overall, last = statistics.harmonic_mean(rates), statistics.median(rates[-3:])
    yield "Drain before the old transaction", baseline_rate, PER_SECOND
    yield "Tasks run under it", count * len(rates), ""
    yield "Drain under it, overall", 100 * overall / baseline_rate, "%"
    yield "Drain under it, at the end", 100 * last / baseline_rate, "%"


def measure_straggler(session):
    count = session.scale_count(5000)

    def run(slow_at):
        session.warm_up("mostly_instant", count)
        session.enqueue_backlog("mostly_instant", count, slow_at)
        stored = session.wait(count, unfinished=int(slow_at is not None))
        session.wait(count + (slow_at is not None))
        ends = {s.number: s.end for s in session.read_timings() if s.number != work.SLOW_CALL}
        first = min(timing.start for timing in session.read_timings())
        return [ends[number] - first for number in range(count)], stored - first

    # Instant calls need only one runner. Slow ones leave others warm.
    session.warm_up("sleep_1s", 2)
    (alone, all_alone), (beside, all_beside) = run(None), run(count // 3)
    delay = max(late - early for early, late in zip(alone, beside, strict=True))
    yield "A 5 s call among 5,000: the most that another is delayed", 1000 * delay, "ms"
    yield (
        "A 5 s call among 5,000: the last result is later by",
        1000 * (all_beside - all_alone),
        "ms",
    )


def measure_concurrency(session):
    session.warm_up("meet", work.CONCURRENT_TASKS)
    session.enqueue_backlog("sleep_1s", work.CONCURRENT_TASKS)
    session.wait(work.CONCURRENT_TASKS)
    timings = session.read_timings()
    max_concurrent = max(
        sum(other.start <= s.start < other.end for other in timings) for s in timings
    )
    yield f"Of {work.CONCURRENT_TASKS} sleeping tasks, running at once", max_concurrent, ""
