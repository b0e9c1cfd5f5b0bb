"""One step of a model, in bf16: inference, or the forward and backward passes of training under autocast."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from zoo import Model, Network

# The batch norms that end residual branches, and their scale. At timm's 0 a branch would have no gradients. At
# torchvision's 1 an untrained network amplifies bf16's rounding until its gradients are noise.
RESIDUAL_NORMS, RESIDUAL_SCALE = (".bn3", ".conv2.1"), 0.1
COMPILE_THREADS = 4
# A step is checked on so many batches together. On one, the terms of a small weight's gradient may cancel by chance,
# and leave little but rounding.
BATCHES = 4

# A step's outputs and its weights' gradients, by name.
Results = dict[str, Tensor]
Forward = Callable[[Network, Tensor], object]


def build(model: Model) -> Network:
    """The same weights each time. Dropout is off, so that two steps compute the same."""
    torch.manual_seed(0)
    network = model.build().eval()
    for name, module in network.named_modules():
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            module.train(model.trains)
            if name.endswith(RESIDUAL_NORMS):
                torch.nn.init.constant_(module.weight, RESIDUAL_SCALE)
    return network


class Step:
    """A network on its device, with a few batches. The loss is the squared distance from random targets."""

    def __init__(self, model: Model, network: Network, layout: str, device: str) -> None:
        self._model, self._device = model, device
        x = torch.randn(model.batch, *model.sample, device=device)
        # Autocast leaves the weights of training in f32.
        dtype = torch.float32 if model.trains else torch.bfloat16
        self._network, self._x = network.to(device, dtype), x.to(dtype)
        if layout == "nhwc":
            order = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
            self._network, self._x = self._network.to(memory_format=order), self._x.contiguous(memory_format=order)
        self._batches = [self._x.clone(), *(torch.randn_like(self._x) for _ in range(BATCHES - 1))]
        self._weights = {name: each for name, each in network.named_parameters() if each.requires_grad}
        self._targets: list[Tensor] = []

    def __call__(self) -> Results:
        return self._run(self._model.call, self._network, self._x, in_bf16=True)

    def on_each_batch(self, run: Callable[[], Results]) -> Iterator[Results]:
        """Calls `run` with each batch in the place where the step, and any graph of it, reads its input."""
        for batch in self._batches:
            self._x.copy_(batch)
            yield run()

    def in_f32(self) -> Results:
        """The same step on the same weights and batch, with less rounding."""
        network = self._network if self._model.trains else copy.deepcopy(self._network).float()
        return self._run(self._model.call, network, self._x.float(), in_bf16=False)

    def compile(self) -> Callable[[], Results]:
        """The step under `torch.compile`. Both passes are compiled now, but not run, as their first run tunes them.

        Inductor leaves convolutions to the dispatcher, so both sides can run the same generated code.
        """
        from torch._functorch import config as autograd_config
        from torch._inductor import compile as inductor

        is_compiled = False

        def backend(graph: torch.fx.GraphModule, inputs: Sequence[Tensor]) -> Callable[..., object]:
            if is_compiled:
                raise RuntimeError("the step was compiled again, so the sides would not run the same code")
            generated = inductor(graph, list(inputs), {"compile_threads": COMPILE_THREADS})

            def run(*arguments: object) -> object:
                if not is_compiled:
                    raise _NotYetError
                return generated(*arguments)

            return run

        forward = torch.compile(self._model.call, backend=backend, fullgraph=True)

        def step() -> Results:
            return self._run(forward, self._network, self._x, in_bf16=True)

        with autograd_config.patch(force_non_lazy_backward_lowering=True), suppress(_NotYetError):
            step()
        is_compiled = True
        return step

    def _run(self, forward: Forward, network: Network, x: Tensor, in_bf16: bool) -> Results:
        trains = self._model.trains
        # A graph cannot capture autocast's cache.
        autocast = torch.autocast(self._device, torch.bfloat16, enabled=trains and in_bf16, cache_enabled=False)
        with torch.set_grad_enabled(trains), autocast:
            outputs = [leaf for leaf in tree_leaves(forward(network, x)) if isinstance(leaf, Tensor)]
        results = {f"output {index}": output.detach() for index, output in enumerate(outputs)}
        if not trains:
            return results
        self._targets = self._targets or [torch.randn_like(output, dtype=torch.float32) for output in outputs]
        losses = [functional.mse_loss(y.float(), target) for y, target in zip(outputs, self._targets, strict=True)]
        gradients = torch.autograd.grad(losses, list(self._weights.values()), allow_unused=True)
        named = zip(self._weights, gradients, strict=True)
        return results | {f"gradient of {name}": gradient for name, gradient in named if gradient is not None}


class _NotYetError(Exception):
    """Leaves a step between its compilation and its first launch."""
