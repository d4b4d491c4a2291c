"""Python text, such as "dict(net_arch=[64], activation_fn=nn.ReLU)", as data. It is parsed, and never evaluated."""

import ast
import warnings
from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class Code:
    """What is not plain data, such as a class's name or a call."""

    text: str

    def __repr__(self) -> str:
        return self.text


def literal(text: str) -> object:
    """Tuples become lists, `dict(...)` a dict, and each part that would have to be evaluated a `Code`."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of the text's own style
            return _data(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return Code(text)


def class_name(value: object) -> str:
    """The last part of a name such as `nn.ReLU` or `<class 'torch.nn.modules.activation.ReLU'>`.

    The text of anything else, and of a class that neither torch nor Stable-Baselines3 has, is given whole.
    """
    text = str(value).removeprefix("<class '").removesuffix("'>")
    *modules, name = parts = text.split(".")
    is_known = not modules or modules[0] in ("torch", "th", "nn", "optim", "stable_baselines3")
    return name if is_known and all(map(str.isidentifier, parts)) else text


def _data(node: ast.expr) -> object:
    match node:
        case ast.Constant(value=bool() | int() | float() | str() | None as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return -number
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_data(item) for item in items]
        case ast.Dict(keys=keys, values=values) if None not in keys:
            return {str(_data(key)): _data(value) for key, value in zip(keys, values, strict=True) if key}
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords) if all(each.arg for each in keywords):
            return {each.arg: _data(each.value) for each in keywords}
    return Code(ast.unparse(node))
