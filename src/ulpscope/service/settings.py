"""What the operator may set, through environment variables."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass

from ulpscope.errors import InputError

DEFAULT_LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_OFF = ("off", "0", "false", "no", "none")


@dataclass(frozen=True)
class Settings:
    device: str = "auto"
    recording: str | None = None
    max_work: float = 5e10  # multiply-adds in one experiment
    max_seconds: float = 600.0  # on the worker, for one run
    gpu_memory: float = 1.0  # this process's share
    # For visitors' own prompts: a name on Hugging Face, or a folder. None allows no live run.
    language_model: str | None = DEFAULT_LANGUAGE_MODEL
    models: str | None = None  # the Python file that the page "Your model" shows
    talk: str | None = None  # the TOML file that the Tour page shows
    model_memory: float = 4.0  # gigabytes, for the models that it has built and their results


def read_settings(variables: Mapping[str, str] = os.environ) -> Settings:
    """An empty variable counts as unset."""

    def positive(name: str, default: float, most: float = math.inf) -> float:
        text = variables.get(name, "").strip()
        try:
            number = float(text) if text else default
        except ValueError:
            number = math.nan
        if not 0 < number <= most:
            bound = "" if most == math.inf else f" and at most {most:g}"
            raise InputError(f"{name} must be a number above 0{bound}, not {text[:40]!r}")
        return number

    model = variables.get("ULPSCOPE_LANGUAGE_MODEL", "").strip() or DEFAULT_LANGUAGE_MODEL
    return Settings(
        device=variables.get("ULPSCOPE_DEVICE", "").strip() or Settings.device,
        recording=variables.get("ULPSCOPE_RECORDING") or None,
        max_work=positive("ULPSCOPE_MAX_WORK", Settings.max_work),
        max_seconds=positive("ULPSCOPE_MAX_SECONDS", Settings.max_seconds),
        gpu_memory=positive("ULPSCOPE_GPU_MEMORY", Settings.gpu_memory, most=1),
        language_model=None if model.lower() in _OFF else model,
        models=variables.get("ULPSCOPE_MODELS") or None,
        talk=variables.get("ULPSCOPE_TALK") or None,
        model_memory=positive("ULPSCOPE_MODEL_MEMORY", Settings.model_memory),
    )
