"""The arithmetic that a module does itself, read as the small steps between the large kernels."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from .model_calls import Call, Sighting, by_rows

ACTIVATION = r"(Activation|GELUTanh|Gelu)$|^(silu|gelu)$"  # of a module's class, or a function


@dataclass
class Steps:
    """Those of one call of a module."""

    calls: list[Call] = field(default_factory=list)
    products: list[Any] = field(default_factory=list)
    # By a tensor's id. The tensor is held too, so that no other gets its id.
    makers: dict[int, tuple[Call, Any]] = field(default_factory=dict)

    def add(self, call: Call) -> None:
        self.calls.append(call)
        self.makers[id(call.result)] = call, call.result

    def moved(self, tensor: Any, to: Any) -> None:
        if id(tensor) in self.makers and tensor.numel() == to.numel():
            self.makers[id(to)] = self.makers[id(tensor)][0], to

    def made(self, tensor: Any, pattern: str) -> Call | None:
        """The step that made it, if its name is this."""
        maker, _ = self.makers.get(id(tensor), (None, None))
        return maker if maker and re.search(pattern, maker.name) else None

    def read(self) -> Iterator[Sighting | str]:
        """A sighting for each group of steps that is an operation, and then the rest by name."""
        claimed: set[Call] = set()
        for call in reversed(self.calls):
            if call not in claimed and (found := self._ending_in(call)):
                claimed.update([call, *found[1:]])
                yield from filter(None, found[:1])
        if rest := {call.name for call in self.calls if call not in claimed} - {"add"}:
            yield f"steps that fit no operation: {', '.join(sorted(rest))}"

    def _ending_in(self, call: Call) -> list[Any] | None:
        """The sighting, and then the earlier steps that it takes in."""
        y = {"y": call.result}
        if re.search(ACTIVATION, call.name):
            forms = (("activate", {"kind": kind}) for kind in _kinds(call, "relu2"))
            if call.name[0].isupper():  # a module may round each step, which no kernel does
                y = {"y": call.module(call.args[0].float()).to(call.result.dtype)}
            return [by_rows({"x": call.args[0]}, y, *forms)]
        if call.name not in ("mul", "div"):
            return None
        for one, other in (call.args, call.args[::-1])[: 1 + (call.name == "mul")]:
            if torch.is_tensor(other) and other.ndim:
                if call.name == "mul" and (found := self._gated(one, other, call)):
                    return found
                continue
            factor = float(other) if call.name == "mul" else 1 / float(other)
            if (tanh := self.made(one, "^tanh$")) and (inner := self.made(tanh.args[0], "^div$")):
                capped = by_rows({"x": inner.args[0]}, y, ("cap_logits", {"cap": factor}))
                return [capped, tanh, inner]
            form = "multiply", {"factor": factor}
            return [factor != 1 and by_rows({"x": one}, y, form, variety=f"{factor}")]
        return None

    def _gated(self, opened: Any, x: Any, call: Call) -> list[Any] | None:
        y, module = {"y": call.result}, call.module
        if (softplus := self.made(opened, "^softplus$")) and hasattr(module, "A_log"):
            total = self.made(softplus.args[0], "^add$")
            if total and (beta := next((c for c in self.calls if c.name == "sigmoid"), None)):
                given = {"a": total.args[0].to(beta.args[0].dtype), "b": beta.args[0]}
                own = {"a_log": module.A_log.float(), "dt_bias": module.dt_bias.float()}
                results = {"g": call.result, "beta": beta.result.float()}
                return [by_rows(given, results, ("delta_gates", own)), softplus, beta]
        step = self.made(opened, f"{ACTIVATION}|^sigmoid$")
        if not step or x.shape != call.result.shape:
            return None
        gate = step.args[0].reshape(opened.shape)
        if step.name == "sigmoid" and gate.shape[:-1] == x.shape[:-1]:
            op = "sigmoid_gate" if gate.shape == x.shape else "row_gate"
            return [by_rows({"x": x, "gate": gate}, y, (op, {})), step]
        forms = (("glu", {"kind": kind}) for kind in _kinds(step, "silu"))
        return (
            [by_rows({"gate": gate, "up": x}, y, *forms), step] if gate.shape == x.shape else None
        )


def _kinds(step: Call, other: str) -> list[str]:
    """The two GELUs can give the same 16-bit results, so the name says which is tried first."""
    is_exact = step.name in ("gelu", "GELUActivation") and step.named.get("approximate") != "tanh"
    return ["gelu", "gelu_tanh"] if is_exact else [other, "gelu_tanh", "gelu"]
