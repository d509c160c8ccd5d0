"""Running one program of a kernel's IR with NumPy. A pointer is an address, and a bfloat16 is a rounded float32."""

import contextvars
import ctypes
import operator
import re

import numpy as np

from cuda_stand_in import driver

ILLEGAL_ADDRESS, ASSERT, MISALIGNED = 700, 710, 716
_DTYPES = {
    **{"i1": np.bool_, "i8": np.int8, "i16": np.int16, "i32": np.int32, "i64": np.int64},
    **{"f16": np.float16, "bf16": np.float32, "f32": np.float32, "f64": np.float64},
}
# The ranges of addresses that the running kernel was given, where they are known. Otherwise any allocation will do.
storages = contextvars.ContextVar("storages", default=())


class DeviceFault(Exception):
    """Its first argument is CUDA's code for the error."""


def dtype_of(kind):
    return np.dtype(np.int64 if kind.is_pointer else _DTYPES[kind.element])


def _as(value, kind):
    value = np.asarray(value).astype(dtype_of(kind), copy=False)
    return _from_memory(_to_memory(value, "bf16"), "bf16") if kind.element == "bf16" and not kind.is_pointer else value


def _in_memory(element):
    return np.dtype(np.uint16 if element == "bf16" else _DTYPES[element])


def _to_memory(value, element):
    if element != "bf16":
        return value
    bits = value.view(np.uint32)
    return np.where(np.isnan(value), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def _from_memory(value, element):
    return np.asarray(value.astype(np.uint32) << 16).view(np.float32) if element == "bf16" else value


def _unsigned(value):
    return value.view(f"u{value.itemsize}")


def _memory(addresses, element):
    """An array over the allocation that holds all the addresses, and their places in it."""
    dtype = _in_memory(element)
    if not addresses.size:
        return np.empty(0, dtype), addresses
    block = driver.block_at(low := int(addresses.min()))
    is_reachable = block is not None and block.device in (driver.HOST, driver.current_device())
    if not is_reachable or (high := int(addresses.max()) + dtype.itemsize) > block.start + block.bytes:
        raise DeviceFault(ILLEGAL_ADDRESS)
    if storages.get() and not any(low in each and high - 1 in each for each in storages.get()):
        raise DeviceFault(ILLEGAL_ADDRESS)
    places, rest = np.divmod(addresses - low, dtype.itemsize)
    if low % dtype.itemsize or rest.any():
        raise DeviceFault(MISALIGNED)
    return np.frombuffer((ctypes.c_char * (high - low)).from_address(low), dtype), places


def _pointee(op):
    return re.search(r"!tt\.ptr<(\w+)>", op.text)[1]


def _load(op, addresses, mask=True, other=0):
    element, mask = _pointee(op), np.broadcast_to(mask, addresses.shape)
    memory, places = _memory(addresses[mask], element)
    result = np.full(addresses.shape, other, _DTYPES[element])
    result[mask] = _from_memory(memory[places], element)
    return result


def _store(op, addresses, values, mask=True):
    mask = np.broadcast_to(mask, addresses.shape)
    memory, places = _memory(addresses[mask], _pointee(op))
    memory[places] = _to_memory(values[mask], _pointee(op))


def _atomic(op, addresses, values, mask=True):
    combine = {"add": np.add, "fadd": np.add, "max": np.maximum, "min": np.minimum}[op.text.split(",")[0].strip()]
    before = np.zeros_like(values)
    for at in map(tuple, np.argwhere(np.broadcast_to(mask, addresses.shape))):
        before[at] = _load(op, address := np.asarray(addresses[at]))
        _store(op, address, _as(combine(before[at], values[at]), op.type))
    return before


def _compare_and_swap(op, addresses, expected, values):
    before = _load(op, addresses)
    _store(op, addresses, values, before == expected)
    return before


def _constant(op):
    text = op.text.split(" : ")[0].strip().removeprefix("dense<").removesuffix(">")
    if text in ("true", "false"):
        return np.full(op.type.shape, text == "true")
    if text.startswith("0x"):  # the bits of a float
        stored = _in_memory(op.type.element)
        value = _from_memory(np.array(int(text, 16), f"u{stored.itemsize}").view(stored), op.type.element)
    else:
        value = int(text) if op.type.element.startswith("i") else float(text)
    return np.broadcast_to(_as(value, op.type), op.type.shape)


def _compare(op, left, right):
    predicate = op.text.split(",")[0].strip()
    compare = getattr(operator, predicate[-2:], None)
    if op.name == "arith.cmpi":
        return compare(_unsigned(left), _unsigned(right)) if predicate[0] == "u" else compare(left, right)
    is_unordered = np.isnan(left) | np.isnan(right)
    if compare is None:
        return is_unordered == (predicate == "uno")
    return np.where(is_unordered, predicate[0] == "u", compare(left, right))


def _bitcast(op, value):
    if op.type.is_pointer:
        return value
    stored = _to_memory(value, re.search(r"bf16|$", op.text.split("->")[0])[0])
    return _from_memory(stored.view(_in_memory(op.type.element)), op.type.element)


def _assert(op, condition):
    if not condition.all():
        raise DeviceFault(ASSERT)


def _high_product(left, right):
    wide = np.asarray(_unsigned(left).astype(object) * _unsigned(right).astype(object) >> 8 * left.itemsize)
    return wide.astype(f"u{left.itemsize}")


def _by_torch(name, *operands):
    import torch

    with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
        return getattr(torch, name)(*(torch.from_numpy(each.copy()) for each in operands)).numpy()


def _libdevice(op, *operands):
    name = re.sub(r"^__nv_(fast_)?", "", op.attribute("symbol"))
    name = name.removesuffix("f") if operands[0].dtype == np.float32 else name
    renamed = {"nearbyint": "round", "rint": "round", "llrint": "round", "powi": "pow", "fabs": "abs"}
    renamed |= {"finite": "isfinite", "isfinited": "isfinite", "isinfd": "isinf", "isnand": "isnan"}
    return _by_torch(renamed.get(name, name), *operands)


def _on_unsigned(function):
    return lambda *operands: function(*map(_unsigned, operands))


def _same(value):
    return value


# Functions of the operands alone, whose result is then given the op's type.
_ELEMENTWISE = {
    **{f"arith.{name}{kind}": getattr(operator, name) for name in ("add", "sub", "mul") for kind in "if"},
    **{f"arith.{name}i": getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor")},
    **{f"arith.{name}": _same for name in ("extf", "truncf", "sitofp", "fptosi", "fptoui", "trunci")},
    **{f"arith.{name}": _unsigned for name in ("extui", "uitofp")},
    **{f"math.{name}": getattr(np, name) for name in ("exp", "exp2", "log", "log2", "sin", "cos", "sqrt")},
    **{"math.floor": np.floor, "math.ceil": np.ceil, "math.absf": np.abs, "math.absi": np.abs},
    **{"arith.divf": np.divide, "tt.precise_divf": np.divide, "tt.precise_sqrt": np.sqrt, "arith.negf": np.negative},
    **{"arith.maxnumf": np.fmax, "arith.minnumf": np.fmin, "arith.maximumf": np.maximum, "arith.minimumf": np.minimum},
    **{"arith.maxsi": np.maximum, "arith.minsi": np.minimum, "arith.remsi": np.fmod, "arith.remf": np.fmod},
    **{"arith.shli": np.left_shift, "arith.shrsi": np.right_shift, "arith.shrui": _on_unsigned(np.right_shift)},
    **{"arith.divui": _on_unsigned(np.floor_divide), "arith.remui": _on_unsigned(np.remainder)},
    **{"arith.maxui": _on_unsigned(np.maximum), "arith.minui": _on_unsigned(np.minimum)},
    **{"arith.select": np.where, "tt.mulhiui": _high_product, "tt.fp_to_fp": _same, "tt.clampf": np.clip},
    "arith.extsi": lambda value: -value.astype(np.int8) if value.dtype == bool else value,
    "arith.divsi": lambda left, right: (left - np.fmod(left, right)) // right,
    "math.rsqrt": lambda value: 1 / np.sqrt(value),
    "math.erf": lambda value: _by_torch("erf", value),
    "math.fma": lambda left, right, added: left.astype(np.float64) * right + added,
    "tt.dot": lambda left, right, added: left.astype(added.dtype) @ right.astype(added.dtype) + added,
    "tt.join": lambda *halves: np.stack(halves, -1),
}
# Functions of the op and its operands.
_OTHERS = {
    **dict.fromkeys(("tt.splat", "tt.broadcast"), lambda op, value: np.broadcast_to(value, op.type.shape)),
    **dict.fromkeys(("tt.expand_dims", "tt.reshape"), lambda op, value: value.reshape(op.type.shape)),
    **dict.fromkeys(("gpu.barrier", "ttg.barrier", "llvm.intr.assume", "tt.return"), lambda op, *operands: None),
    **{"arith.constant": _constant, "arith.cmpi": _compare, "arith.cmpf": _compare, "tt.bitcast": _bitcast},
    **{"tt.load": _load, "tt.store": _store, "tt.atomic_rmw": _atomic, "tt.assert": _assert},
    "tt.atomic_cas": _compare_and_swap,
    "ub.poison": lambda op: np.zeros(op.type.shape, dtype_of(op.type)),
    "tt.make_range": lambda op: np.arange(int(op.attribute("start")), int(op.attribute("end")), dtype=np.int32),
    "tt.addptr": lambda op, base, offsets: base + offsets.astype(np.int64) * _in_memory(_pointee(op)).itemsize,
    "tt.trans": lambda op, value: value.transpose(*map(int, re.search(r"i32: ([\d, ]+)>", op.text)[1].split(","))),
    "tt.extern_elementwise": lambda op, *operands: _as(_libdevice(op, *operands), op.type),
}


class Program:
    """One block of a launch."""

    def __init__(self, arguments, position, grid):
        self.values, self.position, self.grid = dict(arguments), position, grid

    def run(self, region, arguments=()):
        """Returns what the region yields."""
        self.values.update(zip(region.arguments, arguments, strict=False))
        for op in region.ops:
            if op.name == "scf.for":
                results = self._loop(op)
            else:
                operands = [self.values[name] for name in op.operands]
                if op.name in ("scf.yield", "tt.reduce.return", "tt.scan.return"):
                    return operands
                results = self._with_regions(op, operands) if op.regions else [self._plain(op, operands)]
            self.values.update(zip(op.results, map(np.asarray, results), strict=False))
        return []

    def _plain(self, op, operands):
        if op.name in _ELEMENTWISE:
            return _as(_ELEMENTWISE[op.name](*operands), op.type)
        if op.name in ("tt.get_program_id", "tt.get_num_programs"):
            source = self.position if op.name == "tt.get_program_id" else self.grid
            return np.int32(source["xyz".index(op.text.split()[0])])
        return _OTHERS[op.name](op, *operands)

    def _loop(self, op):
        index, *bounds = op.operands[:4]
        names, carried = op.operands[4::2], [self.values[name] for name in op.operands[5::2]]
        for step in range(*(int(self.values[name]) for name in bounds)):
            self.values.update(
                zip([index, *names], [np.array(step, self.values[bounds[0]].dtype), *carried], strict=True)
            )
            carried = self.run(op.regions[0])
        return carried

    def _with_regions(self, op, operands):
        if op.name == "scf.if":
            taken = op.regions[0:1] if operands[0] else op.regions[1:2]
            return self.run(taken[0]) if taken else []
        combine, axis = {"tt.reduce": self._reduce, "tt.scan": self._scan}[op.name], int(op.attribute("axis"))
        return combine(op, [np.moveaxis(each, axis, 0) for each in operands], axis)

    def _reduce(self, op, values, axis):
        while len(values[0]) > 1:  # each length is a power of two
            values = self.run(op.regions[0], [each[half::2] for half in (0, 1) for each in values])
        return [each[0] for each in values]

    def _scan(self, op, values, axis):
        direction, distance = -1 if op.attribute("reverse") == "true" else 1, 1
        values = [each[::direction] for each in values]
        while distance < len(values[0]):
            later = self.run(op.regions[0], [v[:-distance] for v in values] + [v[distance:] for v in values])
            values = [np.concatenate([old[:distance], new]) for old, new in zip(values, later, strict=True)]
            distance *= 2
        return [np.moveaxis(each[::direction], 0, axis) for each in values]
