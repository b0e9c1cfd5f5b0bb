from collections.abc import Iterator
from pathlib import Path

import pytest
import torch
import warpweft
from support import TARGET


@pytest.fixture(autouse=True)
def enabled(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> Iterator[None]:
    """Each test starts with warpweft enabled, a seed, no counts, no TF32 and an empty tuning cache."""
    monkeypatch.setenv("WARPWEFT_TUNING_CACHE", str(tmp_path / "tuning"))
    torch.manual_seed(0)
    warpweft.reset_stats()
    torch.backends.fp32_precision = torch.backends.cuda.matmul.fp32_precision = "none"
    torch.backends.cudnn.allow_tf32 = False
    with warpweft.enable(TARGET):
        yield


@pytest.fixture
def nothing_compiled() -> Iterator[None]:
    yield
    torch.compiler.reset()


@pytest.fixture
def any_size_is_folded(monkeypatch: pytest.MonkeyPatch) -> None:
    """A layer that is large enough would take the emulator minutes."""
    monkeypatch.setattr("warpweft._fusion.chains.LEAST_FOLDED_BYTES", 0)
