"""NumPy arrays and scalars, as raw bytes. NumPy is imported only when one is used."""

import sys
from dataclasses import dataclass, field
from typing import IO, TYPE_CHECKING, Any, TypeIs

from django_ray.exceptions import InvalidValue, PayloadCorrupt
from django_ray.values.registry import ValueType, add_type

if TYPE_CHECKING:
    from numpy.typing import NDArray


@dataclass(slots=True)
class ArrayBytes:
    """The content of an encoded array, which the codec stores in base64."""

    content: bytes | bytearray = field(repr=False)


def is_array(value: object) -> TypeIs[NDArray[Any]]:
    """Return whether `value` is a NumPy array, without importing NumPy."""
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def describe_dtype(array: NDArray[Any]) -> Any:
    """Return the dtype of `array` as a .npy header describes it.

    Raises InvalidValue if its dtype, shape and bytes would not restore the array.
    """
    import numpy
    from numpy.lib.format import descr_to_dtype, dtype_to_descr

    if type(array) not in (numpy.ndarray, numpy.memmap):
        raise InvalidValue("whose subclass would be lost. Pass numpy.asarray(value).")
    dtype = array.dtype
    if dtype.hasobject or descr_to_dtype(description := dtype_to_descr(dtype)) != dtype:
        raise InvalidValue(
            f"with the unsupported dtype {dtype}. Pass value.tolist(), or convert it with "
            "value.astype()."
        )
    return description


def write_array(array: NDArray[Any], file: Any) -> None:
    """Write `array` to `file` in the .npy format, copying 16 MiB at a time."""
    from numpy.lib import format as npy

    npy.write_array(file, array, version=(2, 0), allow_pickle=False)


def map_array(file: IO[bytes]) -> NDArray[Any]:
    """Return a read-only memory map of the array that `write_array` wrote to `file`."""
    import numpy
    from numpy.lib import format as npy

    # `numpy.load` maps only a file that has a name.
    npy.read_magic(file)
    shape, is_fortran_order, dtype = npy.read_array_header_2_0(file)
    if dtype.hasobject:
        raise PayloadCorrupt(f"The stored array has the unsupported dtype {dtype}.")
    return numpy.memmap(file, dtype, "r", file.tell(), shape, "F" if is_fortran_order else "C")


def _encode_array(value: Any) -> dict[str, Any]:
    import numpy

    array = numpy.asanyarray(value)
    return {
        "dtype": describe_dtype(array),
        "shape": list(array.shape),
        "bytes": ArrayBytes(array.tobytes()),
    }


def _decode_array(data: dict[str, Any]) -> NDArray[Any]:
    import numpy
    from numpy.lib.format import descr_to_dtype

    # `frombuffer` rejects a dtype that holds pointers.
    array: NDArray[Any] = numpy.frombuffer(data["bytes"].content, descr_to_dtype(data["dtype"]))
    return array.reshape(data["shape"])


add_type(ValueType("ndarray", "numpy.ndarray", _encode_array, _decode_array))
add_type(
    ValueType("numpy_scalar", "numpy.generic", _encode_array, lambda data: _decode_array(data)[()])
)
