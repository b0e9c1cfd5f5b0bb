"""What warpweft cannot take goes to PyTorch, which computes it or raises its own error."""

import re
from collections.abc import Callable

import pytest
import torch
import warpweft
from support import DEVICE, HAS_GPU, check, counts, needs_gpu, pytorch, random
from torch import Tensor
from torch.nn import functional


def forward(
    input: tuple[int, ...] = (1, 4, 5, 5), weight: tuple[int, ...] = (4, 4, 3, 3), **changes: object
) -> Callable[[], Tensor]:
    defaults = {"stride": [1], "padding": [0], "dilation": [1], "transposed": False, "output_padding": [0], "groups": 1}
    return lambda: torch.convolution(random(*input), random(*weight), **({"bias": None} | defaults | changes))


def backward(gradient: tuple[int, ...], output_padding: int = 0, device: str = DEVICE) -> Callable[[], object]:
    arguments = None, [1], [0], [1], False, [output_padding], 1, [True, True, False]
    return lambda: torch.ops.aten.convolution_backward(
        random(*gradient).to(device), random(1, 4, 5, 5), random(4, 4, 3, 3), *arguments
    )


BAD_CALLS = {
    "channels": forward(input=(1, 3, 5, 5)),
    "ranks": forward(input=(1, 4, 5)),
    "six axes": forward(input=(1, 4, 3, 3, 3, 3), weight=(4, 4, 1, 1, 1, 1)),
    "no axes": forward(input=(), weight=()),
    "no groups": forward(groups=0),
    "uneven groups": forward(weight=(3, 2, 3, 3), groups=2),
    "no filters": forward(weight=(0, 4, 3, 3)),
    "no rows": forward(input=(1, 4, 0, 5), padding=[2]),
    "large filter": forward(weight=(4, 4, 7, 7)),
    "no stride": forward(stride=[0]),
    "three strides": forward(stride=[1, 1, 1]),
    "negative padding": forward(padding=[-1]),
    "negative dilation": forward(dilation=[-1]),
    "negative output padding": forward(output_padding=[-1]),
    "large output padding": forward(transposed=True, output_padding=[1]),
    "padding past the output": forward(transposed=True, padding=[4]),
    "short bias": forward(bias=random(3)),
    "bias of two axes": forward(bias=random(4, 1)),
    "weight of another type": lambda: functional.conv2d(random(1, 4, 5, 5), random(4, 4, 3, 3).double()),
    "gradient of another rank": backward((1, 4, 3)),
    "gradient with output padding": backward((1, 4, 3, 3), output_padding=1),
}
if HAS_GPU:
    BAD_CALLS["weight on the CPU"] = lambda: functional.conv2d(random(1, 4, 5, 5), random(4, 4, 3, 3).cpu())
    BAD_CALLS["input on the CPU"] = lambda: functional.conv2d(random(1, 4, 5, 5).cpu(), random(4, 4, 3, 3))
    BAD_CALLS["gradient on the CPU"] = backward((1, 4, 3, 3), device="cpu")
    BAD_CALLS["bias on the CPU"] = forward(bias=torch.ones(4))


@pytest.mark.parametrize("name", BAD_CALLS)
def test_bad_arguments_raise_what_pytorch_raises(name: str, capfd: pytest.CaptureFixture[str]) -> None:
    with pytorch(), pytest.raises(Exception) as expected:
        BAD_CALLS[name]()
    with pytest.raises(expected.type, match=re.escape(str(expected.value))) as raised:
        BAD_CALLS[name]()
    assert raised.type is expected.type
    assert counts() == (0, 0)
    assert capfd.readouterr().err == ""


def test_another_type_is_left_to_pytorch() -> None:
    ones = torch.ones(1, 1, 4, dtype=torch.int64, device=DEVICE)
    if HAS_GPU:
        with pytest.raises(RuntimeError, match=r"(?i)long|engine"):
            functional.conv1d(ones, ones[..., :2])
    else:
        assert functional.conv1d(ones, ones[..., :2]).tolist() == [[[2, 2, 2]]]
        assert warpweft.stats().fallbacks == (("forward of 1x1x4 * 1x1x2", "the type is not bf16, f16, f32 or f64", 1),)


def test_only_a_large_problem_leaves_the_general_kernel_for_pytorch() -> None:
    def depthwise(*operands: Tensor) -> Tensor:
        return functional.conv2d(*operands, groups=8)

    weight, bias = random(8, 1, 31, 31, dtype=torch.float64), random(8, dtype=torch.float64)
    check(depthwise, random(1, 8, 32, 32, dtype=torch.float64), weight, bias)

    warpweft.reset_stats()
    leaves = [it.fill_(1).requires_grad_() for it in (random(8, 8, 200, 200, dtype=torch.float64), weight, bias)]
    output = depthwise(*leaves)
    of_input, of_weight, of_bias = torch.autograd.grad(output.sum(), leaves)
    assert counts() == (0, 2)
    assert all("general kernel" in fallback.reason for fallback in warpweft.stats().fallbacks)
    assert output.eq(31**2 + 1).all()
    assert of_input.max() == 31**2
    assert torch.cat([of_weight.flatten(), of_bias]).eq(8 * 170**2).all()


@needs_gpu
def test_running_out_of_memory_raises_pytorchs_error() -> None:
    huge = random(1, 64, 1, 1, dtype=torch.half).expand(4096, 64, 1024, 1024)
    with pytest.raises(torch.OutOfMemoryError):
        functional.conv2d(huge, random(64, 64, 1, 1, dtype=torch.half))
    check(functional.conv2d, random(1, 2, 3, 3), random(2, 2, 1, 1))


@pytest.mark.parametrize("raises", [False, True])
def test_calls_leak_no_tensor(raises: bool) -> None:
    x = random(1, 2, 2 if raises else 5, 5).requires_grad_()
    operands = x, random(2, 2, 3, 3).requires_grad_(), random(2).requires_grad_()
    before = [operand._use_count() for operand in operands]
    if raises:
        with pytest.raises(RuntimeError, match="Kernel size"):
            functional.conv2d(*operands)
    else:
        output = functional.conv2d(*operands)
        # A GPU's autograd thread may hold the gradients for a moment after the call has returned.
        with torch.autograd.set_multithreading_enabled(False):
            assert all(it._use_count() == 1 for it in torch.autograd.grad(output.sum(), operands))
        del output
    assert [operand._use_count() for operand in operands] == before
