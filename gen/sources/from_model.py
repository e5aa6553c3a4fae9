"""`gate gen --hf-model`: cases from what reaches each operation while transformers runs a model.

Expected values and bounds come from the operations' formulas. The model's own outputs only show
whether a module was understood.
"""

import inspect
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from kernelgate.case import Case
from kernelgate.errors import GateError
from kernelgate.terminal import count, progress, say

from ..define.geometry import require
from ..define.operation import Arrays, Draft
from ..registry import operations
from .from_arrays import check_types, own_case, own_draft
from .source import NEVER_COVERED, Source, labelled

DECODE_STEPS, LONGEST_PROMPT = 4, 2048
_PROMPT = (
    "The lighthouse keeper's log, 14 March 1911. Wind NNE, force 7; glass at 29.42 and falling.\n\n"
    "Q: If 3 ships pass each hour, and one in 12 signals for a pilot, how many signal in a day?\n"
    "A: 3 * 24 / 12 = 6.\n\n```python\ndef pilots(hours):\n    return 3 * hours // 12\n```\n\n"
    "Le phare est éteint depuis minuit. 灯塔从午夜起就熄灭了。 Nobody came, nobody came; "
    "and so, at dawn, I climbed the stairs once more and"
)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """transformers and the hub raise errors of every kind."""
    try:
        yield
    except GateError:
        raise
    except Exception as error:
        cause = textwrap.shorten(str(error).strip() or type(error).__name__, 400)
        is_lost = isinstance(error, OSError) and not Path(name).exists()
        raise GateError(
            f"{name}: {'no such folder, and the hub says: ' * is_lost}{cause}"
        ) from error


def _load(name: str, prompt: str | None) -> tuple[Any, list[int]]:
    try:
        import torch  # noqa: F401
        import transformers
    except ImportError as error:
        advice = "pip install 'kernelgate[models]'"
        raise GateError(f"--hf-model needs PyTorch and transformers: {advice}") from error
    require(not Path(name).is_file(), f"{name}: it is a file; give the model's folder")
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    with _loading(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        vocabulary, ids = config.get_text_config().vocab_size, []
        with suppress(*[Exception] * (prompt is None)):  # a model may come without a tokenizer
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            ids = tokenizer(_PROMPT if prompt is None else prompt)["input_ids"]
        if prompt is None and not (len(set(ids)) > 8 and max(ids) < vocabulary):
            ids = [n * 7919 % vocabulary for n in range(1, 81)]
        require(ids, f"{name}: its tokenizer makes no tokens of the prompt")
        context = getattr(config.get_text_config(), "max_position_embeddings", None) or 1 << 30
        most = min(LONGEST_PROMPT, context - DECODE_STEPS)
        require(
            prompt is None or len(ids) <= most, f"the prompt has {len(ids):,} tokens, past {most:,}"
        )
        model, found = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype="auto", attn_implementation="eager", trust_remote_code=False,
            output_loading_info=True,
        )  # fmt: skip
    missing = sorted(found["missing_keys"])  # which transformers would draw at random
    require(not missing, f"{name}: it lacks {len(missing)} weights, such as {missing[:1]}")
    return model.eval(), ids[:most]


def record(name: str, model: Any, ids: list[int]) -> Any:
    import torch

    from .model_taps import Recorder

    taken = inspect.signature(model.forward).parameters
    tokens, cache = torch.tensor([ids]), dict[str, Any]()
    with (
        _loading(name),
        torch.no_grad(),
        Recorder(model) as recorder,
        progress("steps of the model", 1 + DECODE_STEPS) as step,
    ):
        for _ in range(1 + DECODE_STEPS):
            positions = torch.tensor([recorder.begin(tokens.shape[1])])  # some would restart at 0
            options = {"logits_to_keep": 1, "position_ids": positions}
            options = {name: value for name, value in options.items() if name in taken}
            result = model(input_ids=tokens, use_cache=True, **cache, **options)
            recorder.end(result.logits[0, -1])
            tokens = result.logits[:, -1:].argmax(-1)
            cache = {key: value for key, value in result.items() if hasattr(value, "reorder_cache")}
            step()
            if not cache:
                break
    return recorder


def _misfit(case: Case, outputs: Arrays) -> float | None:
    """By how many of its first profile's bounds the tiles are off. None if no profile passes."""
    found = [
        [rule.judge(outputs) for rule in rules if outputs.keys() >= set(rule.outputs)]
        for rules in case.rules.values()
    ]
    passes = any(all(one.passed for one in findings) for findings in found)
    return max([1.0, *(one.used for one in found[0])]) if passes else None


def understood(seen: Any, known: list[Any]) -> tuple[list[Draft], str]:
    """The cases of the reading that the module's own outputs bear out best, and what they lack.

    One token may fit several, so the `known` options go first: those that earlier calls bore out.
    """
    hazard = f"{seen.hazard} It holds what reached {seen.module} in a {seen.stage}."

    def built(reading: Any) -> tuple[Draft, Case]:
        operation = operations()[reading.op]
        check_types(operation, reading.inputs, reading.params)
        draft = own_draft(
            operation, reading.inputs, reading.params, seen.stage, hazard=hazard,
            repeated=reading.repeated,
        )  # fmt: skip
        return draft, own_case(operation, draft)

    causes, fits = [], list[tuple[float, Any, list[Draft]]]()
    for reading in sorted(seen.readings, key=lambda one: (one.op, one.params) not in known):
        if fits and (fits[-1][0] == 1 or fits[-1][1].op != reading.op):
            break
        try:
            draft, case = built(reading)
            if not (misfit := _misfit(case, reading.outputs)):
                continue
            drafts = [draft]
            for other, to_outputs in reading.others:
                draft, own = built(other)
                rules: Any = own.rules[own.profiles[0]]
                wants = {rule.output: rule.want for rule in rules} if to_outputs else {}
                drafts += [draft] * bool(not to_outputs or _misfit(case, to_outputs(wants)))
            fits.append((misfit, reading, drafts))
        except GateError as error:
            causes.append(f"{seen.op}: {error}")
    if fits:
        _, reading, drafts = min(fits, key=lambda fit: fit[0])
        known.append((reading.op, reading.params))
        return drafts, reading.lacks
    is_refused = causes and len(causes) == len(seen.readings)
    return [], causes[0] if is_refused else f"its outputs are not those of {seen.op}"


def read(name: str, prompt: str | None) -> Source:
    model, ids = _load(name, prompt)
    recorder = record(name, model, ids)
    drafts: list[Draft] = []
    lines = [f"{name}: a {model.config.model_type} model, on {count(len(ids), 'token')}"]
    is_checked, known = False, list[Any]()
    with progress("modules", len(recorder.kept)) as step:
        for number, seen in enumerate(recorder.kept.values(), 1):
            found, lacks = understood(seen, known)
            drafts += labelled(found, f"site{number}")
            ops = (draft.id.partition("/")[0] for draft in found)
            lines += [f"  covered   {op:17}{seen.stage:9}{seen.module}" for op in ops]
            is_checked |= bool(found and seen.readings[0].outputs)
            recorder.leave_out(seen.module, lacks)
            step()
    lines += [f"  left out  {site}: {'; '.join(why)}" for site, why in recorder.left_out.items()]
    say(*dict.fromkeys(lines), f"  left out  {NEVER_COVERED}")
    require(is_checked, f"{name}: nothing to test")
    shown = Path(name).resolve().name if Path(name).exists() else name
    origin = {"hf-model": shown, "holds": "a model's weights and activations"}
    return Source(origin, drafts)
