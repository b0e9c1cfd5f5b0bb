"""The pass that has Inductor fuse layers, and its place in Inductor's settings. Importing this imports Inductor."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph

from . import _native

_Pass: TypeAlias = Callable[[Graph], object]


def _source_hash() -> str:
    """It covers the whole package, as the operators' shapes and gradients end up in Inductor's caches too."""
    files = tuple(sorted(map(str, Path(__file__).parent.rglob("*.py"))))
    return str(get_hash_for_files(files, _native.VERSION).hex())


@dataclass(frozen=True)
class FusionPass(CustomGraphPass):  # type: ignore[misc, unused-ignore]
    """Runs on Dynamo's graph, before autograd.

    PyTorch 2.10 keys its caches by the pickled pass, and later releases by its `uuid`, so both hold all of its state.
    """

    device_type: str
    replaced: _Pass | Sequence[_Pass] | None
    """The setting that it took the place of. Those passes run first, and so see the graph that they would have."""
    source_hash: str = field(default_factory=_source_hash)

    def __call__(self, graph: Graph) -> None:
        # Inductor may have been only half imported when this module was.
        from ._fusion import fuse

        for other in self._others():
            other(graph)
        fuse(graph, self.device_type, self.source_hash)

    def uuid(self) -> object:
        others = [other.uuid() if isinstance(other, CustomGraphPass) else None for other in self._others()]
        return (self.source_hash, self.device_type, *others) if all(others) else None

    def _others(self) -> Sequence[_Pass]:
        return [self.replaced] if callable(self.replaced) else self.replaced or []


def select(device_type: str | None) -> None:
    """Has Inductor fuse layers on that type of device or, given none, nowhere."""
    # While Inductor is being imported, its settings are not yet an attribute of it.
    config = sys.modules["torch._inductor.config"]
    setting = config.pre_grad_custom_pass
    others = setting.replaced if isinstance(setting, FusionPass) else setting
    config.pre_grad_custom_pass = FusionPass(device_type, others) if device_type else others  # type: ignore[attr-defined]
