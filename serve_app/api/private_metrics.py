"""Filters /metrics, so that one API key cannot learn the other keys' names or usage."""

from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample


class Families(list[Metric]):
    """Metrics that have been collected already, in the form that `generate_latest` takes."""

    def collect(self) -> list[Metric]:
        return self


def as_seen_by(key_name: str, page: bytes) -> bytes:
    """Return the metrics `page` with the label of every key but `key_name` blanked.

    The other keys' counters are added to the series with an empty key, so sums stay right.
    """
    families = Families(text_string_to_metric_families(page.decode()))
    for family in families:
        merged: dict[object, Sample] = {}
        for sample in family.samples:
            if sample.labels.get("key", "") not in ("", key_name):
                if family.type != "counter":  # Gauges such as `_created` cannot be summed.
                    continue
                sample = sample._replace(labels=sample.labels | {"key": ""})
            series = (sample.name, *sorted(sample.labels.items()))
            earlier = merged[series].value if series in merged else 0
            merged[series] = sample._replace(value=earlier + sample.value)
        family.samples = list(merged.values())
    return generate_latest(families)
