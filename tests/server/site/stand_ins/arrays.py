"""Between Paddle's CPU tensors and NumPy."""

import ctypes

import ml_dtypes
import numpy as np
import paddle


def view(tensor):
    """The tensor's own memory, so that writing to the result changes the tensor."""
    name = str(tensor.dtype).removeprefix("paddle.")
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    if 0 in tensor.shape:
        return np.empty(tensor.shape, dtype)
    strides = [stride * dtype.itemsize for stride in tensor.strides]
    size = dtype.itemsize + sum(
        (n - 1) * stride for n, stride in zip(tensor.shape, strides, strict=True)
    )
    memory = (ctypes.c_char * size).from_address(tensor.data_ptr())
    memory.owner = tensor
    return np.ndarray(tensor.shape, dtype, memory, strides=strides)


def flat(*tensors):
    return [view(tensor).reshape(-1) for tensor in tensors]


def floats(tensor):
    return view(tensor).astype(np.float32, order="C")


def tensor_of(array, dtype):
    result = paddle.empty(array.shape, dtype)
    view(result)[...] = array
    return result


def rms_norm(x, weight, epsilon):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + epsilon) * floats(weight)


def to_fp8(x):
    """The codes, and a scale for each row."""
    scales = np.maximum(np.abs(x).max(-1), 1e-10) / 448
    return (x / scales[..., None]).astype(ml_dtypes.float8_e4m3fn), scales
