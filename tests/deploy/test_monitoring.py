"""The Compose files, and what they and the manifests ask of a server's metrics port."""

import contextlib
import http.client
import json
import os
import re
import urllib.parse

import numpy as np
import pytest

from deploy.deployment import (
    free_port,
    is_listening,
    manifest,
    parse_yaml,
    pod_spec,
    replaced,
    run,
    running,
    succeeds,
)
from support.checkout import ROOT, needs_checkout
from support.wire import wait_until

pytestmark = needs_checkout


def get(address, path):
    with contextlib.closing(http.client.HTTPConnection(address)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read()


def dashboard_queries():
    dashboard = json.loads((ROOT / "docker/grafana/dashboard.json").read_text())
    return [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]


@pytest.mark.parametrize("has_gpu", [True, False])
def test_compose_accepts_its_files(has_gpu, tmp_path):
    files = ["compose.yaml"] if has_gpu else ["compose.yaml", "compose.cpu.yaml"]
    no_engine = os.environ | {"DOCKER_HOST": f"unix://{tmp_path}/none", "MODELS": str(tmp_path)}
    files.append("compose.openai.yaml")
    command = ["docker-compose", *(f"--file={file}" for file in files), "config", "--format=json"]
    services = json.loads(run(*command, cwd=ROOT / "docker", env=no_engine))["services"]
    assert ("nvidia" in json.dumps(services["kernelwire"])) == has_gpu
    assert {port["host_ip"] for each in services.values() for port in each["ports"]} == {
        "127.0.0.1"
    }


@pytest.mark.cpu
def test_probes_and_the_health_check_need_no_credentials(start_server, certificates, tokens):
    server = start_server("--metrics_listen=127.0.0.1:0", *certificates.tls_flags, *tokens.flags)
    [container] = pod_spec("kernelwire-server")["containers"]
    for probe in ("livenessProbe", "readinessProbe"):
        assert get(server.metrics_address(), container[probe]["httpGet"]["path"])[0] == 200
    run(ROOT / "docker/healthcheck", server.metrics_address().partition(":")[2])


@pytest.mark.cpu
def test_the_health_check_fails_while_the_server_drains(start_server):
    server = start_server("--metrics_listen=127.0.0.1:0", "--lease_grace_seconds=300")
    client = server.connect()
    assert client.lease_id
    server.process.terminate()
    wait_until(lambda: "open leases" in server.log())
    assert not succeeds(ROOT / "docker/healthcheck", server.metrics_address().partition(":")[2])
    client.close()
    assert server.process.wait() == 0


@pytest.mark.cpu
def test_prometheus_scrapes_a_server_and_yields_the_autoscalers_metrics(start_server, tmp_path):
    server = start_server("--metrics_listen=127.0.0.1:0")
    # With the labels that Kubernetes's service discovery would add.
    target = f'["{server.metrics_address()}"]\n        labels: {{namespace: kernelwire, pod: p}}'
    config = (ROOT / "docker/prometheus.yml").read_text()
    (tmp_path / "config").write_text(replaced(config, {'["kernelwire:9090"]': target, "5s": "1s"}))

    [values] = parse_yaml((ROOT / "kubernetes/adapter-values.yaml").read_text())
    rules = values["rules"]["custom"]
    metrics = manifest("HorizontalPodAutoscaler", "kernelwire")["spec"]["metrics"]
    assert [m["pods"]["metric"]["name"] for m in metrics] == [rule["name"]["as"] for rule in rules]
    queries = [
        replaced(
            rule["metricsQuery"],
            {
                "<<.Series>>": rule["name"]["matches"].strip("^$"),
                "<<.LabelMatchers>>": 'namespace="kernelwire",pod=~"p"',
                "<<.GroupBy>>": "pod",
            },
        )
        for rule in rules
    ]

    port, client, x = free_port(), server.connect(), np.ones((2, 2), np.float32)

    def send(query):
        return get(f"127.0.0.1:{port}", f"/api/v1/query?query={urllib.parse.quote(query)}")

    def ask(query):
        status, body = send(query)
        return json.loads(body)["data"]["result"] if status == 200 else []

    def shows_queueing():
        client.matmul(x, x)
        return ask(f"{queries[0]} > 0")

    flags = [f"--config.file={tmp_path}/config", f"--storage.tsdb.path={tmp_path}/data"]
    with running("prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}") as prometheus:
        wait_until(lambda: is_listening(prometheus, port))
        wait_until(shows_queueing)
        for rule, query in zip(rules, queries, strict=True):
            assert [each["metric"] for each in ask(query)] == [{"pod": "p"}]
            assert ask(rule["seriesQuery"])
        for query in dashboard_queries():
            assert send(query.replace("$__rate_interval", "1m"))[0] == 200, query


@pytest.mark.cpu
def test_the_dashboard_asks_only_for_metrics_that_a_server_has(start_server):
    server = start_server("--metrics_listen=127.0.0.1:0")
    server.connect().server_info()
    asked = set(re.findall(r"kernelwire_\w+", " ".join(dashboard_queries())))
    assert "kernelwire_waiting_requests" in asked
    wait_until(lambda: b"\nkernelwire_calls_total" in get(server.metrics_address(), "/metrics")[1])
    exported = get(server.metrics_address(), "/metrics")[1].decode()
    assert asked <= set(re.findall(r"^\w+", exported, re.MULTILINE))
