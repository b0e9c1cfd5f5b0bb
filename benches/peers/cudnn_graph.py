"""cuDNN's graph interface as a peer: a convolution and its epilogue in one graph."""

import time
from collections.abc import Sequence
from functools import cache

import cudnn
import torch

from binding import Conv
from report import note

# Some plans compile their kernel as they are built. After this long on one graph, the rest of those are left out.
COMPILING_SECONDS = 20.0
HEURISTICS = (cudnn.heur_mode.A, cudnn.heur_mode.B, cudnn.heur_mode.FALLBACK)
REFUSALS = (cudnn.cudnnGraphNotSupportedError, RuntimeError)


@cache
def _handle() -> int:
    return int(cudnn.create_handle())


class FusedGraph:
    """relu(convolution + residual + bias), in the order that cuDNN's precompiled engines recognise.

    For operands of 8 bits it is scale * convolution.
    """

    def __init__(self, conv: Conv, tensors: Sequence[torch.Tensor], allows_tensor_cores: bool) -> None:
        """`tensors` give the shapes, strides and type of the input, filter, bias or scale, and residual or output."""
        wide = cudnn.data_type.FLOAT
        graph = self._graph = cudnn.pygraph(handle=_handle(), intermediate_data_type=wide, compute_data_type=wide)
        self._allows_tensor_cores = allows_tensor_cores
        x, w, term = (
            graph.tensor(dim=list(each.shape), stride=list(each.stride()), data_type=each.dtype) for each in tensors[:3]
        )
        like = tensors[-1]

        def laid_out(tensor: cudnn.tensor) -> cudnn.tensor:
            """cuDNN would take a result to be channels-last."""
            return tensor.set_dim(list(like.shape)).set_stride(list(like.stride()))

        convolve = graph.conv_dgrad if conv.transposed else graph.conv_fprop
        geometry = {"padding": list(conv.padding), "stride": list(conv.stride), "dilation": list(conv.dilation)}
        sums = wide if like.is_floating_point() else cudnn.data_type.INT32
        y, self._tensors = laid_out(convolve(x, w, **geometry, compute_data_type=sums)), [x, w, term]
        if like.itemsize == 1:
            y = laid_out(graph.mul(a=y, b=term))
        else:
            self._tensors.append(graph.tensor(dim=list(like.shape), stride=list(like.stride()), data_type=like.dtype))
            y = laid_out(graph.add(a=y, b=self._tensors[-1]))
            y = laid_out(graph.bias(input=y, bias=term))
            y = laid_out(graph.relu(input=y))
        y.set_output(True).set_data_type(like.dtype)
        self._tensors.append(y)

    def build_plans(self, label: str) -> dict[str, int]:
        """Builds each plan that a heuristic proposes, and returns their indices by name. It launches nothing."""
        graph = self._graph
        try:
            graph.validate()
            graph.build_operation_graph()
            graph.create_execution_plans(list(HEURISTICS))
        except REFUSALS as error:
            note(f"{label}: cuDNN refuses the graph: {str(error)[:200]!r}")
            return {}
        barred = [cudnn.numerical_note.DOWN_CONVERT_INPUTS]
        graph.deselect_numeric_notes(
            barred if self._allows_tensor_cores else [*barred, cudnn.numerical_note.TENSOR_CORE]
        )

        proposed: dict[str, int] = {}
        for index in range(graph.get_execution_plan_count()):
            proposed.setdefault(graph.get_plan_name_at_index(index), index)
        built, skipped, deadline = {}, 0, time.perf_counter() + COMPILING_SECONDS
        for name, index in proposed.items():
            compiles = cudnn.behavior_note.RUNTIME_COMPILATION in graph.get_behavior_notes_for_plan_at_index(index)
            if compiles and time.perf_counter() > deadline:
                skipped += 1
                continue
            try:
                graph.build_plan_at_index(index)
            except REFUSALS:
                continue
            built[name] = index
        note(f"{label}: cuDNN proposes {len(proposed)} plans: {len(built)} are built, and {skipped} left for time")
        return built

    def run(self, index: int, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """Enqueues a plan on an input, a filter, the epilogue's terms and an output, and returns the last."""
        size = self._graph.get_workspace_size_plan_at_index(index)
        workspace = torch.empty(max(size, 1), dtype=torch.uint8, device="cuda")
        cudnn.set_stream(handle=_handle(), stream=torch.cuda.current_stream().cuda_stream)
        self._graph.execute_plan_at_index(dict(zip(self._tensors, tensors, strict=True)), workspace, index, _handle())
        return tensors[-1]
