"""Tensor parallelism on torch.distributed: each rank holds a share of the heads, the MLP and the vocabulary.

A family's `tp_plan` says which projections are split by "columns" (outputs) or by "rows" (inputs), and `tp_fused`
names the config fields that its fused projections' parts are proportional to. The shares are plain parameters.
Forward hooks run the collectives, and a hook makes recorded steps step aside, so none is ever skipped.
"""

import atexit
import hashlib
import os
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from ..checkpoint.weights import EMBEDDING, HEAD
from ..config import ModelConfig
from ..engine.sampling import Sampler
from ..engine.stopping import Stopper, StoppingCriteriaList
from ..layers import Embedding, Linear
from ..support import aliases, validation
from ..support.torch_internals import is_exporting

if TYPE_CHECKING:
    from ..causal_lm import CausalLM

# ---- Finding the other ranks ----


def connect(device: Any, tp_plan: Any = "auto", mesh: Any = None) -> "Ranks":
    """The ranks of `mesh`, or all that torchrun started. Unless `device` says otherwise, each takes its own GPU."""
    if tp_plan not in (None, "auto"):
        validation.refuse(f"tp_plan={tp_plan!r}", 'each family has one plan, so pass "auto"')
    if mesh is not None:
        group = _group_of(mesh)
        device = aliases.parse_device(mesh.device_type if device in (None, "auto") else device)
        if device.type != mesh.device_type:
            raise ValueError(f"The device is {device}, but device_mesh is on {mesh.device_type}.")
        return Ranks(group, device)
    if not dist.is_initialized() and "RANK" not in os.environ:
        raise ValueError('tp_plan="auto" needs a process for each device: run `torchrun --nproc-per-node N script.py`.')
    device = _own_device(device)
    if not dist.is_initialized():
        dist.init_process_group(dist.get_default_backend_for_device(device))
        if device.type == "cpu":  # gloo's threads must end before Python does; NCCL would wait here for a failed rank
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return Ranks(None, device)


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


# ---- Splitting a model ----


class Ranks:
    """The processes that share a model, as one of them sees them. A `group` of None is all processes."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self.group, self.device = group, device
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)

    def share(self, length: int, rank: int | None = None) -> slice:
        """A rank's part of `length` items. Parts differ by one item at most."""
        rank = self.rank if rank is None else rank
        return slice(length * rank // self.size, length * (rank + 1) // self.size)

    def check(self, config: ModelConfig) -> None:
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        if kv_heads % self.size:  # the KV heads divide the heads
            sizes = ", ".join(str(size) for size in range(1, kv_heads + 1) if kv_heads % size == 0)
            raise ValueError(
                f"{self.size} ranks can't share {heads} attention heads and {kv_heads} KV heads evenly. "
                f"World sizes that can: {sizes}."
            )

    def split(self, model: "CausalLM") -> Callable[[str, Any], Tensor]:
        """Makes a model on the meta device this rank's, and returns how to read its share of a stored tensor."""
        config, plan, fused = model.config, getattr(model, "tp_plan", {}), getattr(model, "tp_fused", {})
        if not plan:
            validation.refuse(f"Splitting a {type(model).__name__}", "its class has no tp_plan")
        vocabulary = self.share(config.vocab_size)
        cuts = {EMBEDDING: (0, [vocabulary]), HEAD: (0, [vocabulary])}  # by parameter: an axis, and slices along it
        summed_biases = set()

        for path, module in model.named_modules():
            block, _, name = path.rpartition(".")
            if name not in plan:
                continue
            if plan[name] == "columns":
                proportions = [getattr(config, field) for field in fused.get(name, ())] or [1]
                parts = self._share_parts(module.out_features, proportions)
                cuts[f"{path}.weight"] = cuts[f"{path}.bias"] = 0, parts
                module.out_features = sum(map(_length, parts))
            else:
                part = self.share(module.in_features)
                cuts[f"{path}.weight"] = 1, [part]
                module.in_features = _length(part)
                summed_biases.add(f"{path}.bias")
                # On the block, so that the sum covers whatever wraps or replaces the projection.
                model.get_submodule(block).register_forward_hook(self._sum_output)

        with torch.device("meta"):
            model.model.embed_tokens = SplitEmbedding(model.model.embed_tokens, vocabulary)
            model.lm_head = Linear(config.hidden_size, _length(vocabulary))
        model.model.embed_tokens.register_forward_hook(self._sum_output)
        model.lm_head.register_forward_hook(self._join_logits)
        self._vocabularies = [_length(self.share(config.vocab_size, rank)) for rank in range(self.size)]
        config._tensor_parallel_size = self.size
        model._ranks = self  # type: ignore[assignment]

        def read(name: str, view: Any) -> Tensor:
            if name not in cuts:
                return torch.zeros_like(view[...]) if name in summed_biases and self.rank else view[...]
            axis, slices = cuts[name]
            pieces = [view[:, part] if axis else view[part] for part in slices]
            return torch.cat(pieces, axis) if len(pieces) > 1 else pieces[0]  # cat would copy a lone piece too

        return read

    def _share_parts(self, length: int, proportions: list[int]) -> list[slice]:
        """This rank's share of each of the parts that lie end to end in `length` items."""
        slices, start = [], 0
        for proportion in proportions:
            part = length * proportion // sum(proportions)
            mine = self.share(part)
            slices.append(slice(start + mine.start, start + mine.stop))
            start += part
        return slices

    def _sum_output(self, _: nn.Module, __: Any, partial: Tensor) -> Tensor:
        _require_inference(partial)
        partial = partial.contiguous()
        dist.all_reduce(partial, group=self.group)
        return partial

    def _join_logits(self, _: nn.Module, __: Any, logits: Tensor) -> Tensor:
        """Every rank gets the same bits, whatever its hardware, so greedy decoding can't disagree."""
        _require_inference(logits)
        padded = F.pad(logits, (0, max(self._vocabularies) - logits.shape[-1]))  # a gather needs equal shapes
        parts = [torch.empty_like(padded) for _ in range(self.size)]
        dist.all_gather(parts, padded, group=self.group)
        return torch.cat([part[..., :width] for part, width in zip(parts, self._vocabularies, strict=True)], dim=-1)

    def agree(self, sampler: Sampler, stopper: Stopper) -> None:
        """For one `generate`: whatever could differ between ranks, draws and the caller's code, is the first rank's."""
        race, criteria = sampler.race, stopper.criteria
        call = sampler.prompt.tokens.tolist(), replace(sampler.settings, seed=None), bool(sampler.processors)
        self._require_same((call, bool(criteria)))
        sampler.race = lambda scores: self._first(race(scores))  # type: ignore[method-assign]
        if sampler.processors:
            sampler.processors.append(lambda _, scores: self._first(scores))
        if criteria:
            stopper.criteria = StoppingCriteriaList([lambda ids, scores: self._first(criteria(ids, scores))])

    def _first(self, tensor: Tensor) -> Tensor:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        dist.broadcast(tensor, group=self.group, group_src=0)
        return tensor

    def _require_same(self, call: Any) -> None:
        digest = torch.tensor(list(hashlib.sha256(repr(call).encode()).digest()), device=self.device)
        digests = [torch.empty_like(digest) for _ in range(self.size)]
        dist.all_gather(digests, digest, group=self.group)
        if not (torch.stack(digests) == digest).all():
            raise ValueError("The ranks of a split model must all call generate with the same prompts and settings.")


class SplitEmbedding(Embedding):
    """A share of the vocabulary. Other tokens give zeros, so the sum over the ranks is the whole table's answer."""

    def __init__(self, whole: Embedding, tokens: slice) -> None:
        super().__init__(_length(tokens), whole.embedding_dim, whole.embed_scale)
        self.first_token = tokens.start

    def forward(self, input_ids: Tensor) -> Tensor:
        rows = input_ids - self.first_token
        elsewhere = (rows < 0) | (rows >= self.num_embeddings)
        return super().forward(rows.masked_fill(elsewhere, 0)).masked_fill(elsewhere[..., None], 0)


def _length(part: slice) -> int:
    return part.stop - part.start


def _require_inference(output: Tensor) -> None:
    if output.requires_grad:
        validation.refuse("A forward with gradients through a split model", "use torch.no_grad(), or load it whole")
    if is_exporting() or torch.jit.is_tracing():
        validation.refuse("Exporting a split model", "load it without tp_plan or device_mesh")


# ---- A program that only the first rank runs, as the command does ----


def lead(load: Callable[..., "CausalLM"]) -> "CausalLM":
    """Loads a split model whose `generate` calls the other ranks repeat in `follow`, until `dismiss`."""
    _from_leader(True)
    model = load(tp_plan="auto")
    generate = model.generate

    def announce(input_ids: Tensor, *, tokenizer: Any = None, streamer: Any = None, **options: Any) -> Any:
        call = {"input_ids": input_ids, **options}
        _from_leader({name: value.cpu() if isinstance(value, Tensor) else value for name, value in call.items()})
        return generate(**call, tokenizer=tokenizer, streamer=streamer)

    model.generate = announce  # type: ignore[assignment, method-assign]
    return model


def follow(load: Callable[..., "CausalLM"], tokenizer: Any) -> None:
    if _from_leader():  # it may find nothing to do
        model = load(tp_plan="auto")
        while call := _from_leader():
            model.generate(**call, tokenizer=tokenizer)


def dismiss() -> None:
    _from_leader(None)


def _from_leader(message: Any = None) -> Any:
    messages = [message]
    dist.broadcast_object_list(messages, src=0)
    return messages[0]
