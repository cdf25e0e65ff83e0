"""Attention in float64, and stand-ins made of it for the GPU kernels that take many documents at once."""

import itertools
from pathlib import Path

import torch


def exact(q, k, v, query_edges, key_edges, left, right, scale=None, dropout=0.0):
    """[tokens, heads, d], each document by itself. Its last query lies at its last key, as in FlashAttention."""
    outputs = []
    for queries, keys in zip(itertools.pairwise(query_edges), itertools.pairwise(key_edges), strict=True):
        query = q[slice(*queries)].double()
        key, value = (x[slice(*keys)].double().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", query, key) * (scale or q.shape[2] ** -0.5)
        positions = torch.arange(len(key), device=q.device)
        back = positions[len(key) - len(query) :, None] - positions
        barred = ((back > left) & (left >= 0)) | ((-back > right) & (right >= 0))
        weights = torch.nn.functional.dropout(scores.masked_fill(barred, -torch.inf).softmax(2), dropout)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, value))
    return torch.cat(outputs).to(q.dtype)


def _as_a_kernel_reads(numbers):
    """The real kernel would not make the host wait, so a check for such waits must not see this one."""
    if not numbers.is_cuda:
        return numbers.tolist()
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("default")
    values = numbers.tolist()
    torch.cuda.set_sync_debug_mode(mode)
    return values


def _read_edges(edges, longest):
    assert edges.dtype == torch.int32
    edges = _as_a_kernel_reads(edges)
    assert all(0 <= end - start <= longest for start, end in itertools.pairwise(edges))
    return edges


def flash_2(q, k, v, query_edges, key_edges, most_queries, most_keys, dropout, causal, debug, **options):
    """`aten._flash_attention_forward`."""
    edges = _read_edges(query_edges, most_queries), _read_edges(key_edges, most_keys)
    left, right = options["window_size_left"], 0 if causal else options["window_size_right"]
    return [exact(q, k, v, *edges, left, right, options["scale"], dropout)]


def cudnn_varlen(**given):
    """`aten._cudnn_attention_forward`, which drops nothing here."""
    heads = [given[name] for name in ("query", "key", "value")]
    assert all(x.is_contiguous() for x in heads) and given["compute_log_sumexp"] and given["max_q"] > 128
    edges = _read_edges(given["cum_seq_q"], given["max_q"]), _read_edges(given["cum_seq_k"], given["max_k"])
    return [exact(*heads, *edges, -1, 0 if given["is_causal"] else -1, given["scale"])]


def flash_3(
    q,
    k,
    v,
    *,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    softmax_scale,
    causal,
    window_size,
    deterministic,
):
    edges = _read_edges(cu_seqlens_q, max_seqlen_q), _read_edges(cu_seqlens_k, max_seqlen_k)
    left, right = window_size
    return exact(q, k, v, *edges, left, 0 if causal else right, softmax_scale)


def flash_4(q, k, v, *, window_size, **others):
    """It has None for no limit, and returns the log-sum-exp too."""
    assert all(side is None or side >= 0 for side in window_size)
    window_size = [-1 if side is None else side for side in window_size]
    return flash_3(q, k, v, window_size=window_size, **others), None


def install_flash_attention(folder, version, source=None):
    """Lays out the package's names in a folder for `sys.path`. `source` replaces the stand-in."""
    module = Path(folder, {3: "flash_attn_interface.py", 4: "flash_attn/cute/__init__.py"}[version])
    module.parent.mkdir(parents=True, exist_ok=True)
    module.write_text(source or f"from {__name__} import flash_{version} as flash_attn_varlen_func\n")
    # Transformer Engine imports these once it finds the record, and our attention calls none.
    if version == 3:
        Path(folder, "flash_attn_3").mkdir()
        Path(folder, "flash_attn_3/flash_attn_interface.py").write_text(
            "flash_attn_func = flash_attn_varlen_func = flash_attn_with_kvcache = None\n"
            "_flash_attn_forward = _flash_attn_backward = None\n"
        )
    record = Path(folder, f"flash_attn_{version}-{version}.0.dist-info")
    record.mkdir()
    (record / "METADATA").write_text(f"Name: flash-attn-{version}\nVersion: {version}.0\n")
