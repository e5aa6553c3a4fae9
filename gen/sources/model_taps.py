"""Watches a transformers model run, and keeps what is hardest for a kernel at each of its sites.

A site is a module with its layer's number left out. Modules and functions are recognised by their
names, and only loosely: each offers several readings, and its outputs decide among them. Any other
arithmetic on activations is a small step or is left out by name, so that none goes unmentioned.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode

from kernelgate.errors import GateError

from . import model_readings as readings
from .model_calls import Call, Reading, Sighting, Tap
from .model_steps import ACTIVATION, Steps

_MODULES: dict[str, Tap] = {
    r"(RMS|Layer|L2)Norm": readings.norm,
    r"Experts$": readings.moe,
    r"(Router|Mo[eE]\w*Gate)$": readings.router,
}
_FUNCTIONS: dict[str, Tap] = {
    r"^apply_(multimodal_)?rotary(_pos)?_emb": readings.rope,
    r"^eager_attention_forward$": readings.attention,
    r"(chunk|recurrent)_gated_delta_rule$": readings.delta_rule,
    r"^causal_conv1d_(fn|update)$": readings.convolution,
}
# These compute nothing.
_MOVES = re.compile(
    r"get|[gs]etitem|view(_as)?|reshape|(un)?(flatten|squeeze)|transpose|permute|contiguous|to|float"
    r"|type(_as)?|clone|copy|detach|(tensor_)?split|chunk|unbind|narrow|cat|stack|expand(_as)?|pad|t"
    r"|repeat(_interleave)?|roll|dropout|embedding|new_\w+|\w+_like|gather|index_select"
)


@dataclass(frozen=True)
class Seen:
    op: str
    module: str
    stage: str
    hazard: str
    hardness: float
    readings: list[Reading]


class Recorder(TorchFunctionMode):  # type: ignore[misc]
    """Products are caught as PyTorch's functions, since routers and GPT-2 have no Linear."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.exits, self._config = model, ExitStack(), model.config.get_text_config()
        self.kept: dict[tuple[str, ...], Seen] = {}
        self.left_out: dict[str, dict[str, None]] = defaultdict(dict)  # each site's causes
        self._running: list[tuple[str, Any, Steps]] = []
        self._wholes: list[Tap | None] = []  # the running calls whose steps are not read one by one
        self._positions, self._logits, self._is_reading = range(0), [], False  # type: ignore[var-annotated]

    def __enter__(self) -> "Recorder":
        codes = set()
        for name, module in self.model.named_modules():
            start = partial(self._start, name or "the model")
            self.exits.enter_context(module.register_forward_pre_hook(start))
            self.exits.enter_context(module.register_forward_hook(self._finish, with_kwargs=True))
            codes.add(sys.modules[type(module).__module__])
        for code in codes:
            for name, function in list(vars(code).items()):
                if callable(function) and (tap := _tap(_FUNCTIONS, name)):
                    watched = self._tapped(name, function, tap)
                    self.exits.enter_context(patch.object(code, name, watched))
        super().__enter__()
        return self

    def __exit__(self, *failure: Any) -> None:
        super().__exit__(*failure)
        self.exits.close()

    def begin(self, tokens: int) -> range:
        self._positions = range(self._positions.stop, self._positions.stop + tokens)
        return self._positions

    def end(self, logits: torch.Tensor) -> None:
        self._logits.append(logits)
        self._running.append(("the logits", self.model, Steps()))
        self._offer(readings.sampling, self._call("sampling", self._logits, {}, None))
        self._running.pop()

    def leave_out(self, module: str, cause: str) -> None:
        if cause:
            self.left_out[_site(module)][cause] = None

    def __torch_function__(self, function: Any, _: Any, args: Any = (), named: Any = None) -> Any:
        result, named = function(*args, **named or {}), named or {}
        name = re.sub(r"^_+[ir]?(?=add|mul)|^_+|true|_+$", "", function.__name__)
        if self._is_reading or not self._running:
            return result
        product = _product(name, *args, **named)
        sources = args[:1] if name == "to" or name.endswith("_as") else [*args, *named.values()]
        if not (product or name == "embedding" or any(map(_is_activation, _flat(sources)))):
            return result  # a mask, a table, or arithmetic on weights
        made = [*filter(torch.is_tensor, _flat([args[0] if name == "setitem" else result]))]
        for one in made:
            one.is_activation = True
        if product and readings.moe not in self._wholes:
            self._offer(readings.gemm, self._call(name, product, {}, result))
            for _, _, steps in self._running[-2:]:
                steps.products.append(product)
        elif not self._wholes and any(one.is_floating_point() for one in made):
            steps = self._running[-1][2]
            if _MOVES.fullmatch(name):
                steps.moved(args and args[0], made[0])
            else:
                steps.add(self._call(name, args, named, result))
        return result

    def _start(self, name: str, module: Any, _: Any) -> None:
        if not self._is_reading:
            self._running.append((name, module, Steps()))
            kind = type(module).__name__
            if (tap := _tap(_MODULES, kind)) or re.search(ACTIVATION, kind):
                self._wholes.append(tap)

    def _finish(self, module: Any, args: Any, named: Any, result: Any) -> None:
        if self._is_reading:
            return
        call, steps = self._call(type(module).__name__, args, named, result), self._running[-1][2]
        if (tap := _tap(_MODULES, call.name)) or re.search(ACTIVATION, call.name):
            self._wholes.pop()
            steps.add(call)
        if tap:
            self._offer(tap, call)
        elif not [*module.children(), *module.parameters(recurse=False)]:
            for step in steps.calls * (not self._wholes):  # such a module is a step of its parent's
                self._running[-2][2].add(step)
        else:
            with self._reading("its steps"):
                self._keep(steps.read())
        self._running.pop()

    def _tapped(self, name: str, function: Callable[..., Any], tap: Tap) -> Callable[..., Any]:
        def watched(*args: Any, **named: Any) -> Any:
            is_in_place = name.endswith("update")
            before = (*map(torch.clone, args[:2]), *args[2:]) if is_in_place else args
            self._wholes.append(tap)
            result = function(*args, **named)
            self._wholes.pop()
            if not self._is_reading:
                self._offer(tap, self._call(name, before, named, result))
            return result

        return watched

    def _call(self, name: str, args: Any, named: Any, result: Any) -> Call:
        _, module, steps = self._running[-1]
        return Call(
            name, module, args, named, result, self._positions, self._config, steps.products
        )

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        name, self._is_reading = self._running[-1][0], True
        try:
            yield
        except GateError as error:
            self.leave_out(name, str(error))
        except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError):
            self.leave_out(name, f"{what}, whose arguments are not the usual ones")
        finally:
            self._is_reading = False

    def _offer(self, tap: Tap, call: Call) -> None:
        with self._reading(call.name):
            self._keep(tap(call))

    def _keep(self, sightings: Iterable[Sighting | str]) -> None:
        name, stage = self._running[-1][0], "decode" if self._positions.start else "prefill"
        for one in sightings:
            if isinstance(one, str):
                self.leave_out(name, one)
                continue
            key = _site(name), stage, one.op, one.hazard, one.variety
            if key not in self.kept or one.hardness > self.kept[key].hardness:
                self.kept[key] = Seen(one.op, name, stage, one.hazard, one.hardness, [*one.read()])


def _flat(values: Iterable[Any]) -> list[Any]:
    return [one for v in values for one in (v if isinstance(v, list | tuple) else [v])]


def _is_activation(value: Any) -> bool:
    return getattr(value, "is_activation", False)


def _product(name: str, /, *args: Any, bias: Any = None, **_: Any) -> tuple[Any, ...] | None:
    """x, the weights [N, K] and the bias, if this is a product with a matrix of weights."""
    if name == "addmm":
        bias, args = args[0], args[1:]
    is_product = name in ("linear", "addmm") or (name == "matmul" and _is_activation(args[0]))
    if not is_product or len(args) < 2 or args[1].ndim != 2 or _is_activation(args[1]):
        return None
    return args[0], args[1] if name == "linear" else args[1].T, (*args, bias)[2]


def _tap(table: dict[str, Tap], name: str) -> Tap | None:
    return next((tap for pattern, tap in table.items() if re.search(pattern, name)), None)


def _site(name: str) -> str:
    return re.sub(r"\.\d+\b", ".N", name)
