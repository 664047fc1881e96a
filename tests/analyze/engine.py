"""A batching engine in virtual time, and runs on random ones in each of which one cause of a slow tail is planted."""

import random
from collections import deque
from dataclasses import dataclass, field, replace

import numpy as np

from tests.analyze.results import row


@dataclass
class Request:
    due: float
    prompt: int
    reply: int
    left: int = 0  # of its prompt
    at: list = field(default_factory=list)


@dataclass(frozen=True)
class Engine:
    """Times are in ms."""

    step: float
    decode: float
    prefill: float
    chunk: int
    noise: float
    network: float
    slots: int = 256
    pause: tuple = (0, 0)  # when, and for how long

    def serve(self, requests):
        served = [replace(each, left=each.prompt, at=[]) for each in requests]
        coming, batch, now, chance, (pause_at, pause) = deque(served), [], 0, random.Random(0), self.pause
        while coming or batch:
            now = now if batch else max(now, coming[0].due)
            while coming and coming[0].due <= now and len(batch) < self.slots:
                batch.append(coming.popleft())
            spent = 0
            for each in batch:
                share = min(each.left, self.chunk - spent)
                each.left, spent = each.left - share, spent + share
            now += self.step + self.decode * len(batch) + self.prefill * spent
            now += self.noise * chance.expovariate(1) * (chance.random() < 0.3)
            if now > pause_at:
                now, pause = now + pause, 0
            for each in batch:
                each.at += [now + self.network - each.due] * (not each.left)
            batch = [each for each in batch if len(each.at) < each.reply]
        return [
            row(i, due=each.due, at=each.at, tokens=each.reply, input_tokens=each.prompt)
            for i, each in enumerate(served)
        ]


def tail_ms(rows):
    ttft = np.array([each["first_token_ns"] - each["sent_ns"] for each in rows]) / 1e6
    return np.quantile(ttft, 0.98) - np.median(ttft)


def planted(plant, seed):
    """The rows of a run, or None unless it has a tail of which most goes when the plant is taken away."""
    chance = random.Random(f"{plant} {seed}")

    def between(low, high):
        return low * (high / low) ** chance.random()

    pace = between(4, 25), between(0.02, 0.4), between(0.01, 0.1), chance.choice([512, 2048, 8192, 10**6])
    engine = healthy = Engine(*pace, noise=chance.choice([0, 2, 6]), network=chance.choice([0, 5, 30]))
    prompt, reply, load = between(50, 1500), between(8, 60), chance.uniform(0.3, 0.5)
    if plant == "full batch":
        engine, load = replace(engine, slots=chance.choice([1, 2, 4, 8])), chance.uniform(0.7, 1.4)
    elif plant == "many prefills":
        healthy, prompt, load = replace(engine, prefill=engine.prefill / 10, chunk=10**6), between(1500, 6000), 0.8
    cost = reply * (engine.step / engine.slots + engine.decode) + prompt * (engine.prefill + engine.step / engine.chunk)
    dues = np.cumsum([chance.expovariate(load / cost) for _ in range(200)]).tolist()
    requests = usual = [Request(due, *(round(x * chance.uniform(0.75, 1.25)) for x in (prompt, reply))) for due in dues]
    if plant == "long prompts":
        requests = [replace(each, prompt=40_000) if i in (60, 140) else each for i, each in enumerate(usual)]
    elif plant == "pause":
        engine = replace(engine, pause=(dues[100], between(500, 3000)))
    rows = engine.serve(requests)
    return rows if tail_ms(rows) > max(100, 2.5 * tail_ms(healthy.serve(usual))) else None
