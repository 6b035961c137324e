"""Choosing the device and the precision."""

import os

import torch


def pick_device(wanted: str | torch.device, *, needs_float64: bool, strict: bool) -> torch.device:
    """The device to use. One that this machine lacks is an error if `strict`, else the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = (accelerator or torch.device("cpu")) if wanted == "auto" else torch.device(wanted)
    if device.type == "cpu" or (device.type == "mps" and needs_float64):
        return torch.device("cpu")
    count = (
        torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    )
    if (device.index or 0) >= count:
        if strict:
            raise ValueError(f"device={wanted!r} is not available on this machine.")
        return torch.device("cpu")
    if device.index is None:
        # Under torchrun, each process takes its own card.
        return torch.device(device.type, int(os.environ.get("LOCAL_RANK", 0)) % count)
    return device


def has_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 runs in hardware. Emulated, it is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))
