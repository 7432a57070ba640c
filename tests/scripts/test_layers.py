"""The lint that holds the direction of includes."""

import runpy
from pathlib import Path

import pytest

from support.checkout import ROOT, needs_checkout

pytestmark = needs_checkout


@pytest.fixture
def passes(tmp_path, monkeypatch):
    """Whether a checkout passes in which `file` has this one include."""
    check = runpy.run_path(str(ROOT / "scripts/layers.py"))["check"]
    monkeypatch.chdir(tmp_path)

    def passes(file, include):
        Path(file).parent.mkdir(parents=True)
        Path(file).write_text(f"// A header.\n#include {include}\n")
        return check([Path(file)])

    return passes


@pytest.mark.parametrize(
    ("file", "include"),
    [
        ("server/app/a.cc", '"kernels/common/b.h"'),
        ("server/engine/plans/a.h", '"server/engine/tensors/b.h"'),
        ("server/engine/a.h", '"kernelwire/v1/service.pb.h"'),
        ("server/rpc/a.h", '"kernelwire/v1/service.grpc.pb.h"'),
        ("server/telemetry/log.cc", '"grpc/support/log.h"'),
        ("kernels/cuda/a.cu", '"base/b.h"'),
        ("base/a.h", "<vector>"),
        ("client/cli/explain.cc", '"server/plan/b.h"'),
        ("tests/kernels/a_test.cc", '"server/app/b.h"'),
    ],
)
def test_an_include_may_point_down(passes, file, include):
    assert passes(file, include)


@pytest.mark.parametrize(
    ("file", "include"),
    [
        ("server/telemetry/a.h", '"server/rpc/b.h"'),
        ("server/plan/a.h", '"formats/tensors/b.h"'),
        ("server/device/a.h", '"graph/ir/b.h"'),
        ("server/engine/a.h", "<grpcpp/grpcpp.h>"),
        ("server/engine/a.h", '"kernelwire/v1/service.grpc.pb.h"'),
        ("server/telemetry/metrics.cc", '"grpcpp/grpcpp.h"'),
        ("kernels/cpu/a.cc", '"kernelwire/v1/graph.pb.h"'),
        ("base/a.h", '"google/protobuf/message.h"'),
        ("client/cpp/a.h", '"server/plan/b.h"'),
        ("client/cli/load/a.cc", '"server/plan/b.h"'),
        ("client/cli/explain.cc", '"server/engine/b.h"'),
        ("graph/a.h", '"tests/support/b.h"'),
        ("graph/a.h", '"../server/plan/b.h"'),
    ],
)
def test_any_other_include_is_refused_by_its_line(passes, capsys, file, include):
    assert not passes(file, include)
    assert f"{file}:2: " in capsys.readouterr().out


def test_a_new_folder_must_be_given_its_layer(passes, capsys):
    assert not passes("server/cache/a.h", "<vector>")
    assert "is in no layer" in capsys.readouterr().out
