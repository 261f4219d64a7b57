"""Where compiled kernels are kept."""

from pathlib import Path

from quantscope.core.cache import Cache

__all__ = ["Cache", "cache_folder"]


def cache_folder() -> Path:
    return Cache.named("kernels").folder
