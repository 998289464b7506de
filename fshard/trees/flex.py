"""Takes a `BlockMask` apart, down to the variables that its `mask_mod` closes over.

A mask of documents is a new function for each batch, with the same code around new tensors. As leaves, those
tensors are split like the rest of the batch, and one trace serves all such masks.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from types import CellType, CodeType, FunctionType
from typing import Any

from torch import Tensor

from fshard.trees.opaque import holds_tensor

_DEEPEST = 16  # functions within functions, which a recursive one would exceed


@dataclass(frozen=True)
class _Code:
    """A function without its defaults and its closure."""

    code: CodeType
    module: int  # the id of its globals
    namespace: dict[str, Any] = field(compare=False, repr=False)


@dataclass(frozen=True)
class _Form:
    """How to rebuild an object from its parts. None stands for a part that is one of the mask's children."""

    maker: Any
    parts: tuple[tuple[Any, "_Form | None"], ...]


def flatten_mask(mask: object) -> tuple[list[Any], _Form, tuple[str, ...]]:
    """Returns the mask's children, all else that it takes to rebuild it, and the children's names."""
    children: dict[str, Any] = {}
    parts = tuple((name, _form_of(part, name, children, _DEEPEST)) for name, part in vars(mask).items())
    return list(children.values()), _Form(type(mask), parts), tuple(children)


def unflatten_mask(form: _Form, children: Iterable[Any]) -> object:
    mask: object = object.__new__(form.maker)
    vars(mask).update(_rebuilt_parts(form, iter(children)))
    return mask


def _form_of(item: Any, name: str, children: dict[str, Any], depth: int) -> _Form | None:
    """Returns the item's form, and adds what it is made from to `children`."""
    found = _taken_apart(item) if depth else None
    if found is None:
        children[name] = item
        return None
    maker, parts = found
    return _Form(maker, tuple((k, _form_of(x, f"{name}.{k}", children, depth - 1)) for k, x in parts.items()))


def _taken_apart(item: Any) -> tuple[Any, dict[Any, Any]] | None:
    if type(item) in (tuple, list):
        return type(item), dict(enumerate(item))
    if type(item) is dict:
        return (dict, item) if all(type(key) is str and "." not in key for key in item) else None
    if type(item) is partial:
        maker: Any = partial
        parts = {"func": item.func, "args": item.args, "keywords": item.keywords}
    elif type(item) is FunctionType and not vars(item):
        try:
            cells = [cell.cell_contents for cell in item.__closure__ or ()]
        except ValueError:  # a variable that was never set
            return None
        maker = _Code(item.__code__, id(item.__globals__), item.__globals__)
        parts = dict(zip(item.__code__.co_freevars, cells, strict=True))
        parts |= {"<defaults>": item.__defaults__ or (), "<keywords>": item.__kwdefaults__ or {}}
    else:
        return None
    # A function that holds a module, or itself, stays whole: the step then treats it as any that it is given.
    return None if any(part is item or _hides_tensors(part) for part in parts.values()) else (maker, parts)


def _hides_tensors(item: Any) -> bool:
    if type(item) in (tuple, list, dict):
        return any(map(_hides_tensors, item.values() if type(item) is dict else item))
    return not isinstance(item, (Tensor, partial)) and holds_tensor(item)


def _rebuilt_parts(form: _Form, children: Iterator[Any]) -> dict[Any, Any]:
    return {key: next(children) if part is None else _rebuilt(part, children) for key, part in form.parts}


def _rebuilt(form: _Form, children: Iterator[Any]) -> Any:
    maker, parts = form.maker, _rebuilt_parts(form, children)
    if maker is partial:
        return partial(parts["func"], *parts["args"], **parts["keywords"])
    if not isinstance(maker, _Code):
        return parts if maker is dict else maker(parts.values())
    cells = tuple(CellType(parts[name]) for name in maker.code.co_freevars)
    function = FunctionType(maker.code, maker.namespace, None, parts["<defaults>"] or None, cells)
    function.__kwdefaults__ = parts["<keywords>"] or None
    return function
