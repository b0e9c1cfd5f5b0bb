"""Convolution of 8-bit tensors, and the quantization of whole models."""

from collections.abc import Callable

import pytest
import torch
import warpweft
from onnx import helper
from onnx.backend.test.case.node import collect_testcases
from support import DEVICE, assert_close, channels_last, counts, pytorch, random
from torch import Tensor, nn
from torch.nn import functional

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def integers(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, shape, dtype=dtype, device=DEVICE)


def exact(function: Callable[..., Tensor], input: Tensor, weight: Tensor, **geometry: int) -> Tensor:
    with pytorch():
        return function(input.cpu().double(), weight.cpu().double(), **geometry)


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@pytest.mark.parametrize("transposed", [False, True])
def test_sums_of_integers_are_exact(layout: Callable[[Tensor], Tensor], transposed: bool) -> None:
    input, weight = layout(integers(2, 16, 7, 6, dtype=torch.uint8)), integers(16, 16, 3, 3, dtype=torch.int8)
    zero_points, bias = integers(16, dtype=torch.int8), integers(16, dtype=torch.int8).int()
    options = {"transposed": transposed, "input_zero_point": 99, "weight_zero_point": zero_points}
    result = warpweft.quantized_conv(input, weight, bias, stride=2, padding=1, **options)

    centred = weight.int() - (zero_points[:, None, None] if transposed else zero_points[:, None, None, None])
    function = functional.conv_transpose2d if transposed else functional.conv2d
    sums = exact(function, input.int() - 99, centred, stride=2, padding=1) + bias.cpu()[:, None, None]
    assert result.dtype == torch.int32
    assert result.is_contiguous() == input.is_contiguous()
    assert torch.equal(result.cpu().double(), sums)


def test_fp8_saturates_and_reports_its_largest_magnitude() -> None:
    input, weight = channels_last(random(2, 32, 9, 9).to(E4M3)), random(32, 32, 3, 3).to(E5M2)
    scale, amax = random(32), torch.zeros((), device=DEVICE)
    options = {"scale": scale, "activation": "relu", "output_scale": 0.125}
    result = warpweft.quantized_conv(input, weight, out_dtype=E4M3, amax=amax, **options)
    expected = (exact(functional.conv2d, input, weight) * scale.cpu()[:, None, None]).relu()
    assert amax.item() == pytest.approx(expected.max().item(), rel=2e-3)
    assert amax.item() > 448 * 0.125
    assert_close(result, (expected / 0.125).clamp(max=448), tolerance=0.032)


@pytest.mark.filterwarnings("ignore")  # Those of the other operators' cases.
def test_the_conformance_cases_of_onnx_pass() -> None:
    cases = [it for it in collect_testcases() if it.model.graph.node[0].op_type in ("ConvInteger", "QLinearConv")]
    assert len(cases) >= 3
    for case in cases:
        (node,), ((given, (expected,)),) = case.model.graph.node, case.data_sets
        pads = next((helper.get_attribute_value(it) for it in node.attribute if it.name == "pads"), [0] * 4)
        tensors = [torch.tensor(it, device=DEVICE) for it in given]
        if node.op_type == "ConvInteger":
            x, w, x_zero, w_zero = [*tensors, torch.tensor(0)][:4]
            options = {}
        else:
            x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero = tensors
            options = {
                "scale": x_scale * w_scale / y_scale,
                "output_zero_point": int(y_zero),
                "out_dtype": y_zero.dtype,
            }
        options |= {"input_zero_point": int(x_zero), "weight_zero_point": w_zero if w_zero.dim() else int(w_zero)}
        result = warpweft.quantized_conv(x, w, padding=list(zip(pads[:2], pads[2:], strict=True)), **options)
        assert result.tolist() == expected.tolist(), case.name


def test_bad_operands_are_named() -> None:
    input, weight = integers(1, 4, 5, dtype=torch.int8), integers(4, 4, 3, dtype=torch.int8)
    for cause, operands, options in [
        ("must have 8 bits", (input.float(), weight), {}),
        ("the filter is e4m3 and the input i8", (input, weight.to(E4M3)), {}),
        ("holds only -128 to 127", (input, weight), {"input_zero_point": 200}),
        ("do not fit", (input, weight), {"input_zero_point": 2**40}),
        ("zero points is not i8", (input, weight), {"weight_zero_point": integers(4, dtype=torch.uint8)}),
        ("the scale is f16", (input, weight), {"scale": random(4).half(), "out_dtype": torch.float16}),
        ("amax is", (input, weight), {"amax": random(2), "out_dtype": torch.float16}),
        ("out_dtype is", (input, weight), {"out_dtype": torch.float64}),
    ]:
        with pytest.raises((RuntimeError, ValueError), match=cause):
            warpweft.quantized_conv(*operands, **options)


def layer(inputs: int, outputs: int, taps: int, *after: nn.Module, **geometry: int) -> nn.Module:
    norm = nn.BatchNorm2d(outputs)
    nn.init.uniform_(norm.weight, 1, 3)
    nn.init.normal_(norm.running_mean, std=0.2)
    return nn.Sequential(nn.Conv2d(inputs, outputs, taps, padding=taps // 2, **geometry), norm, *after)


class Network(nn.Module):
    """A stem, blocks as in ResNet, MobileNetV2 and YOLO, a transposed layer, and a view that needs its strides."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = layer(3, 16, 3, nn.ReLU(inplace=True), nn.MaxPool2d(2))
        self.main, self.shortcut = nn.Sequential(layer(16, 16, 3, nn.ReLU()), layer(16, 32, 3)), layer(16, 32, 1)
        self.inverted = nn.Sequential(layer(32, 32, 3, nn.ReLU6(), groups=32), layer(32, 32, 1))
        self.down, self.gated = layer(32, 16, 1, nn.ReLU()), layer(16, 16, 3, nn.SiLU())
        self.up = nn.Sequential(nn.ConvTranspose2d(16, 8, 2, 2, groups=2), nn.LeakyReLU(0.2))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = self.stem(x)
        y = self.main(x)
        y += self.shortcut(x)
        x = y.relu_()
        features = x + self.inverted(x)
        x = self.down(features)
        return self.up(x + self.gated(x)).view(x.size(0), -1), features


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.int8, 0.04), (E4M3, 0.12), (E5M2, 0.24)], ids=str)
def test_a_quantized_model_follows_the_original(dtype: torch.dtype, tolerance: float) -> None:
    model = Network().to(DEVICE).eval()
    with pytorch():
        quantized = warpweft.quantize(model, (random(4, 3, 12, 12) for _ in range(3)), dtype)
    operations = [getattr(node.target, "__name__", "") for node in quantized.graph.nodes]
    # Only the input and the pool's result are quantized apart, and only the pool's input and the second output
    # are dequantized.
    assert [operations.count(name) for name in ("convolution.default", "quantized", "dequantized")] == [0, 2, 2]

    for input in random(4, 3, 12, 12), random(1, 3, 10, 16):
        ran = counts()[0]
        results = quantized(input)
        assert counts()[0] == ran + 9
        with pytorch(), torch.no_grad():
            for result, expected in zip(results, model(input), strict=True):
                assert_close(result, expected, tolerance)


class SharedResidual(nn.Module):
    """A residual that is never negative comes before one activation, and after another whose sum can be."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(16, 16, 1) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        residual = x.abs()
        first, second = (self.layers[0](x) + residual).relu(), functional.silu(self.layers[1](x)) + residual
        return self.layers[2](first) + self.layers[3](second)


def test_a_residual_that_comes_last_anywhere_has_no_zero_point() -> None:
    model, input = SharedResidual().to(DEVICE).eval(), random(4, 16, 6, 6)
    with pytorch(), torch.no_grad():
        expected = model(input)
    assert_close(warpweft.quantize(model, [input])(input), expected, 0.04)


def test_a_quantized_model_compiles_whole_in_bfloat16() -> None:
    model = nn.Sequential(layer(3, 16, 3, nn.ReLU()), nn.Conv2d(16, 16, 3, padding="same"))
    model, input = model.to(DEVICE, torch.bfloat16).eval(), channels_last(random(4, 3, 8, 8, dtype=torch.bfloat16))
    quantized = warpweft.quantize(model, [input[::2]])
    result = torch.compile(quantized, fullgraph=True, backend="aot_eager")(input)
    assert torch.equal(result, quantized(input))
    assert torch.equal(result, torch.compile(quantized, fullgraph=True, backend="aot_eager")(input.contiguous()))
    assert (result.dtype, result.stride()) == (torch.bfloat16, model(input).stride())


@pytest.mark.parametrize("has_amax", [False, True])
def test_inductor_compiles_a_layer(has_amax: bool) -> None:
    input, weight = integers(2, 16, 4, 4, dtype=torch.int8), integers(16, 16, 1, 1, dtype=torch.int8)
    amax = torch.zeros((), device=DEVICE) if has_amax else None
    result = torch.compile(warpweft.quantized_conv, fullgraph=True)(input, weight, out_dtype=torch.float32, amax=amax)
    assert torch.equal(result.cpu().double(), exact(functional.conv2d, input, weight))
    assert amax is None or amax == result.abs().max()


def test_what_cannot_be_calibrated_is_refused() -> None:
    model, input = nn.Conv1d(2, 2, 1).to(DEVICE), random(2, 2, 5)
    with pytest.raises(ValueError, match="training mode"):
        warpweft.quantize(model, [input])
    for cause, batches, dtype in [("no batches", [], E4M3), ("not finite", [input / 0], E4M3), ("dtype", [], None)]:
        with pytest.raises(ValueError, match=cause):
            warpweft.quantize(model.eval(), batches, dtype)
