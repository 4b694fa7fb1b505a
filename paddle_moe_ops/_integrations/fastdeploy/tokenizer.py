"""Lets transformers 4, which FastDeploy needs, load a tokenizer that transformers 5 saved."""

import importlib
from typing import Any

from paddle_moe_ops._integrations.fastdeploy.patching import Function, wrap
from paddle_moe_ops.checkpoint.folder import Folder

_SETTINGS = "tokenizer_config.json"
_GENERIC_CLASS = "TokenizersBackend"


def translate_transformers_5(path: str) -> None:
    """Only what transformers 4 would fail on is changed, so other tokenizers load as before."""
    folder = Folder(path)
    settings = folder.read_json(_SETTINGS) if folder.find(_SETTINGS) else {}
    has_list = isinstance(settings.get("extra_special_tokens"), list)
    if not has_list and settings.get("tokenizer_class") != _GENERIC_CLASS:
        return
    transformers = importlib.import_module("transformers")
    if transformers.__version__.startswith("4."):
        setattr(transformers, _GENERIC_CLASS, transformers.PreTrainedTokenizerFast)
        wrap(transformers.PreTrainedTokenizerBase, "__init__", _init)


def _init(original: Function, self: Any, **settings: Any) -> None:
    if isinstance(extra := settings.get("extra_special_tokens"), list):
        additional = list(settings.get("additional_special_tokens") or ())
        additional += [token for token in extra if token not in additional]
        settings["additional_special_tokens"] = additional
        settings["extra_special_tokens"] = settings.pop("model_specific_special_tokens", None) or {}
    original(self, **settings)
