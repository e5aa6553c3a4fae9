"""Finds a function or class in a model's own file."""

from importlib.util import find_spec
from typing import Any

from . import TRANSFORMERS


def of_model(model: str, name: str) -> Any:
    return TRANSFORMERS.find(f"models.{model}.modeling_{model}:{name}")


def has_model(model: str) -> bool:
    return find_spec(f"transformers.models.{model}") is not None
