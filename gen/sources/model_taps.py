"""Watches a transformers model run, and keeps what is hardest for a kernel at each of its sites.

A site is a module with its layer's number left out. Modules and functions are recognised by their
names, and only loosely: each offers several readings, and its outputs decide among them.
"""

import re
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode

from . import model_readings as readings
from .model_readings import Call, Reading, Sighting, Tap

_MODULES: dict[str, Tap] = {
    r"(?<!Gated)RMSNorm$": readings.rmsnorm,
    r"RMSNormGated$": readings.gated_rmsnorm,
    r"LayerNorm$": readings.layer_norm,
    r"MLP$": readings.glu,
    r"Experts$": readings.moe,
    r"(Router|MoEGate)$": readings.router,
}
_FUNCTIONS: dict[str, Tap] = {
    r"^apply_rotary(_pos)?_emb": readings.rope,
    r"^eager_attention_forward$": readings.attention,
    r"(chunk|recurrent)_gated_delta_rule$": readings.delta_rule,
    r"^causal_conv1d_fn$": readings.convolution,
    r"^causal_conv1d_update$": readings.convolution_step,
}


@dataclass(frozen=True)
class Seen:
    op: str
    module: str
    stage: str
    hazard: str
    hardness: float
    readings: list[Reading]

    @property
    def is_checked(self) -> bool:
        return any(reading.outputs for reading in self.readings)


class Recorder(TorchFunctionMode):  # type: ignore[misc]
    """Products are caught as PyTorch's functions, since routers and GPT-2 have no Linear."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.exits = model, ExitStack()
        self.kept: dict[tuple[str, ...], Seen] = {}
        self.left_out: dict[str, str] = {}
        self._weights = {id(weight) for weight in model.parameters()}
        self._running: list[tuple[str, Any, list[Call]]] = []  # each with its products so far
        self._positions, self._logits, self._is_reading = range(0), [], False  # type: ignore[var-annotated]

    def __enter__(self) -> "Recorder":
        codes = set()
        for name, module in self.model.named_modules():
            self.exits.enter_context(module.register_forward_pre_hook(partial(self._start, name)))
            self.exits.enter_context(module.register_forward_hook(self._finish, with_kwargs=True))
            codes.add(sys.modules[type(module).__module__])
        for code in codes:
            for name, function in list(vars(code).items()):
                if callable(function) and (tap := _tap(_FUNCTIONS, name)):
                    self.exits.enter_context(patch.object(code, name, self._tapped(function, tap)))
        super().__enter__()
        return self

    def __exit__(self, *failure: Any) -> None:
        super().__exit__(*failure)
        self.exits.close()

    def begin(self, tokens: int) -> None:
        self._positions = range(self._positions.stop, self._positions.stop + tokens)

    def end(self, logits: torch.Tensor) -> None:
        self._logits.append(logits)
        self._running.append(("the logits", self.model, []))
        self._offer(readings.sampling, (torch.stack(self._logits),), {}, None)
        self._running.pop()

    def __torch_function__(self, function: Any, _: Any, args: Any = (), named: Any = None) -> Any:
        result = function(*args, **named or {})
        if function is torch.addmm and id(args[2]) in self._weights:
            self._product(args[1], args[2].T, args[0], result)
        elif function is torch.nn.functional.linear and id(args[1]) in self._weights:
            self._product(args[0], args[1], (*args, (named or {}).get("bias"))[2], result)
        return result

    def _product(self, x: Any, weight: Any, bias: Any, y: Any) -> None:
        if not self._is_reading:
            call = self._offer(readings.gemm, (x, weight, bias), {}, y)
            for _, _, products in self._running[-2:]:
                products.append(call)

    def _start(self, name: str, module: Any, _: Any) -> None:
        if not self._is_reading:
            self._running.append((name, module, []))

    def _finish(self, module: Any, args: Any, named: Any, result: Any) -> None:
        if self._is_reading:
            return
        kind = type(module).__name__
        if tap := _tap(_MODULES, kind):
            self._offer(tap, args, named, result)
        elif "Norm" in kind:
            self._leave_out(f"no operation is a {kind}")
        self._running.pop()

    def _tapped(self, function: Callable[..., Any], tap: Tap) -> Callable[..., Any]:
        @wraps(function)
        def watched(*args: Any, **named: Any) -> Any:
            before = (
                tuple(map(torch.clone, args[:2])) + args[2:]
                if tap is readings.convolution_step
                else args
            )
            result = function(*args, **named)
            if not self._is_reading:
                self._offer(tap, before, named, result)
            return result

        return watched

    def _offer(self, tap: Tap, args: Any, named: Any, result: Any) -> Call:
        name, module, products = self._running[-1]
        call = Call(module, args, named, result, self._positions, products, self.model.config)
        self._is_reading = True
        try:
            self._keep(name, tap(call))
        except readings.LeftOut as error:
            self._leave_out(str(error))
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError):
            self._leave_out(f"it is not called as {tap.__name__.replace('_', ' ')} usually is")
        finally:
            self._is_reading = False
        return call

    def _keep(self, name: str, sightings: Iterable[Sighting]) -> None:
        stage = "decode" if self._positions.start else "prefill"
        for one in sightings:
            key = _site(name), stage, one.op, one.hazard, one.variety
            if key not in self.kept or one.hardness > self.kept[key].hardness:
                self.kept[key] = Seen(one.op, name, stage, one.hazard, one.hardness, [*one.read()])

    def _leave_out(self, cause: str) -> None:
        self.left_out.setdefault(_site(self._running[-1][0]), cause)


def _tap(table: dict[str, Tap], name: str) -> Tap | None:
    return next((tap for pattern, tap in table.items() if re.search(pattern, name)), None)


def _site(name: str) -> str:
    return re.sub(r"\.\d+\b", ".N", name)
