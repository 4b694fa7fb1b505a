"""Reading and altering checkpoints, with none of the package's code."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import ml_dtypes
import numpy as np

CHECKPOINTS = Path(__file__).parents[1] / "data/checkpoints"
# Their blocks also run Paddle's own operators, and layers/test_composed.py has their tests.
COMPOSED = ("deepseek_v2_modelopt", "gemma4_modelopt")
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
DTYPES = {
    "BOOL": np.bool_,
    "U16": np.uint16,
    "F64": np.float64,
    "U8": np.uint8,
    "I8": np.int8,
    "I32": np.int32,
    "I64": np.int64,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "BF16": ml_dtypes.bfloat16,
    "F16": np.float16,
    "F32": np.float32,
}
DTYPE_NAMES = {np.dtype(dtype): name for name, dtype in DTYPES.items()}


def copy_of(name, parent):
    return shutil.copytree(CHECKPOINTS / name, parent / "copy")


def expected_of(name):
    """The last MoE layer's number, and its expected values with the input `x`."""
    arrays = np.load(CHECKPOINTS / name / "expected.npz")
    layer = max(int(key[5:-4]) for key in arrays if key.endswith(".out"))
    return layer, {key.removeprefix(f"layer{layer}."): arrays[key] for key in arrays}


def edit(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def read_tensors(path):
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    return {
        name: np.frombuffer(data[start:][slice(*entry["data_offsets"])], DTYPES[entry["dtype"]])
        .reshape(entry["shape"])
        .copy()
        for name, entry in json.loads(data[8:start]).items()
        if name != "__metadata__"
    }


def all_tensors(folder):
    return {n: t for path in folder.glob("*.safetensors") for n, t in read_tensors(path).items()}


def write_tensors(path, tensors):
    """In the given order and with no padding, so most are unaligned."""
    header, data = {}, bytearray()
    for name, array in tensors.items():
        offsets = [len(data), len(data) + array.nbytes]
        header[name] = {
            "dtype": DTYPE_NAMES[array.dtype],
            "shape": array.shape,
            "data_offsets": offsets,
        }
        data += array.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


@contextmanager
def altered(folder):
    """The tensors of an unsharded checkpoint, which are written back."""
    tensors = read_tensors(folder / WEIGHTS)
    yield tensors
    write_tensors(folder / WEIGHTS, tensors)


def reshard(folder, count):
    """Deals the tensors out like cards, so that an expert's are in different files."""
    tensors = read_tensors(folder / WEIGHTS)
    (folder / WEIGHTS).unlink()
    file_of = {name: f"part{i % count}.safetensors" for i, name in enumerate(sorted(tensors))}
    for file in set(file_of.values()):
        write_tensors(folder / file, {n: t for n, t in tensors.items() if file_of[n] == file})
    (folder / INDEX).write_text(json.dumps({"weight_map": file_of}))
