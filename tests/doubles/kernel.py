"""What both doubles share: FlashAttention-2's checks and its arithmetic for one batch row."""

from types import SimpleNamespace

import torch

DTYPES = (torch.float16, torch.bfloat16)
FAULTS = (None, "ignore_softcap", "ignore_window", "wrong_scale")


def require(condition, message):
    """A check that the C++ makes too."""
    if not condition:
        raise RuntimeError(message)


def require_defined(condition, message):
    """A check that the C++ omits. Not a RuntimeError, so that it isn't taken for the kernel's own refusal."""
    if not condition:
        raise AssertionError(f"undefined on a GPU: {message}")


def refuse(**features):
    for name, value in features.items():
        if value is not None:
            raise NotImplementedError(f"the double has no {name}")


def check_fault(fault):
    if fault not in FAULTS:
        raise ValueError(f"fault must be one of {FAULTS}, not {fault!r}")


def check_operands(q, k, v, dims):
    require(q.dtype in DTYPES, "FlashAttention only supports fp16 and bf16")
    require(k.dtype == v.dtype == q.dtype, "query, key and value must have the same dtype")
    require(q.ndim == k.ndim == dims, f"query and key must have {dims} dimensions")
    require(k.shape == v.shape and k.shape[-1] == q.shape[-1], "key and value must have one shape, with q's head size")
    require(q.stride(-1) == k.stride(-1) == v.stride(-1) == 1, "the last dimension must be contiguous")
    require(q.shape[-1] <= 256, "the head size must be at most 256")
    require(k.shape[-2] > 0 and q.shape[-2] % k.shape[-2] == 0, "the key heads must divide the query heads")
    if q.shape[-1] % 8 == 0:  # other sizes are refused, or padded into fresh memory
        for name, tensor in {"query": q, "key": k, "value": v}.items():
            steps = [step for size, step in zip(tensor.shape[:-1], tensor.stride()[:-1], strict=True) if size > 1]
            aligned = tensor.data_ptr() % 16 == 0 and all(step * tensor.element_size() % 16 == 0 for step in steps)
            require_defined(aligned, f"{name} is not aligned to 16 bytes")


def read_integers(name, tensor, count=None):
    require(tensor.dtype == torch.int32, f"{name} must have dtype int32")
    require(tensor.is_contiguous(), f"{name} must be contiguous")
    require(count is None or tensor.shape == (count,), f"{name} must have shape ({count},)")
    return tensor.flatten().tolist()


def causal_window(left, right, causal, queries):
    """Causality is a right side of 0, except that the kernel drops the flag for a single query."""
    return left, (0 if causal and queries != 1 else right)


def trim_window(window, keys):
    return tuple(-1 if side >= keys else side for side in window)


def swaps_heads(q, k, queries, window):
    """Whether the fast path applies that reads a KV head once for its whole group of query heads."""
    return queries == 1 and q.shape[-2] > k.shape[-2] and max(window) < 0 and q.shape[-1] % 8 == 0


def record(**arguments):
    """Lengths are copied, since callers update them in place. Q, K and V are the caller's own tensors."""
    lengths = {name: x.clone() for name, x in arguments.items() if torch.is_tensor(x) and not x.is_floating_point()}
    return SimpleNamespace(**arguments | lengths)


@torch.no_grad()
def attend(q, k, v, scale, window, softcap, fault):
    """One row: q (m, H, D) over k and v (n, Hk, D), last query on last key. Returns out (m, H, D) and lse (H, m)."""
    left, right = window
    if fault == "ignore_softcap":
        softcap = 0.0
    elif fault == "ignore_window":
        left = -1
    elif fault == "wrong_scale":
        scale *= 1.5

    (m, heads, size), (n, kv_heads, _) = q.shape, k.shape
    if m == 0 or n == 0:
        return torch.zeros_like(q), torch.full((heads, m), torch.inf, dtype=torch.float32)

    grouped = q.float().transpose(0, 1).reshape(kv_heads, -1, size)
    scores = (grouped @ k.float().permute(1, 2, 0)).view(heads, m, n) * scale
    if softcap > 0:
        scores = softcap * torch.tanh(scores / softcap)
    ahead = torch.arange(n) - torch.arange(n - m, n)[:, None]  # (m, n): a key's distance past the query
    hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
    blind = hidden.all(-1, keepdim=True)
    scores.masked_fill_(hidden, -torch.inf)

    peak = scores.amax(-1, keepdim=True).masked_fill(blind, 0)
    weights = (scores - peak).exp()
    total = weights.sum(-1, keepdim=True).masked_fill(blind, 1)
    # As on a GPU, weights are rounded before they are normalised, and a hidden NaN in V's range spreads.
    rounded = weights.to(q.dtype).float().view(kv_heads, -1, n)
    out = (rounded @ v.float().transpose(0, 1)).view(heads, m, size) / total
    lse = (peak + total.log()).masked_fill(blind | total.isnan(), torch.inf)
    return out.masked_fill(blind, 0).transpose(0, 1).to(q.dtype), lse.squeeze(-1)
