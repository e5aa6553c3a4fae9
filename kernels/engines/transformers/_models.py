"""Finds a function or class in a model's own file."""

from typing import Any

from . import TRANSFORMERS


def of_model(model: str, name: str) -> Any:
    return TRANSFORMERS.find(f"models.{model}.modeling_{model}:{name}")
