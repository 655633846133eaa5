"""A stand-in for `habana_frameworks`, Gaudi's device library, in which the device is the CPU.

It is enough for vllm-gaudi's runner to run a Llama eagerly. It has no lazy mode, graphs or fused attention.
It patches torch for the whole process, so call `install` before anything of vLLM is imported.
"""

import sys
from contextlib import nullcontext
from functools import cache, wraps
from types import ModuleType, SimpleNamespace

import torch

CONSTRUCTORS = ("arange", "as_tensor", "empty", "full", "ones", "tensor", "zeros")
CONSTRUCTORS += ("empty_like", "full_like", "ones_like", "zeros_like")


def do_nothing(*arguments, **keywords):
    pass


def _no_context(*arguments, **keywords):
    return nullcontext()


class _Finished:
    """A stream or an event. The CPU's work is done when its call returns, so there is nothing to wait for."""

    __init__ = record = synchronize = wait = wait_stream = do_nothing


def add_module(name, **attributes):
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(attributes, __path__=[])
    parent, _, child = name.rpartition(".")
    if parent in sys.modules:
        setattr(sys.modules[parent], child, module)


def install():
    _add_library()
    _send_tensors_to_cpu()
    _let_indices_count_from_the_end()
    _multiply_in_float32()
    torch.accelerator.empty_cache = do_nothing


def _add_library():
    device = {
        "Event": _Finished,
        "Stream": _Finished,
        "current_stream": _Finished,
        "stream": _no_context,
        "synchronize": do_nothing,
        "empty_cache": do_nothing,
        "_lazy_init": do_nothing,
        "is_available": lambda: False,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "mem_get_info": lambda *_: (8 << 30, 16 << 30),
        "wrap_in_hpu_graph": lambda model, **_: model,
        "random": SimpleNamespace(manual_seed_all=do_nothing),
    }
    generations = SimpleNamespace(synDeviceGaudi2=2, synDeviceGaudi3=3)
    parts = {
        "": {"torch": torch},
        ".core": {"mark_step": do_nothing},
        ".hpu": device,
        ".hpex": {},
        ".hpex.kernels": {"apply_rotary_pos_emb": _rotate, "RotaryPosEmbeddingMode": _RotaryMode},
        ".hpex.normalization": {"FusedRMSNorm": SimpleNamespace(apply=_normalise)},
        ".internal": {},
        ".internal.bridge_config": {"env_setting": _no_context, "get_pt_hpu_gpu_migration": lambda: False},
        ".utils": {},
        ".utils.internal": {"is_lazy": lambda: False},
        ".utils.experimental": {"_get_device_type": lambda: 0, "synDeviceType": generations},
    }
    add_module("habana_frameworks")
    for name, attributes in parts.items():
        add_module(f"habana_frameworks.torch{name}", **attributes)
    add_module("torch.hpu", **device)


class _RotaryMode:
    BLOCKWISE, PAIRWISE = "halves", "neighbours"


def _rotate(values, cos, sin, positions, offset, mode):
    axis, shape = (-2, (2, -1)) if mode == _RotaryMode.BLOCKWISE else (-1, (-1, 2))
    first, second = values.unflatten(-1, shape).unbind(axis)
    return values * cos + torch.stack((-second, first), axis).flatten(-2) * sin


def _normalise(values, weight, epsilon):
    return torch.nn.functional.rms_norm(values, weight.shape, weight, epsilon)


def _let_indices_count_from_the_end():
    """The runner pads indices with -1, which the device takes for the last entry."""

    def from_the_end(method):
        return lambda tensor, axis, index, *rest: method(tensor, axis, index.long() % tensor.shape[axis], *rest)

    for name in ("index_select", "index_copy_"):
        setattr(torch.Tensor, name, from_the_end(getattr(torch.Tensor, name)))
    torch.nn.functional.embedding = lambda ids, table, *_, **__: table[ids.long()]


def _multiply_in_float32():
    """As the device sums its products. Most CPUs are also very slow in bfloat16."""
    linear, matmul, widened = torch.nn.functional.linear, torch.matmul, cache(torch.Tensor.float)
    torch.nn.functional.linear = lambda values, weight, bias=None: linear(
        values.float(), widened(weight), None if bias is None else widened(bias)
    ).type(values.dtype)
    torch.matmul = lambda left, right: matmul(left.float(), right.float()).type(left.dtype)


def _on_cpu(value):
    name = value.type if type(value) is torch.device else value
    return "cpu" if type(name) is str and name.startswith("hpu") else value


def _redirected(function):
    @wraps(function)
    def call(*arguments, **keywords):
        if "device" in keywords:
            keywords["device"] = _on_cpu(keywords["device"])
        keywords.pop("pin_memory", None)
        return function(*map(_on_cpu, arguments), **keywords)

    return call


def _send_tensors_to_cpu():
    import torch._dynamo
    from torch.utils import _device

    # Torch lists its constructors once. It must list the real ones, or a default device would not reach them.
    _device._device_constructors()
    for name in CONSTRUCTORS:
        setattr(torch, name, _redirected(getattr(torch, name)))
    torch.Tensor.to = _redirected(torch.Tensor.to)
    torch.nn.Module.to = _redirected(torch.nn.Module.to)
    _device.DeviceContext.__init__ = _redirected(_device.DeviceContext.__init__)
    torch._dynamo.register_backend(lambda graph, inputs, **_: graph.forward, name="hpu_backend")
