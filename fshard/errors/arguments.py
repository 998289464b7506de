"""Names the argument of the wrong kind behind a public function's failure, by reading its annotations.

The function runs first. So whatever it can work with is accepted, be it a NumPy integer or an object that
only behaves like an optimizer, and a call that succeeds pays for no check.
"""

import dataclasses
import functools
import inspect
import math
import numbers
import operator
import os
import re
import reprlib
import types
import typing
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Literal, TypeVar, cast, get_args, get_origin

import optree
import torch

from fshard.errors import ArgumentError, FshardError

F = TypeVar("F", bound=Callable[..., Any])

_SYMPTOMS = (FshardError, TypeError, ValueError, AttributeError, LookupError, RuntimeError)
_UNIONS = (typing.Union, types.UnionType)
_WORDS = {
    bool: "True or False",
    int: "an integer",
    float: "a number",
    str: "a string",
    type: "a class",
    types.NoneType: "None",
}


def checks_arguments(*kept: str) -> Callable[[F], F]:
    """Makes a function, or a class's constructor and public methods, blame an argument that doesn't fit.

    Args:
        kept: The arguments that it only stores. Their failure would come later, so they are always checked.
            With a `?` after its name, one that may go unused may also be None.

    >>> @checks_arguments()
    ... def halve(x: float) -> float:
    ...     return x / 2
    >>> halve("1")
    Traceback (most recent call last):
    fshard.errors.ArgumentError: halve's x must be a number, but it is the str '1'.
    """

    def decorate(target: F) -> F:
        if not isinstance(target, type):
            return cast(F, _wrap(target, kept))
        for name, member in list(vars(target).items()):
            if isinstance(member, staticmethod) and not name.startswith("_"):
                setattr(target, name, staticmethod(_wrap(member.__func__, ())))
            elif inspect.isfunction(member) and (name in ("__init__", "__call__") or name[0] != "_"):
                setattr(target, name, _wrap(member, kept if name == "__init__" else ()))
        return target

    return decorate


def _wrap(fn: Callable[..., Any], kept: Collection[str]) -> Callable[..., Any]:
    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            result = fn(*args, **kwargs)
        except _SYMPTOMS as error:
            if (blame := _blame(fn, args, kwargs, error)) is None:
                raise
            raise blame from None
        if kept and (misfit := _misfit(fn, args, kwargs, exact=False, among=kept)):
            raise _error(misfit[1])
        return result

    return call


def _blame(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], error: Exception
) -> ArgumentError | None:
    """Returns the error to raise in place of this one, if any. One of fshard's own only gains the name."""
    try:
        given = inspect.signature(fn).bind(*args, **kwargs).arguments
    except TypeError as mismatch:
        return ArgumentError(f"The arguments don't fit {_name(fn)}: {mismatch}.")
    if sparse := next((name for name, value in given.items() if _holds_sparse(value)), None):
        message = f"{_name(fn)}'s {sparse} holds a sparse or nested tensor. Convert it to a dense one."
        return None if isinstance(error, FshardError) else ArgumentError(message)
    misfit = _misfit(fn, args, kwargs, exact=False) or _misfit(fn, args, kwargs, exact=True)
    if misfit is None:
        return None
    name, message = misfit
    if not isinstance(error, FshardError) or vars(error).get("misfit"):
        return _error(message)
    if not re.search(rf"\b{name}\b", str(error)):
        error.args = (f"{message} {error}",)
    return None


def _holds_sparse(tree: Any) -> bool:
    tensors = (leaf for leaf in optree.tree_leaves(tree) if isinstance(leaf, torch.Tensor))
    return any(x.is_nested or x.layout != torch.strided for x in tensors)


def _error(message: str) -> ArgumentError:
    error = ArgumentError(message)
    vars(error)["misfit"] = True  # a function further out may say it again, in its own terms
    return error


@functools.lru_cache(maxsize=256)
def _annotations(fn: Callable[..., Any]) -> tuple[inspect.Signature, dict[str, Any]]:
    return inspect.signature(fn), typing.get_type_hints(fn)


def _misfit(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    exact: bool,
    among: Collection[str] | None = None,
) -> tuple[str, str] | None:
    """Returns the name of the first argument that doesn't fit its annotation, and a sentence that says so."""
    signature, hints = _annotations(fn)
    for name, given in signature.bind(*args, **kwargs).arguments.items():
        wanted = among is None or name in among or (f"{name}?" in among and given is not None)
        if name not in hints or not wanted:
            continue
        kind = signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            values = {f"{name}[{position}]": value for position, value in enumerate(given)}
        else:
            values = given if kind is inspect.Parameter.VAR_KEYWORD else {name: given}
        for label, value in values.items():
            if not _fits(value, hints[name], exact):
                sentence = (
                    f"{_name(fn)}'s {label} must be {_describe(hints[name])}, but it is {_show(value)}."
                )
                return label.partition("[")[0], sentence
    return None


def _fits(value: object, hint: Any, exact: bool) -> bool:
    """Returns whether the value may serve as `hint`.

    Unless `exact`, it says no only of what could never work: any number or array may serve as an integer.
    """
    origin, parts = get_origin(hint) or hint, get_args(hint)
    if isinstance(hint, TypeVar):
        return hint.__bound__ is None or _fits(value, hint.__bound__, exact)
    if origin in _UNIONS:
        return any(_fits(value, part, exact) for part in parts)
    if origin is Literal:
        return any(isinstance(value, type(part)) and value == part for part in parts)
    if origin in (Any, object) or not isinstance(origin, type):
        return True
    if (origin is bool or (exact and origin in (int, float))) and math.prod(_shape(value)) != 1:
        return False
    if origin is bool:
        return True
    if origin is int and exact:
        return _is_index(value)
    if origin in (int, float):
        return isinstance(value, numbers.Number) or hasattr(type(value), "__float__")
    if _is_function(origin):
        return callable(value)
    if parts and issubclass(origin, Mapping):
        return isinstance(value, Mapping) and all(
            _fits(key, parts[0], exact) and _fits(item, parts[1], exact) for key, item in value.items()
        )
    if parts and issubclass(origin, Iterable):
        return _items_fit(value, origin, parts, exact)
    if attributes := _attributes(origin):
        return all(hasattr(value, name) for name in attributes)
    return isinstance(value, origin)


def _items_fit(value: object, origin: type, parts: tuple[Any, ...], exact: bool) -> bool:
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        return False
    if hasattr(value, "shape") and not (exact and _shape(value)):
        return bool(_shape(value))
    if not isinstance(value, Collection):  # reading it would use it up
        return True
    if isinstance(value, Mapping) and _items_fit(list(value.items()), origin, parts, exact):
        return True
    hints = parts if _has_length(origin, parts) else parts[:1] * len(value)
    return len(hints) == len(value) and all(_fits(x, of, exact) for x, of in zip(value, hints, strict=True))


def _is_index(value: Any) -> bool:
    try:
        operator.index(value)
    except (TypeError, RuntimeError):
        return False
    return True


def _shape(value: object) -> tuple[int, ...]:
    shape = getattr(value, "shape", ())
    return shape if isinstance(shape, tuple) else ()


def _has_length(origin: type, parts: tuple[Any, ...]) -> bool:
    return origin is tuple and parts[-1] is not ...


def _is_protocol(kind: type) -> bool:
    return cast(type, typing.Protocol) in kind.__bases__


def _is_function(kind: type) -> bool:
    return kind is cast(type, Callable) or (_is_protocol(kind) and "__call__" in vars(kind))


def _attributes(kind: type) -> list[str]:
    """Returns what an object needs in order to stand in for a record or a protocol."""
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    if _is_protocol(kind):
        return [name for name in vars(kind) if not name.startswith("_")]
    return list(getattr(kind, "_fields", ()))


def _describe(hint: Any) -> str:
    origin, parts = get_origin(hint) or hint, get_args(hint)
    if isinstance(hint, TypeVar):
        return _describe(hint.__bound__ or Any)
    if origin in _UNIONS:
        return " or ".join(dict.fromkeys(map(_describe, parts)))
    if origin is Literal:
        return " or ".join(map(repr, parts))
    if origin in (Any, object) or not isinstance(origin, type):
        return "anything"
    if origin is os.PathLike:
        return "a path"
    if _is_function(origin):
        return "a function"
    if _is_protocol(origin):
        return f"an object with {', '.join(f'.{name}' for name in _attributes(origin))}"
    if parts and issubclass(origin, Mapping):
        return f"a dict from {_describe(parts[0])} to {_describe(parts[1])}"
    if parts and _has_length(origin, parts):
        return f"a tuple ({', '.join(map(_describe, parts))})"
    if parts and issubclass(origin, Iterable):
        each = _describe(parts[0])
        return "a sequence" if each == "anything" else f"a sequence (each item {each})"
    return _WORDS.get(origin) or f"{'an' if origin.__name__[0] in 'AEIOU' else 'a'} {origin.__name__}"


def _name(fn: Callable[..., Any]) -> str:
    name = fn.__qualname__.rpartition("<locals>.")[2]
    return name.removesuffix(".__init__").removesuffix(".__call__")


def _show(value: object) -> str:
    """Spells a value briefly. The repr of anything but a plain one may be long, or may communicate."""
    kind = type(value).__name__
    if value is None:
        return "None"
    if isinstance(value, type):
        return f"the class {value.__name__}"
    if inspect.isfunction(value):
        return f"the function {value.__name__}"
    if shape := _shape(value):
        return f"of type {kind} and shape {tuple(shape)}"
    items = value if isinstance(value, list | tuple) else [value]
    if all(isinstance(item, str | bytes | numbers.Number | None) for item in items):
        return f"the {kind} {reprlib.repr(value)}"
    return f"of type {kind}"
