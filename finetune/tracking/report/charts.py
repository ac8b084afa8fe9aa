"""Curves as coordinates for an SVG, with as many points as a screen can show."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

WIDTH, HEIGHT = 400, 220
LEFT, RIGHT, TOP, BOTTOM = 52, 384, 10, 192

_POINTS = 160
_DOTTED = 40

Point = tuple[float, float]


class Tick(NamedTuple):
    at: float
    label: str


class Curve(NamedTuple):
    run: int
    line: str
    band: str  # from the least to the greatest value behind each point
    dots: list[tuple[float, float, str]]


@dataclass(frozen=True)
class Chart:
    title: str
    curves: list[Curve]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


def chart(title: str, series: Sequence[Sequence[Point]]) -> Chart | None:
    """`series` has each run's (step, value) pairs."""
    buckets = [_buckets(points) for points in series]
    values = [value for own in buckets for _, *three in own for value in three]
    if not values:
        return None
    last_step = max(max(points[-1][0] for points in series if points), 1)
    y_values = _round_numbers(min(values), max(values))

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / last_step, 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - y_values[0]) / (y_values[-1] - y_values[0]), 1)

    def path(points: Sequence[Point]) -> str:
        return " ".join(f"{x(step)},{y(value)}" for step, value in points)

    curves = []
    for run, own in enumerate(buckets):
        means = [(step, mean) for step, mean, _, _ in own]
        outline = [(step, low) for step, _, low, _ in own] + [(step, high) for step, _, _, high in reversed(own)]
        dots = [(x(step), y(mean), f"step {step:,.0f}: {mean:.5g}") for step, mean in means if len(own) <= _DOTTED]
        curves.append(Curve(run, path(means), path(outline) if len(own) < len(series[run]) else "", dots))
    steps = [step for step in _round_numbers(0, last_step) if step <= last_step and step == int(step)]
    x_ticks = [Tick(x(step), f"{step:,.0f}") for step in steps]
    return Chart(title, curves, x_ticks, [Tick(y(value), _label(value)) for value in y_values])


def _buckets(points: Sequence[Point]) -> list[tuple[float, float, float, float]]:
    """The mean step, and the mean, the least and the greatest value, so that a single spike still shows."""
    size = -(-len(points) // _POINTS)
    groups = (zip(*points[first : first + size], strict=True) for first in range(0, len(points), size or 1))
    return [(fmean(steps), fmean(values), min(values), max(values)) for steps, values in groups]


def _round_numbers(low: float, high: float) -> list[float]:
    """About five, which enclose both."""
    if high - low <= abs(high) * 1e-6:
        low, high = low - (abs(low) or 1) / 2, high + (abs(high) or 1) / 2
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= (high - low) / 5)
    return [gap * count for count in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _label(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e6 else f"{value:.4g}" if abs(value) > 1e-3 else f"{value:.3g}"
