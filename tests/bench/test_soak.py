"""A few seconds of bench/soak. Its targets need a quiet machine, so only its faults count here."""

import json
import subprocess
import sys

MISSED_A_TARGET = 3
SEQ = {"cpu": 128, "cuda": 8192}


def test_overload_cancels_and_killed_clients_cause_no_fault(pytestconfig, device, tmp_path):
    report = tmp_path / "report.json"
    command = [sys.executable, pytestconfig.rootpath / "bench/soak/main.py", f"--device={device}"]
    command += ["--seconds=3", f"--seq={SEQ[device]}", "--limit=280", f"--report={report}"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode in (0, MISSED_A_TARGET), result.stdout + result.stderr

    found = json.loads(report.read_text())
    assert found["faults"] == []
    assert found["killed_at_work"] > 0
    assert any(step["output_tokens_per_second"] > 0 for step in found["writers"].values())
    assert any("CANCELLED" in step["failures"] for step in found["tenants"].values())
