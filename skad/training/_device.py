"""Choosing the device and the precision."""

import functools
import os

import torch

from skad._warn import warn
from skad.features import Extractor

_CPU = torch.device("cpu")
_BEFORE_BFLOAT16 = ("AVX", "AVX512_CORE", "AVX512_CORE_VNNI")


def pick_device(wanted: str | torch.device, *, needs_float64: bool, strict: bool) -> torch.device:
    """The device to use. One that this machine lacks is an error if `strict`, else the CPU."""
    if wanted != "auto" and torch.device(wanted).type == "cpu":
        return _CPU
    present = torch.accelerator.current_accelerator(check_available=True) or _CPU
    device = present if wanted == "auto" else torch.device(wanted)
    is_unsuited = device.type == "mps" and needs_float64
    if is_unsuited or (wanted == "auto" and device.type not in ("cuda", "mps")):
        return _CPU
    count = torch.accelerator.device_count() if present.type == device.type else 0
    if (device.index or 0) >= count:
        if strict:
            raise ValueError(f"device={wanted!r} is not available on this machine.")
        return _CPU
    if device.index is None:
        current = torch.cuda.current_device() if device.type == "cuda" else 0
        # Under a launcher, each process takes its own GPU.
        device = torch.device(device.type, int(os.environ.get("LOCAL_RANK", current)) % count)
    return device if (strict and wanted != "auto") or _works(device) else _CPU


@functools.cache
def _works(device: torch.device) -> bool:
    """torch also reports GPUs that are too old for its kernels."""
    try:
        torch.ones(1, dtype=torch.float32, device=device).add_(1).item()
    except RuntimeError as error:
        warn(f"Using the CPU, since torch cannot run on {device}: {error}")
        return False
    return True


def has_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 runs in hardware. Emulated, it is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # oneDNN computes it, and can be told to leave the newer instructions unused.
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or "DEFAULT"
    if limit.upper().startswith(("SSE", "AVX2")) or limit.upper() in _BEFORE_BFLOAT16:
        return False
    features = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))


def place(extractor: Extractor, device: torch.device) -> Extractor:
    """Move `extractor` to `device`, and have it run in the precision that suits there."""
    # A user's own module may not bear bfloat16, so it gets that only if it is told to.
    is_timm = any(backbone.spec.is_timm for backbone in extractor.backbones.values())
    is_wanted = {"auto": is_timm, "bfloat16": extractor.is_pretrained, "float32": False}
    extractor.to(device).use_bfloat16(is_wanted[extractor.precision] and has_bfloat16(device))
    return extractor
