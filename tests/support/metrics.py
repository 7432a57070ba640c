"""Reads what a server's --metrics_listen serves."""

import contextlib
import http.client
import re

import pytest

MONITORED = "--metrics_listen=127.0.0.1:0"


def get(address, path, verb="GET"):
    with contextlib.closing(http.client.HTTPConnection(address)) as connection:
        connection.request(verb, path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def metric(server, name):
    """One without labels."""
    _, page = get(server.metrics_address(), "/metrics")
    return float(re.search(rf"^kernelwire_{name} (\S+)$", page, re.MULTILINE)[1])


class Scrape:
    def __init__(self, server):
        parser = pytest.importorskip("prometheus_client.parser")
        status, self.text = get(server.metrics_address(), "/metrics")
        assert status == 200
        self.families = list(parser.text_string_to_metric_families(self.text))

    def values(self, name, **labels):
        return [
            sample.value
            for family in self.families
            for sample in family.samples
            if sample.name == f"kernelwire_{name}" and labels.items() <= sample.labels.items()
        ]

    def __call__(self, name, **labels):
        return sum(self.values(name, **labels))
