"""Parses an arithmetic formula into NumPy calls from a whitelist. The text is never compiled or executed as code."""

import ast
import inspect
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from fermsense.core.arrays import FloatArray
from fermsense.features.transformers import off_gas

MAX_FORMULA_LENGTH = 500
MAX_FORMULA_DEPTH = 40

type Operation = Callable[..., off_gas.Operand]

OPERATORS: dict[type[ast.AST], Operation] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
}
# The lambdas hide the ufuncs' further parameters, such as `out`, from formulas.
FUNCTIONS: dict[str, Operation] = {
    "abs": lambda x: np.abs(x),
    "exp": lambda x: np.exp(x),
    "log": lambda x: np.log(x),
    "log10": lambda x: np.log10(x),
    "sqrt": lambda x: np.sqrt(x),
    "min": lambda x, y: np.minimum(x, y),
    "max": lambda x, y: np.maximum(x, y),
    "our": off_gas.compute_our,
    "cer": off_gas.compute_cer,
    "rq": off_gas.compute_rq,
}


class Call(NamedTuple):
    operation: Operation
    arguments: list[Expression]


type Expression = Call | str | float
"""An operation, a column's name or a number."""


class Formula:
    """A parsed formula. Raises `ValueError` if `text` is anything but arithmetic."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_FORMULA_LENGTH:
            raise ValueError(f"a formula has at most {MAX_FORMULA_LENGTH} characters, got {len(text)}")
        self.column_names: list[str] = []
        """The columns that the formula reads."""
        # A name in backticks becomes a string literal, and line breaks become spaces.
        self._source = re.sub(r"`([^`]*)`|\s", lambda match: repr(match[1]) if match[1] else " ", text).strip()
        try:
            if "#" in re.sub(r"`[^`]*`", "", text):
                raise SyntaxError  # The parser would drop the rest of the formula as a comment.
            tree = ast.parse(self._source, mode="eval")
        except SyntaxError, ValueError, RecursionError, MemoryError:
            raise ValueError(
                f"{text!r} is not a valid formula. Put a column name with spaces or symbols in backticks"
            ) from None
        self._expression = self._convert_node(tree.body, depth=1)

    def evaluate_rows(self, columns: Mapping[str, FloatArray]) -> FloatArray:
        """Return the value for `columns`, each [rows]. It is NaN where an operand or a step is not finite."""
        with np.errstate(all="ignore"):
            return _evaluate_expression(self._expression, columns)

    def _convert_node(self, node: ast.expr, depth: int) -> Expression:
        if depth > MAX_FORMULA_DEPTH:
            raise ValueError(f"a formula has at most {MAX_FORMULA_DEPTH} nested operations")
        text = ast.get_source_segment(self._source, node) or ""
        match node:
            case ast.Name():
                return self._register_column(text)  # `node.id` is normalised, which would change the µ in a name.
            case ast.Constant(value=str(name)):
                return self._register_column(name)
            case ast.Constant(value=int(number) | float(number)) if not isinstance(number, bool) and number < 1e308:
                return float(number)
            case ast.UnaryOp(op=operator, operand=operand) if type(operator) in OPERATORS:
                return Call(OPERATORS[type(operator)], [self._convert_node(operand, depth + 1)])
            case ast.BinOp(left=left, op=operator, right=right) if type(operator) in OPERATORS:
                return Call(OPERATORS[type(operator)], [self._convert_node(side, depth + 1) for side in (left, right)])
            case ast.Call(func=ast.Name(id=name)) if name in FUNCTIONS:
                return self._convert_call(name, node, depth)
        raise ValueError(
            f"{text!r} is not allowed in a formula. Use column names, finite numbers, + - * / ** and the functions"
            f" {', '.join(FUNCTIONS)}"
        )

    def _convert_call(self, name: str, node: ast.Call, depth: int) -> Call:
        """Return the call of the function `name`, with every argument in positional order."""
        arguments = [self._convert_node(argument, depth + 1) for argument in node.args]
        keywords = {keyword.arg or "**": self._convert_node(keyword.value, depth + 1) for keyword in node.keywords}
        signature = inspect.signature(FUNCTIONS[name])
        usage = f"{name}({', '.join(signature.parameters)})"
        if len(keywords) < len(node.keywords):
            raise ValueError(f"invalid call of {usage}: an argument is repeated")
        try:
            bound = signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise ValueError(f"invalid call of {usage}: {error}") from None
        bound.apply_defaults()
        return Call(FUNCTIONS[name], list(bound.args))

    def _register_column(self, name: str) -> str:
        if name not in self.column_names:
            self.column_names.append(name)
        return name


def _evaluate_expression(expression: Expression, columns: Mapping[str, FloatArray]) -> FloatArray:
    if isinstance(expression, str):
        return columns[expression]
    if not isinstance(expression, Call):
        return np.asarray(expression)
    arguments = [_evaluate_expression(argument, columns) for argument in expression.arguments]
    values = expression.operation(*arguments)
    is_finite = np.isfinite(values)
    for argument in arguments:  # NaN ** 0 is 1, for example.
        is_finite = is_finite & np.isfinite(argument)
    return np.where(is_finite, values, np.nan)
