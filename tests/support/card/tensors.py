"""Tensors that report the device "cuda", and torch's operations on them."""

from functools import cache

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.card.graphs import shapes_of
from tests.support.card.state import CardError, Launch, card, each, every, poison
from tests.support.card.tracing import untraced

aten = torch.ops.aten
CUDA, CPU, META = torch.device("cuda", 0), torch.device("cpu"), torch.device("meta")
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
ONE_KERNEL_ON_A_CARD = {aten.scaled_dot_product_attention}
"""Operations that are not decomposed. On a CPU their parts would hold every score in memory."""
INDEXING = {aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_}
READ_BY_THE_HOST = {
    aten._local_scalar_dense,
    aten.nonzero,
    aten.masked_select,
    aten.equal,
    aten._unique2,
    aten.isin,
}
UNINITIALISED = {
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
}
LARGEST_WITH_VALUES = 2**18
"""The most bytes of a tensor that has values when the GPU does not compute. int64 has no limit."""


class OnCard(torch.Tensor):
    """A tensor on the simulated GPU. Its values are in `inner`, on the CPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        card.allocate(inner.untyped_storage())
        self = cls._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype, device=CUDA
        )
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return untraced(_timed_dispatch, op, args, kwargs or {})

    def numpy(self, **_):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"OnCard({tuple(self.shape)}, {self.dtype})"


class CardMode(TorchDispatchMode):
    """Catches the operations that make a GPU tensor from no GPU input, such as `torch.ones`."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Or torch wraps each call in a guard that costs more than a real launch.

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return untraced(_timed_dispatch, op, args, kwargs or {})


def unwrap(values):
    return each(OnCard, lambda tensor: tensor.inner, values)


def _timed_dispatch(op, args, kwargs):
    with card.simulating:
        return _dispatch(op, args, kwargs)


def _dispatch(op, args, kwargs):
    tensors, devices = every(torch.Tensor, (args, kwargs)), every(torch.device, (args, kwargs))
    from_card = any(isinstance(tensor, OnCard) for tensor in tensors)
    to_card = devices[0].type == "cuda" if devices else from_card
    if not (from_card or to_card):
        return op(*args, **kwargs)
    if _is_composite(op):  # In inference mode, torch does not decompose these for us.
        with CardMode():
            return op._op_dk(COMPOSITE, *args, **kwargs)
    raw, named = unwrap((args, kwargs))
    if devices:
        named = named | {"device": CPU, "pin_memory": None}
    if op is aten._to_copy.default and from_card != to_card:
        later = named.pop("non_blocking", False)
        return _upload(op, raw, named, later) if to_card else _download(op, raw, named, later)
    if op is aten.copy_.default and isinstance(args[0], OnCard) != isinstance(args[1], OnCard):
        if isinstance(args[0], OnCard):
            _read_from_host(args[1], later=len(args) > 2 and args[2])
        else:
            card.wait("a copy to the host")
    elif from_card:
        _check_devices(op, args, tensors)
    _check_operation(op, args, kwargs)
    if op.is_view:  # A view is an inference tensor exactly if its base is.
        with torch.inference_mode(args[0].is_inference()):
            return each(torch.Tensor, OnCard, op(*raw, **named))
    result = _run(op, raw, named)
    if op._schema.is_mutable:
        return kwargs.get("out", args[0])
    return each(torch.Tensor, OnCard, result) if to_card else result


@cache
def _is_composite(op):
    has_parts = op.has_kernel_for_dispatch_key(COMPOSITE)
    return has_parts and op.overloadpacket not in ONE_KERNEL_ON_A_CARD


def _upload(op, args, kwargs, later):
    _read_from_host(args[0], later)
    return OnCard(_run(op, args, kwargs))


def _read_from_host(source, later):
    card.refuse_in_capture("a copy from the host")
    if later and source.untyped_storage() in card.pinned:
        sent = source.clone()

        def land():
            if not torch.allclose(source, sent, 0, 0, equal_nan=True):
                raise CardError("pinned memory was changed before its copy ran")

        card.begin_copy(land)
    elif source.numel():
        card.wait("a copy from pageable memory")


def _download(op, args, kwargs, later):
    card.refuse_in_capture("a copy to the host")
    if args[0].is_meta:
        args = (_fresh(args[0], with_values=True),)
    result = op(*args, **kwargs)
    if later:
        values = result.clone()
        poison(result)
        card.begin_copy(lambda: result.copy_(values))
    else:
        card.wait("a copy to the host")
    return result


def _check_devices(op, args, tensors):
    if op.overloadpacket in INDEXING:
        indices = [index for index in args[1] if index is not None]
        if not isinstance(args[0], OnCard):
            raise CardError(f"{op}: indices should be on cpu or on the indexed tensor's device")
        if any(index.dtype == torch.bool or not isinstance(index, OnCard) for index in indices):
            card.wait("indexing by a mask or a host tensor")
        tensors = [t for t in tensors if not any(t is index for index in indices)]
    if any(not isinstance(tensor, OnCard) and tensor.dim() for tensor in tensors):
        raise CardError(f"{op}: expected all tensors to be on the same device")


def _check_operation(op, args, kwargs):
    if torch.Tag.inplace_view in op.tags:
        raise NotImplementedError(f"{op} would change only the inner tensor's shape")
    if op.overloadpacket in READ_BY_THE_HOST or op is aten.repeat_interleave.Tensor:
        card.wait(str(op))
    if op.overloadpacket is aten._scaled_mm_v2:
        if card.spec.capability < (8, 9):
            raise CardError(f"the {card.name} has no FP8 product")
        if (args[0].shape[1] | args[1].shape[1]) % 16:
            raise CardError("an FP8 product needs sizes that are multiples of 16")
        bias = _by_name(op, args, kwargs)["bias"]
        if bias is not None and bias.dtype != torch.bfloat16:
            raise CardError("Bias must be BFloat16 to compute BFloat16 output")


def _by_name(op, args, kwargs):
    names = (argument.name for argument in op._schema.arguments)
    return dict(zip(names, args, strict=False)) | kwargs


def _run(op, args, kwargs):
    """Run an operation now, or during a graph's capture, record it for each replay."""
    if card.graph and op._schema.is_mutable:
        result = args[0]
        card.graph.record(lambda args, kwargs: op(*args, **kwargs), args, kwargs)
    else:
        result = _compute(op, args, kwargs) if card.computes else _pretend(op, args, kwargs)
        if card.graph and op is not aten._unsafe_view.default:
            _record_with_results(op, args, kwargs, every(torch.Tensor, result))
    launches = op.overloadpacket not in UNINITIALISED and op is not aten._unsafe_view.default
    if launches and (card.graph or card.launches is not None):
        arguments = _by_name(op, args, kwargs) | {"result": result}
        card.note(Launch(op.overloadpacket.__name__, shapes_of(arguments)))
    return result


def _record_with_results(op, args, kwargs, results):
    def run(args, kwargs):
        for old, new in zip(results, every(torch.Tensor, _compute(op, args, kwargs)), strict=True):
            old.copy_(new)

    card.graph.record(run, args, kwargs)
    for result in results:
        card.graph.keep(result)


def _compute(op, args, kwargs):
    if op is aten.mm.dtype:  # Only CUDA has it.
        return args[0].to(args[2]) @ args[1].to(args[2])
    result = op(*args, **kwargs)
    if op.overloadpacket in UNINITIALISED:
        poison(result)
    return result


def _pretend(op, args, kwargs):
    """Return an operation's result when the GPU does not compute.

    Large tensors have only shapes. A small result that is uninitialised, or made from a large
    tensor, is filled with noise or zeros.
    """
    makes_memory = "device" in kwargs or op.overloadpacket in UNINITIALISED
    has_values = not any(tensor.is_meta for tensor in every(torch.Tensor, (args, kwargs)))
    if has_values and not makes_memory:
        return _compute(op, args, kwargs)
    if op._schema.is_mutable:
        return args[0]
    shapes = _result_shapes(op, args, kwargs)
    if has_values and op.overloadpacket not in UNINITIALISED and not _is_large(shapes):
        return op(*args, **kwargs)
    return each(torch.Tensor, lambda like: _fresh(like, with_values=not _is_large(like)), shapes)


def _result_shapes(op, args, kwargs, known={}):  # noqa: B006  It is a cache.
    key = op, repr(each(torch.Tensor, lambda t: (t.shape, t.dtype), (args, kwargs)))
    if key not in known:
        args, kwargs = each(torch.Tensor, lambda tensor: tensor.to(META), (args, kwargs))
        known[key] = _compute(op, args, kwargs | ({"device": META} if "device" in kwargs else {}))
    return known[key]


def _is_large(tensor):
    return tensor.nbytes > LARGEST_WITH_VALUES and tensor.dtype != torch.int64


def _fresh(like, with_values):
    if not with_values:
        return torch.empty(like.shape, dtype=like.dtype, device=META)
    if like.is_floating_point():
        return torch.randn(like.shape).to(like.dtype)
    return torch.full(like.shape, like.dtype == torch.bool, dtype=like.dtype)
