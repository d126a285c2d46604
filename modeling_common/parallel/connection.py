"""Finds the other processes of a split model, and this one's device."""

import atexit
import os
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..support import aliases, validation
from .ranks import ProcessRanks


def connect(device: Any, tp_plan: Any = "auto", mesh: Any = None) -> ProcessRanks:
    """The ranks of `mesh`, or all that torchrun started. Unless `device` says otherwise, each takes its own GPU."""
    if tp_plan not in (None, "auto"):
        validation.refuse(f"tp_plan={tp_plan!r}", 'each family has one plan, so pass "auto"')
    if mesh is not None:
        group = _group_of(mesh)
        device = aliases.parse_device(mesh.device_type if device in (None, "auto") else device)
        if device.type != mesh.device_type:
            raise ValueError(f"The device is {device}, but device_mesh is on {mesh.device_type}.")
        return ProcessRanks(group, device)
    if not dist.is_initialized() and "RANK" not in os.environ:
        raise ValueError('tp_plan="auto" needs a process for each device: run `torchrun --nproc-per-node N script.py`.')
    device = _own_device(device)
    if not dist.is_initialized():
        dist.init_process_group(dist.get_default_backend_for_device(device))
        if device.type == "cpu":  # gloo's threads must end before Python does; NCCL would wait here for a failed rank
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return ProcessRanks(None, device)


def _group_of(mesh: Any) -> dist.ProcessGroup:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"device_mesh must be a torch DeviceMesh, not a {type(mesh).__name__}.")
    if mesh.ndim > 1 and "tp" not in (mesh.mesh_dim_names or ()):
        raise ValueError(f'device_mesh has {mesh.ndim} dimensions. Name the one that splits the model "tp".')
    if mesh.get_coordinate() is None:
        raise ValueError(f"Rank {dist.get_rank()} is not in device_mesh.")
    return mesh.get_group("tp" if mesh.ndim > 1 else None)


def _own_device(asked: Any) -> torch.device:
    if asked in (None, "auto"):
        asked = "cuda" if torch.cuda.is_available() else "cpu"
    if str(asked) == "cuda" and "LOCAL_RANK" in os.environ:
        asked, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
        if asked >= gpus:
            raise ValueError(f"Each rank needs its own GPU, and this machine has {gpus}. Lower --nproc-per-node.")
    device = aliases.parse_device(asked)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device
