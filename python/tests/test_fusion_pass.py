"""The place of the fusion pass in Inductor: beside a user's pass, in its caches, and among its imports."""

import re
from pathlib import Path

import pytest
import torch
import warpweft
from compiling import SHAPE, Block, compare, conv, fused_calls, small
from support import TARGET, python, random
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import run_and_get_code
from torch.fx import Graph

pytestmark = pytest.mark.usefixtures("nothing_compiled")


class Counting(CustomGraphPass):
    def __init__(self, name: str | None) -> None:
        self.name, self.convolutions = name, 0

    def __call__(self, graph: Graph) -> None:
        self.convolutions += sum(node.target is torch.conv2d for node in graph.nodes)

    def uuid(self) -> str | None:
        return self.name


def test_a_users_pass_is_kept_and_counts_in_the_uuid() -> None:
    warpweft.disable()
    assert config.pre_grad_custom_pass is None
    uuids = []
    for own in Counting("a"), Counting("b"), Counting(None):
        with config.patch(pre_grad_custom_pass=own):
            with warpweft.enable(TARGET):
                assert compare(small(lambda m, x: m.conv(x).relu()), mode="inference") == {"conv: Relu": 1}
                uuids.append(config.pre_grad_custom_pass.uuid())
            assert (config.pre_grad_custom_pass, own.convolutions) == (own, 1)
        torch.compiler.reset()
    assert len(set(uuids)) == 3
    assert uuids[2] is None


def test_inductors_cache_tells_fused_code_from_unfused(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    block, x, seen = Block(lambda m, x: m.conv(x).relu(), conv=conv(1)), random(*SHAPE), []
    for fuse in True, False, True:
        torch.compiler.reset()
        warpweft.reset_stats()
        counters.clear()
        with warpweft.enable(TARGET, fuse=fuse), torch.no_grad():
            torch.compile(block)(x)
        seen.append((fused_calls(), counters["aot_autograd"]["autograd_cache_hit"]))
    assert seen == [({"conv: Relu": 1}, 0), ({}, 0), ({"conv: Relu": 1}, 1)]


def test_inductors_code_calls_the_fused_operators_kernels_directly() -> None:
    block = small(lambda m, x: m.gn(m.conv(x).relu()))
    calls, code = run_and_get_code(compare, block, compiled=torch.compile(block, fullgraph=True))
    assert calls == {"conv: Relu": 1}
    assert re.findall(r"= torch\.ops\.warpweft\.([\w.]+)\(", "".join(code)) == [
        f"{name}_or_fallback.kernel" for name in ("conv", "stateless_norm", "norm_backward")
    ]


def test_enabling_waits_for_the_program_to_import_inductor() -> None:
    finished = python(
        "-c",
        f"import sys, torch, warpweft; warpweft.enable({TARGET!r}); print('torch._inductor' in sys.modules);"
        "torch.compile(torch.relu); print(type(torch._inductor.config.pre_grad_custom_pass).__name__)",
    )
    assert finished.stdout.split() == ["False", "FusionPass"], finished.stderr


@pytest.mark.parametrize("imports", ["warpweft, torch._inductor.lowering", "torch._inductor.lowering, warpweft"])
def test_inductor_knows_every_operator_before_its_first_call(imports: str) -> None:
    """Meeting one for the first time, it prints the operands, which deep in a residual network takes hours."""
    finished = python(
        "-c",
        f"import torch, {imports};"
        "ours = {it for it in torch._C._dispatch_get_all_op_names() if it.startswith('warpweft::')};"
        "known = {it.name() for it in torch._inductor.lowering.lowerings if isinstance(it, torch._ops.OpOverload)};"
        "print(len(ours), sorted(ours - known))",
    )
    assert finished.returncode == 0, finished.stderr
    count, unknown = finished.stdout.split(maxsplit=1)
    assert int(count) > 10
    assert unknown.strip() == "[]"
