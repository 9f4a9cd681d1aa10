"""Runs torch's own operators for CUDA on the CPU, since its wheels have no PTX for them.

The emulated GPU's memory is the host's, so a CUDA tensor has a view on the CPU. All else in torch stays as it is.
"""

import contextlib
import ctypes
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from dsconform.card import runtime
from dsconform.card.streams import Footprint, true_values
from dsconform.operators import Operator

# They allocate, or copy through the runtime, and launch no kernel.
_KEPT = {"empty", "empty_strided", "resize_", "set_", "record_stream", "is_set_to", "_local_scalar_dense"}
_KEPT |= {"is_pinned", "_pin_memory", "_efficientzerotensor"}
# They are the same for all devices, but call a device's code without the dispatcher.
_ADDED = ["aten::copy_", "aten::convolution", "aten::convolution_backward"]
# Besides pointwise operators, these take no tensor from the CPU unless it is a scalar.
_ON_ONE_DEVICE = {"mm", "bmm", "addmm", "cat", "gather", "index_select", "equal"}
_CPU = torch.device("cpu")
_HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_graph_nodes: list[object] = []
checks_devices = True
"""Whether an operator refuses tensors from both the CPU and the GPU, as it does on a real one."""


def view_on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, which the view does not keep alive."""
    if not tensor.is_cuda:
        return tensor
    if tensor.layout != torch.strided:
        runtime.ask("gap", message="the emulated GPU lacks sparse tensors")
        raise NotImplementedError("the emulated GPU lacks sparse tensors")
    own = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(own.data_ptr(), _CPU, own.nbytes())
    view = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(view, tensor.is_conj())
    torch._C._set_neg(view, tensor.is_neg())
    return view


def _allocated_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda")


def _to_gpu(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor if 0 not in tensor.stride() else tensor.contiguous()
    copy = _allocated_like(dense)
    view_on_cpu(copy).copy_(dense)
    return copy


@contextlib.contextmanager
def _drawing_from(generator: torch.Generator | None) -> Iterator[None]:
    """Seeds the CPU's generator from a CUDA one, and advances that. The values are not those of a GPU."""
    generator = generator or torch.cuda.default_generators[0]
    if generator.device.type != "cuda":
        raise RuntimeError(f"Expected a 'cuda' device type for generator but found '{generator.device.type}'")
    state, offset = torch.get_rng_state(), generator.get_offset()
    generator.set_offset(offset + 4)
    torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)))
    try:
        yield
    finally:
        torch.set_rng_state(state)


@functools.cache
def _tensor_positions(operator: Operator) -> list[int]:
    if torch._C._should_allow_numbers_as_tensors(operator._opname):
        return []
    return [index for index, own in enumerate(operator._schema.arguments) if own.type == torch._C.TensorType.get()]


def _with_tensors_for_numbers(operator: Operator, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """torch hands a kernel the 64 of `x % 64` as a number, and does not take it back as one."""
    positions = [index for index in _tensor_positions(operator) if index < len(args)]
    numbers = [index for index in positions if isinstance(args[index], int | float | complex)]
    if not numbers:
        return args
    other = next((own for own in args if isinstance(own, torch.Tensor) and own.dtype != torch.bool), args[numbers[0]])
    return tuple(
        torch.tensor(own, dtype=torch.float64 if isinstance(own, float) else None).to(torch.result_type(other, own))
        if index in numbers
        else own
        for index, own in enumerate(args)
    )


def _compute(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # Only CUDA has the GEMMs whose result is wider than their operands.
    if operator._overloadname == "dtype" and operator._opname in ("mm", "bmm"):
        return operator.overloadpacket(args[0].float(), args[1].float()).to(args[2])
    try:
        return operator(*args, **kwargs)
    except NotImplementedError as error:
        cause = str(error).partition(". ")[0]
        runtime.ask("gap", message=f"torch's own operators run on the CPU, where `{operator}` cannot: {cause}")
        raise


class _Call:
    """The arguments of an operator on the CPU."""

    def __init__(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.originals: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        """Each view and its tensor, by the view's identity."""
        self.generator = next((own for own in (*args, *kwargs.values()) if isinstance(own, torch.Generator)), None)
        self.args = tuple(map(self._moved, args))
        self.kwargs = {name: self._moved(value) for name, value in kwargs.items()}
        if checks_devices and (torch.Tag.pointwise in operator.tags or operator._opname in _ON_ONE_DEVICE):
            tensors = (own for own in tree_leaves(args) if isinstance(own, torch.Tensor))
            if any(own.is_cpu and own.dim() > 0 and own.numel() > 0 for own in tensors):
                raise RuntimeError("Expected all tensors to be on the same device, but found cuda:0 and cpu")

    def _moved(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            # An empty `out` must be able to grow.
            view = view_on_cpu(value) if value.numel() or not value.is_cuda else torch.empty_like(value, device=_CPU)
            self.originals[id(view)] = view, value
            return view
        if isinstance(value, list | tuple):
            return type(value)(map(self._moved, value))
        if isinstance(value, torch.device):
            return _CPU
        return None if isinstance(value, torch.Generator) else value

    def returned(self, result: torch.Tensor) -> torch.Tensor:
        if id(result) not in self.originals:
            return _to_gpu(result)
        original = self.originals[id(result)][1]
        if original.shape != result.shape:
            values = result.clone()
            view_on_cpu(original.resize_(values.shape)).copy_(values)
        return original


def _capture(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Adds the operator to the graph that is being captured. Its results get values only in a replay."""
    call = _Call(operator, args, kwargs)
    if any(own.is_cpu and own.dim() > 0 and not own.is_pinned() for _, own in call.originals.values()):
        raise RuntimeError("Cannot copy between CPU and CUDA tensors during CUDA graph capture unless they are pinned")
    on_meta: dict[int, torch.Tensor] = {}

    def to_meta(view: torch.Tensor) -> torch.Tensor:
        meta = torch.empty_strided(view.shape, view.stride(), dtype=view.dtype, device="meta")
        on_meta[id(meta)] = call.originals[id(view)][1]
        return meta

    meta_args, meta_kwargs = tree_map_only(torch.Tensor, to_meta, (call.args, call.kwargs))
    try:
        shapes = operator(*meta_args, **meta_kwargs)
    except NotImplementedError as error:
        raise RuntimeError(f"the shape of `{operator}` depends on the values, so it cannot be captured") from error

    def placed(meta: torch.Tensor) -> torch.Tensor:
        if id(meta) not in on_meta:
            return _allocated_like(meta)
        original = on_meta[id(meta)]
        return original if original.shape == meta.shape else original.resize_(meta.shape)

    result = tree_map_only(torch.Tensor, placed, shapes)
    targets = [view_on_cpu(own) for own in tree_leaves(result) if isinstance(own, torch.Tensor)]
    cpu_args, cpu_kwargs = call.args, call.kwargs
    footprint = Footprint(operator, args, kwargs, result)

    def replay(_: object) -> None:
        try:
            with unobserved(), torch.inference_mode():
                values = tree_leaves(_compute(operator, cpu_args, cpu_kwargs))
                for target, value in zip(
                    targets, (own for own in values if isinstance(own, torch.Tensor)), strict=True
                ):
                    target.copy_(value)
            footprint.note(None)
        except Exception as error:  # It cannot pass through the runtime.
            runtime.ask("gap", message=f"`{operator}` failed in the replay of a graph: {error}")

    _graph_nodes.append(node := _HostFunction(replay))
    ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc(ctypes.c_void_p(torch.cuda.current_stream().cuda_stream), node, None)
    return result


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """The program's modes, such as its default device, do not apply within an operator."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._DisableAutocast():
        yield


def _kernel(name: str, overload: str) -> Callable[..., Any]:
    @functools.cache
    def find() -> Operator:
        return getattr(getattr(torch.ops.aten, name), overload or "default")

    def kernel(*args: Any, **kwargs: Any) -> Any:
        operator = find()
        with unobserved():
            args = _with_tensors_for_numbers(operator, args)
            if torch._C._cuda_isCurrentStreamCapturing():
                return _capture(operator, args, kwargs)
            call = _Call(operator, args, kwargs)
            is_random = torch.Tag.nondeterministic_seeded in operator.tags
            with true_values(), _drawing_from(call.generator) if is_random else contextlib.nullcontext():
                result = tree_map_only(torch.Tensor, call.returned, _compute(operator, call.args, call.kwargs))
                Footprint(operator, args, kwargs, result).note(torch._C._cuda_getCurrentRawStream(0))
            return result

    # Dynamo must not take this for the program's code.
    skip = torch._C._dynamo.eval_frame._FrameAction.SKIP
    strategy = torch._C._dynamo.eval_frame._FrameExecStrategy(skip, skip)
    torch._C._dynamo.eval_frame.set_code_exec_strategy(kernel.__code__, strategy)
    return kernel


@functools.cache
def install() -> object:
    """Returns the library of kernels, which must be kept."""
    if not torch.version.cuda:
        runtime.ask("gap", message="this torch was built without CUDA; install its usual build from PyPI")
        return None
    library = torch._C._dispatch_library("IMPL", "aten", "")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that kernels are replaced.
        for full_name in [*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), *_ADDED]:
            namespace, _, own = full_name.partition("::")
            name, _, overload = own.partition(".")
            if namespace == "aten" and name not in _KEPT:
                returns = torch._C._get_schema(f"aten::{name}", overload).returns
                if not any(own.alias_info and not own.alias_info.is_write for own in returns):
                    library.impl(own, "CUDA", _kernel(name, overload), False)
    # These choose operators that only CUDA has.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch._C._cuda_sleep = lambda cycles: None
    return library
