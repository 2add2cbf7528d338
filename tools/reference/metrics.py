"""The server's metrics, as they are collected once every one of them has a sample."""

from collections import Counter
from dataclasses import fields
from types import SimpleNamespace
from typing import Any, NamedTuple

from forerun.engine.core import EngineStats
from forerun.engine.idle import LearningStats
from forerun.outputs import SpeculationStats
from forerun.server.metrics import Metrics

_IMPLIED_LABELS = ("model_name", "engine", "le")


class Metric(NamedTuple):
    name: str
    kind: str
    labels: list[str]
    help: str


def every() -> list[Metric]:
    """Without those of the process, which prometheus_client adds only on Linux."""
    metrics = Metrics()
    metrics.http_requests.labels("/", "GET", "2xx").inc()
    model = metrics.add_model("model")
    one = Counter({"name": 1})
    model.speculation = SpeculationStats(
        drafted_by_depth=Counter({1: 1}), drafted_by_drafter=one, accepted_by_drafter=one, backoffs=one
    )
    stats: dict[str, Any] = {each.name: 1 for each in fields(EngineStats)} | {"learning": LearningStats(first_guess=1)}
    engine: Any = SimpleNamespace(stats=lambda: EngineStats(**stats))
    model.follow(engine)
    return sorted(
        Metric(
            family.name + ("_total" if family.type == "counter" else ""),
            family.type,
            [label for label in family.samples[0].labels if label not in _IMPLIED_LABELS],
            family.documentation,
        )
        for family in (*metrics.collect(), *metrics.http_requests.collect())
    )
