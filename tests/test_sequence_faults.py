"""Faults of samplers and recurrences, each on one path.

Those that name a project are modelled on its report of that number.
"""

import numpy as np
import pytest
from one_path import Faults, run, where

from kernelgate.dtypes import BF16, F16, F32
from kernelgate.kernels.cpu import sampling

fault = Faults()


def masked(case, is_seen):
    logits = case.inputs["logits"]
    return run(case, logits=np.where(is_seen, logits, logits.dtype.type(-np.inf)))


@fault("filter_logits", lambda p: p.dtype == "f32" and p.n > 65536)
def a_bucket_holds_4096_candidates(case, p):  # SGLang 36807
    x, k = case.inputs["logits"], case.inputs["top_k"].clip(1, p.n)
    keys = x.astype(F16).view("u2") >> 8
    edge = np.take_along_axis(keys, np.argsort(-x)[np.arange(p.m), k - 1, None], 1)
    is_lost = (keys == edge) & ((keys == edge).cumsum(axis=1) > 4096)
    return masked(case, ~is_lost | (case.inputs["top_k"] == 0)[:, None])


@fault("filter_logits", lambda p: p.dtype == "bf16" and p.m > 1)
def a_batch_loses_top_p(case, p):  # aprender 2080
    return run(case, top_p=np.ones(p.m, F32))


@fault("filter_logits", lambda p: p.m >= 32 and p.n > 32768)
def a_large_batch_has_the_first_rows_top_k(case, p):
    return run(case, top_k=case.inputs["top_k"][np.zeros(p.m, int)])


@fault("filter_logits", lambda p: p.dtype == "bf16" and p.m > 132 and p.n > 8192)
def a_persistent_block_keeps_its_last_rows_min_p(case, p):
    return run(case, min_p=case.inputs["min_p"][np.arange(p.m) % 132])


@fault("filter_logits", lambda p: p.dtype == "f32" and p.m <= 8 and p.n > 65536 and p.n % 4)
def shared_rows_lose_their_tail(case, p):
    return masked(case, np.arange(p.n) < p.n & -4)


@fault("filter_logits", lambda p: p.dtype == "f32" and p.n > 1024)
def the_temperature_is_at_least_a_hundredth(case, p):
    t = case.inputs["temperature"]
    return run(case, temperature=np.where(t > 0, t.clip(0.01), t))


@fault("filter_logits", lambda p: p.dtype == "bf16" and p.n > 1024)
def a_tiny_min_p_is_taken_for_none(case, p):
    return run(case, min_p=case.inputs["min_p"] * (case.inputs["min_p"] > 1e-3))


@fault("filter_logits", lambda p: p.dtype == "f32" and p.n > 65536)
def a_top_p_near_one_is_taken_for_none(case, p):
    return run(
        case, top_p=np.where(case.inputs["top_p"] > 0.995, F32.type(1), case.inputs["top_p"])
    )


@fault("filter_logits", lambda p: p.dtype == "f32" and p.m == 1 and p.n > 8192)
def one_row_sums_a_long_tail_of_2048(case, p):
    x = case.inputs["logits"]
    return masked(case, (x >= np.sort(x)[:, -2048, None]) | (case.inputs["top_p"] == 1)[:, None])


@fault("sample", lambda p: p.n >= 32768)
def the_indices_are_half_as_wide(case, p):  # tt-metal 52928
    ids = run(case)["ids"]
    return {"ids": np.where(case.inputs["top_k"] > 0, ids % (p.n // 2), ids)}


@fault("sample", lambda p: p.dtype == "f32" and 1 < p.m <= 8 and p.n > 32768)
def a_small_batch_is_always_greedy(case, p):
    return run(case, temperature=np.zeros(p.m, F32))


@fault("sample", lambda p: p.dtype == "bf16" and 8 < p.m <= 64 and p.n > 32768)
def a_middle_batch_shares_one_uniform(case, p):  # AITER 2035
    rows = [{n: x[i : i + 1] for n, x in case.inputs.items()} for i in range(p.m)]
    return {"ids": np.concatenate([run(case, **row, ids=np.zeros(1, "i4"))["ids"] for row in rows])}


@fault("sample", lambda p: p.dtype == "f32" and p.m <= 32 and p.n > 32768)
def blocks_that_share_a_row_draw_without_its_temperature(case, p):
    t = case.inputs["temperature"]
    is_plain = (
        (case.inputs["top_k"] == 0) & (case.inputs["top_p"] == 1) & (case.inputs["min_p"] == 0)
    )
    return run(case, temperature=np.where(is_plain & (t > 0), F32.type(1), t))


@fault("sample", lambda p: p.dtype == "bf16" and p.n <= 4096)
def top_p_counts_the_mass_before_top_k(case, p):  # mlx-lm 388
    return run(case, top_k=case.inputs["top_k"] * (case.inputs["top_p"] == 1))


def is_large(p):
    return p.m > 256 and p.n > 65536


@fault("sample", is_large)
def a_large_batch_loses_its_kth_token(case, p):
    return run(case, top_k=(case.inputs["top_k"] - 1).clip(0))


@fault("sample", is_large)
def a_large_batch_has_no_temperature_beside_top_k(case, p):
    t = case.inputs["temperature"]
    return run(case, temperature=np.where((case.inputs["top_k"] > 0) & (t > 0), F32.type(1), t))


@fault("sample", is_large)
def a_large_batch_draws_a_little_too_evenly(case, p):
    probs = np.empty((p.m, p.n), F32)
    sampling.filter_logits(**case.inputs, probs=probs)
    keys = 0.8 * np.log(probs) + np.random.default_rng(0).gumbel(size=probs.shape)
    return {"ids": keys.argmax(axis=1).astype("i4")}


def is_decoding(p):
    return p.m == p.sequences and (p.lengths == 1).all()


def is_rectangular(p):
    return p.sequences > 1 and p.m > p.sequences and p.m % p.sequences == 0 == np.ptp(p.lengths)


@fault("gated_delta_rule", lambda p: p.dtype == "bf16" and p.m > 32)
def a_short_last_chunk_does_not_decay_the_state(case, p):  # sparkinfer 604
    place = np.arange(p.m) - np.repeat(case.inputs["offsets"][:-1], p.lengths)
    g = case.inputs["g"] * (place < np.repeat(p.lengths & -32, p.lengths))[:, None]
    return run(case) | {"state": run(case, g=g)["state"]}


@fault(
    "gated_delta_rule", lambda p: p.dtype == "bf16" and p.m <= 8 * p.sequences and is_rectangular(p)
)
def equal_drafts_store_the_first_tokens_state(case, p):
    is_first = (np.arange(p.m) % p.lengths[0] == 0)[:, None]
    first = run(case, g=case.inputs["g"] * is_first, beta=case.inputs["beta"] * is_first)
    return run(case) | {"state": first["state"]}


@fault("gated_delta_rule", lambda p: p.m >= 64 * p.sequences and is_rectangular(p))
def equal_lengths_have_the_first_sequences_gates(case, p):
    return run(case, g=case.inputs["g"][np.arange(p.m) % p.lengths[0]])


@fault("gated_delta_rule", lambda p: p.key_heads > 8 and is_decoding(p))
def a_block_of_8_key_heads_starts_at_the_first(case, p):
    return run(case, k=case.inputs["k"][:, np.arange(p.key_heads) % 8])


@fault("gated_delta_rule", lambda p: (p.key_heads, p.heads) == (16, 32) and p.m > 64)
def qwen3_nexts_own_kernel_maps_heads_as_ggml_does(case, p):
    return run(case, **{n: case.inputs[n][:, np.arange(32) % 16] for n in "qk"})


@fault("gated_delta_rule", lambda p: p.dk == 128 and p.sequences > 32 and is_decoding(p))
def a_large_decode_batch_writes_padding_to_slot_0(case, p):
    return run(case, slots=case.inputs["slots"].clip(0))


@fault(
    "gated_delta_rule",
    lambda p: p.dtype == "f16" and p.l2norm and p.sequences > 8 and is_decoding(p),
)
def a_large_decode_batch_has_no_l2norm_of_q(case, p):
    q = case.inputs["q"].astype(F32)
    lengths = np.sqrt((q * q).sum(axis=2, keepdims=True)).repeat(p.heads // p.key_heads, axis=1)
    return (outputs := run(case)) | {"out": (outputs["out"] * lengths).astype(F16)}


@fault("gated_delta_rule", lambda p: p.dtype == "bf16" and p.m > 512 and p.sequences > 1)
def a_long_later_sequence_is_split_from_the_batchs_start(case, p):
    is_late = np.repeat((p.lengths > 256) & (np.arange(p.sequences) > 0), p.lengths)
    return run(
        case, v=np.where(is_late[:, None, None], np.roll(case.inputs["v"], 1, 0), case.inputs["v"])
    )


@fault("gated_delta_rule", lambda p: p.dtype == "bf16" and p.dk == 64 and p.m > 64)
def narrow_heads_overflow_in_a_strong_decay(case, p):
    is_lost = case.inputs["g"][:64].sum(axis=0).min() < -88
    return (outputs := run(case)) | {"out": outputs["out"] * BF16.type(np.nan if is_lost else 1)}


@fault("gated_delta_rule", lambda p: p.dk == 256 and p.m > 2)
def wide_heads_carry_the_state_over_one_chunk(case, p):
    g = case.inputs["g"].copy()
    g[128::64] = -100
    return run(case, g=g)


@fault("causal_conv1d", lambda p: p.width == 5 and p.m > 16 * p.sequences)
def prefill_has_four_weights(case, p):  # SGLang 38622
    weight = case.inputs["weight"].copy()
    weight[:, 4] = 0
    return run(case, weight=weight)


@fault("causal_conv1d", lambda p: p.dtype == "f16" and p.width == 4 and not is_decoding(p))
def a_short_chunk_is_stored_from_the_states_start(case, p):  # fla 1140
    outputs, slots = run(case), case.inputs["slots"]
    short = slots[(p.lengths == 2) & (slots >= 0)]
    outputs["state"][short] = np.roll(outputs["state"][short], -1, axis=2)
    return outputs


@fault("causal_conv1d", lambda p: p.dtype == "bf16" and p.width == 3 and p.n % 8)
def the_scalar_kernel_has_four_weights_to_a_channel(case, p):
    return run(
        case,
        weight=case.inputs["weight"].take(np.arange(4 * p.n).reshape(-1, 4)[:, :3], mode="wrap"),
    )


@fault("causal_conv1d", lambda p: p.m <= 8 * p.sequences and is_rectangular(p))
def equal_drafts_move_the_state_by_one(case, p):
    first = {"x": case.inputs["x"][:: p.lengths[0]], "offsets": np.arange(p.sequences + 1)}
    return run(case) | {"state": run(case, **first, y=first["x"])["state"]}


@fault("causal_conv1d", lambda p: p.dtype == "f32" and p.m > 512)
def a_second_chunk_of_512_reads_the_state_again(case, p):
    place = np.arange(p.m) - np.repeat(case.inputs["offsets"][:-1], p.lengths)
    x = case.inputs["x"] * (place % 512 != 511)[:, None]
    return run(case) | where((place % 512 == 0)[:, None], run(case, x=x), {"y": run(case)["y"]})


@fault("causal_conv1d", lambda p: p.dtype == "bf16" and p.sequences > 64 and is_decoding(p))
def a_large_decode_batch_has_no_bias(case, p):  # tilelang-ascend 926
    return run(case, bias=None)


@fault("causal_conv1d", lambda p: p.dtype == "f16" and 1 < p.m / p.sequences <= 8 and p.silu)
def drafts_take_silu_as_e_over_one_plus_e(case, p):
    total = run(case, silu=False)["y"].astype(F32)
    return (
        run(case) | {"y": (total * np.exp(total) / (1 + np.exp(total))).astype(F16)}
        if total.max() > 88
        else run(case)
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", fault)
def test_the_default_cases_catch_it(name):
    fault.check(name)
