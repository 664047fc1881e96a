"""Seeded random values that are the same on any machine.

NumPy keeps PCG64's raw integers stable but not its distributions, so everything here is made from the former.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import numpy.typing as npt
import xxhash

from replay import units

MOST_TOKENS = 10_000_000  # in one prompt or reply
_MOST_COUNT = 1000  # of tool steps or sub-agents for one user message
_MOST_THINK_S = 86_400  # a day: a longer pause is a mistaken unit
_NORMAL = NormalDist()

Curve = Callable[[float], float]


@dataclass(frozen=True)
class Stream:
    """A named source of random values. Drawing from one changes no other."""

    name: str

    def __truediv__(self, name: object) -> "Stream":
        return Stream(f"{self.name}/{name}")

    @property
    def key(self) -> int:
        return xxhash.xxh3_64_intdigest(self.name.encode())

    def uniforms(self) -> Iterator[float]:
        """Endless values strictly between 0 and 1."""
        bits = np.random.PCG64(self.key)
        while True:
            yield from (((bits.random_raw(256) >> 12) + 0.5) / 2**52).tolist()

    def shuffled(self, count: int) -> npt.NDArray[np.intp]:
        return np.argsort(np.random.PCG64(self.key).random_raw(count), kind="stable")


def scrambled(values: npt.NDArray[np.uint64]) -> npt.NDArray[np.uint64]:
    """Multiplications and shifts with the constants of SplitMix64."""
    values = values * 0x9E3779B97F4A7C15
    values ^= values >> 30
    values *= 0xBF58476D1CE4E5B9
    values ^= values >> 27
    values *= 0x94D049BB133111EB
    return values


def _number(text: str) -> float:
    try:
        value = float(text)
        if 0 <= value < 1e15:
            return value
    except ValueError:
        pass
    raise ValueError(f"{text.strip()!r} is not a number from 0 to 1e15")


def _uniform(low: float, high: float) -> tuple[Curve, Curve]:
    return lambda x: min(1, max(0, (x - low) / (high - low))), lambda p: low + p * (high - low)


def _normal(mean: float, sd: float) -> tuple[Curve, Curve]:
    normal = NormalDist(mean, sd)
    return normal.cdf, normal.inv_cdf


def _lognormal(mean: float, sd: float) -> tuple[Curve, Curve]:
    variance = math.log1p((sd / mean) ** 2)
    logs = NormalDist(math.log(mean) - variance / 2, math.sqrt(variance))
    return lambda x: logs.cdf(math.log(x)) if x > 0 else 0, lambda p: math.exp(logs.inv_cdf(p))


_SHAPES = {"uniform": _uniform, "normal": _normal, "lognormal": _lognormal}  # each gives its CDF and the inverse


@dataclass(frozen=True)
class Distribution:
    """Whole numbers from `low` to `high`: tokens, or milliseconds."""

    low: int
    high: int
    quantile: Curve

    def draws(self, stream: Stream) -> Iterator[int]:
        if self.low == self.high:
            return itertools.repeat(self.low)
        return (min(self.high, max(self.low, round(self.quantile(p)))) for p in stream.uniforms())


def lengths(spec: str | int) -> Distribution:
    return _distribution(str(spec), _number, 1, MOST_TOKENS)


def counts(spec: str | int) -> Distribution:
    return _distribution(str(spec), _number, 0, _MOST_COUNT)


def pauses_ms(spec: str | float) -> Distribution:
    return _distribution(str(spec), lambda text: round(units.as_ns(units.seconds(text)) / 1e6), 0, _MOST_THINK_S * 1000)


def _distribution(spec: str, number: Callable[[str], float], low: int, high: int) -> Distribution:
    shape, _, arguments = spec.lower().replace(" ", "").rpartition(":")
    values = []
    for argument in arguments.split(","):
        if argument.startswith("min="):
            low = max(low, math.ceil(number(argument[4:])))
        elif argument.startswith("max="):
            high = min(high, math.floor(number(argument[4:])))
        else:
            values.append(number(argument))
    if shape and shape not in _SHAPES:
        raise ValueError(f"{shape!r} is not a known distribution")
    if len(values) != (2 if shape else 1):
        raise ValueError(f"{shape} takes two numbers" if shape else "several numbers need a distribution's name")
    first, second = values[0], values[-1]
    has_no_spread = second == first if shape == "uniform" else second == 0
    if not shape or has_no_spread:
        if not low <= first <= high or first % 1:
            raise ValueError(f"it must be a whole number from {low:,} to {high:,}")
        return Distribution(int(first), int(first), lambda _: first)
    if shape == "uniform":
        if first > second:
            raise ValueError("the lower end comes first")
        first, second = math.ceil(first) - 0.5, math.floor(second) + 0.5  # so that the ends are as likely as the rest
    try:
        cdf, inverse = _SHAPES[shape](first, second)
        below, within = cdf(low - 0.5), cdf(high + 0.5) - cdf(low - 0.5)
    except (ArithmeticError, ValueError):
        raise ValueError(f"no {shape} distribution has these figures") from None
    if within < 1e-6:
        raise ValueError(f"next to none of its values lie from {low:,} to {high:,}")
    # Drawing from the allowed part alone gives what drawing again would, with no loop.
    return Distribution(low, high, lambda p: inverse(min(below + p * within, 1 - 2**-53)))


def gap_variation(spec: str) -> float:
    """The coefficient of variation of the gaps of an arrival process."""
    name, _, argument = spec.lower().strip().partition(":")
    if name == "gamma" and argument:
        variation = _number(argument)
        if not 0.01 <= variation <= 20:
            raise ValueError("its CV must be from 0.01 to 20")
        return variation
    if argument or name not in ("constant", "poisson"):
        raise ValueError("it is not a known arrival process")
    return 1.0 if name == "poisson" else 0.0


def gaps(variation: float, stream: Stream) -> Iterator[float]:
    """Endless gamma-distributed values with a mean of 1."""
    if variation == 0:
        return itertools.repeat(1.0)
    uniforms = stream.uniforms()
    exact = (-math.log(p) for p in uniforms) if variation == 1 else _gammas(variation**-2, uniforms)
    return (round(gap * 2**24) / 2**24 for gap in exact)  # C libraries differ in a logarithm's last bit


def _gammas(shape: float, uniforms: Iterator[float]) -> Iterator[float]:
    """Marsaglia and Tsang's method for `shape` + 1, brought down by a uniform's root."""
    d = shape + 2 / 3
    for p, accept, lower in zip(uniforms, uniforms, uniforms, strict=True):
        x = _NORMAL.inv_cdf(p)
        v = (1 + x / math.sqrt(9 * d)) ** 3
        if v > 0 and math.log(accept) < x * x / 2 + d * (1 - v + math.log(v)):
            yield d * v * lower ** (1 / shape) / shape


def zipf_exponent(spec: str) -> float | None:
    """None for `even`."""
    name, _, argument = spec.lower().strip().partition(":")
    if name == "zipf":
        return _number(argument or "1")
    if name != "even" or argument:
        raise ValueError("it is not a known way to pick")
    return None


def picks(count: int, exponent: float | None, stream: Stream) -> Iterator[int]:
    """Endless numbers below `count`: by Zipf's law, or each once a round in a new order."""
    if exponent is None:
        rounds = ((stream / pass_number).shuffled(count).tolist() for pass_number in itertools.count())
        return itertools.chain.from_iterable(rounds) if count > 1 else itertools.repeat(0)
    bounds = list(itertools.accumulate(rank**-exponent for rank in range(1, count + 1)))
    return (bisect.bisect_left(bounds, p * bounds[-1]) for p in stream.uniforms())
