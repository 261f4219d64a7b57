"""What the built-in device runners share. A vendor's is the class in its `runner` module."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from quantscope.config.document import Document
from quantscope.config.section import Section
from quantscope.core import InputError, install_advice

Options = TypeVar("Options", bound=Section)


def read_options(kind: type[Options], options: dict[str, Any]) -> Options:
    try:
        return Document.of(options).validate(kind)
    except InputError as error:
        raise InputError(f"in its `options`, {error}") from error


@contextmanager
def requiring(package: str, extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise InputError(f"it needs {package}. {install_advice(extra)}") from error
