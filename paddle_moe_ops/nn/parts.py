"""Every pickle of a layer from release 0.1.0 names this module, and gets an explanation."""

import pickle
from typing import NoReturn


def __getattr__(name: str) -> NoReturn:
    if name not in ("Experts", "Linear", "Router", "ZeroRouter"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    raise pickle.UnpicklingError(
        "this layer was pickled by paddle_moe_ops 0.1.0, in a private form that has changed: "
        "open it with that release, save its state_dict(), and load that here"
    )
