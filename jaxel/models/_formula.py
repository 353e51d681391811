"""Parse a formula into groups of terms, and find the columns that the terms read."""

import ast
import builtins
import functools
import itertools
import re
from collections.abc import Container, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxel.models._r_syntax import explain_r_syntax

if TYPE_CHECKING:
    from formulaic.parser.types import Factor, Term, Token

PARSE_CACHE_SIZE = 128
ANSI_ESCAPE_PATTERN = r"\x1b\[[\d;]*m"
QUOTING_ADVICE = (
    " Put a name with spaces or symbols between backticks. Inside a function, write a Python "
    "keyword like Q('class')."
)

type Terms = tuple[Term, ...]


class FormulaTerms(NamedTuple):
    """A formula's terms, grouped by role."""

    response: Terms
    regressors: Terms
    instruments: Terms  # includes the exogenous regressors; empty unless the formula has a bracket
    offsets: Terms

    @property
    def all_terms(self) -> Terms:
        """The concatenation of the groups."""
        return self.response + self.regressors + self.instruments + self.offsets


class ColumnUse(NamedTuple):
    """One occurrence of a column in a formula."""

    name: str
    as_labels: bool = False  # its values are compared or grouped, and need not be numbers
    is_encoded: bool = False  # if it is categorical, each level gets a column of the design
    is_summand: bool = False  # booleans must then be converted: NumPy's True + True is True


def parse_formula(formula: str, column_names: Iterable[str]) -> FormulaTerms:
    """Parse `y ~ x + offset(t) + [w ~ z]`. The operator "." expands to `column_names`."""
    if not isinstance(formula, str):
        raise TypeError(f'formula must be text like "y ~ x", not {type(formula).__name__}.')
    return _parse_and_validate(formula, tuple(column_names))


@functools.lru_cache(PARSE_CACHE_SIZE)
def _parse_and_validate(formula: str, column_names: tuple[str, ...]) -> FormulaTerms:
    from formulaic.errors import FormulaicError
    from formulaic.parser import DefaultFormulaParser

    flags = DefaultFormulaParser.FeatureFlags
    parser = DefaultFormulaParser(feature_flags=flags.TWOSIDED | flags.MULTISTAGE)
    context = {"__formulaic_variables_available__": list(column_names)}
    try:
        parsed: Any = parser.get_terms(formula, context=context)  # its attributes are dynamic
    except (FormulaicError, SyntaxError, NotImplementedError) as error:
        raise ValueError(
            f"Could not parse the formula {formula!r}."
            + (explain_r_syntax(formula) or QUOTING_ADVICE)
            + "\n"
            + re.sub(ANSI_ESCAPE_PATTERN, "", str(error))
        ) from error
    _check_distinct_factors(list(parser.get_tokens(formula, context=context)), column_names)
    _check_formula_operators(formula)
    if not hasattr(parsed, "lhs") or hasattr(parsed.lhs, "deps") or not parsed.lhs:
        raise ValueError(f'The formula {formula!r} needs a response and a tilde, like "y ~ x".')

    stages = getattr(parsed.rhs, "deps", ())
    exogenous, offsets = _split_offsets(tuple(parsed.rhs.root if stages else parsed.rhs))
    endogenous, instruments = _read_stages(stages, exogenous) if stages else ((), ())
    return FormulaTerms(tuple(parsed.lhs), endogenous + exogenous, instruments, offsets)


def _split_offsets(terms: Terms) -> tuple[Terms, Terms]:
    """Return the exogenous regressors and the offsets among the right-hand side's `terms`."""
    offsets = tuple(term for term in terms if any(map(_is_offset, term.factors)))
    if any(len(term.factors) > 1 for term in offsets):
        raise ValueError("An offset cannot be part of an interaction. Multiply inside offset().")
    return tuple(term for term in terms if term.origin is None and term not in offsets), offsets


def _read_stages(stages: tuple, exogenous: Terms) -> tuple[Terms, Terms]:
    """Return the endogenous regressors and all instruments. Each stage is a parsed bracket."""
    endogenous = tuple(term for stage in stages for term in stage.lhs)
    placeholders = {f"{term}_hat" for term in endogenous}  # formulaic's first-stage fitted values
    if any(hasattr(stage.rhs, "deps") for stage in stages) or any(
        factor.expr in placeholders for term in exogenous for factor in term.factors
    ):
        raise ValueError(
            "A bracket cannot be nested or be part of an interaction. Write the interactions "
            "inside it, like [w + w:x ~ z + z:x]."
        )
    excluded = tuple(term for stage in stages for term in stage.rhs if term.degree)
    instruments = tuple(dict.fromkeys(exogenous + excluded))
    for term in endogenous:
        if term in instruments:
            raise ValueError(
                f"{term} is endogenous, so it may appear only on the left of its bracket."
            )
    if not instruments:
        raise ValueError("The bracket has no instruments. Write it like [w ~ z1 + z2].")
    return endogenous, instruments


def _check_formula_operators(formula: str) -> None:
    """Reject `x^k` and `- offset(z)`, which formulaic would accept and then ignore."""
    from formulaic.parser.algos import tokenize

    for first, second in itertools.pairwise(token.token for token in tokenize(formula)):
        if second in ("^", "**") and first != ")":
            raise ValueError(
                f"In a formula, {first}{second}k crosses {first} with itself, which is {first}. "
                f"Write I({first}**k) for a power."
            )
        if first == "-" and second.startswith("offset("):
            raise ValueError("A minus removes a term. Write + offset(-z) to subtract z.")


def _check_distinct_factors(tokens: "list[Token]", column_names: Iterable[str]) -> None:
    """formulaic compares factors as text, so it would merge a column "1" with the intercept."""
    names = {token.token for token in tokens if token.kind.value == "name"}
    if any(token.token == "." and token.kind.value == "operator" for token in tokens):
        names.update(column_names)
    expressions = {token.token for token in tokens if token.kind.value in ("python", "value")}
    if collisions := sorted(names & expressions):
        raise ValueError(
            f"Column {collisions[0]!r} has the same text as a term of the formula (the intercept "
            "is 1). Rename it: for numbered columns, use frame.add_prefix('x')."
        )


def _is_offset(factor: "Factor") -> bool:
    return factor.eval_method.value == "python" and factor.expr.startswith("offset(")


def find_column_uses(
    terms: Terms, column_names: Container[str], context_names: Container[str]
) -> Iterator[ColumnUse]:
    """Yield each name in `terms` that must be a column. `context_names` includes the transforms."""
    for factor in (factor for term in terms for factor in term.factors):
        if factor.eval_method.value == "lookup":
            yield ColumnUse(factor.expr, is_encoded=True)
        elif factor.eval_method.value == "python":
            yield from _find_expression_uses(factor.expr, column_names, context_names)


def list_compared_expressions(expression: str) -> list[str]:
    """Return the computed operands of comparisons, which may be NaN in a complete row."""
    tree, quoted = _parse_expression(expression)
    comparisons = (node for node in ast.walk(tree) if isinstance(node, ast.Compare))
    return [
        re.sub(r"_quoted\d+", lambda match: f"`{quoted[match[0]]}`", ast.unparse(operand))
        for comparison in comparisons
        for operand in (comparison.left, *comparison.comparators)
        if isinstance(operand, ast.BinOp | ast.Call)
    ]


def _parse_expression(expression: str) -> tuple[ast.Expression, dict[str, str]]:
    """Return the syntax tree, and a map from each alias in it to its backtick-quoted name."""
    quoted = {f"_quoted{k}": name for k, name in enumerate(re.findall("`([^`]*)`", expression))}
    aliases = iter(quoted)
    source = re.sub("`[^`]*`", lambda _: next(aliases), expression).strip()
    return ast.parse(source, mode="eval"), quoted


def _find_expression_uses(
    expression: str, column_names: Container[str], context_names: Container[str]
) -> Iterator[ColumnUse]:
    tree, quoted = _parse_expression(expression)
    for parent in ast.walk(tree):
        _check_python_operator(parent, expression)
        for node in ast.iter_child_nodes(parent):
            match node:
                case ast.Name(identifier) if node is not getattr(parent, "func", None):
                    name = quoted.get(identifier, identifier)
                    is_defined = name in context_names or hasattr(builtins, name)
                    if name in column_names or not is_defined:
                        yield _classify_use(name, parent)
                case ast.Call(ast.Name("Q"), [ast.Constant(str(name))]):
                    yield _classify_use(name, parent)


def _check_python_operator(node: ast.AST, expression: str) -> None:
    """Reject an operation that has different meanings in R and in NumPy."""
    match node:
        case ast.BinOp(ast.Compare(), ast.Add(), ast.Compare()):
            raise ValueError(
                f"{expression} adds two comparisons, which NumPy evaluates as 'or'. Multiply the "
                "first by 1 to count them, or join them with |."
            )
        case ast.BinOp(ast.Constant(), ast.BitXor()) | ast.BinOp(_, ast.BitXor(), ast.Constant()):
            raise ValueError(f"In {expression}, ^ is an exclusive or. Write ** for a power.")


def _classify_use(name: str, parent: ast.AST) -> ColumnUse:
    """Classify an occurrence of the column `name` by its `parent` node."""
    match parent:
        case ast.Call(ast.Name("C")):
            return ColumnUse(name, as_labels=True, is_encoded=True)
        case ast.Compare(ops=[ast.Eq() | ast.NotEq()]):
            return ColumnUse(name, as_labels=True)
        case ast.Attribute(attr="isin" | "astype" | "str" | "dt" | "map"):
            return ColumnUse(name, as_labels=True)
        case ast.BinOp(op=ast.Add() | ast.Sub()) | ast.UnaryOp(op=ast.USub()):
            return ColumnUse(name, is_summand=True)
        case _:
            return ColumnUse(name, is_encoded=isinstance(parent, ast.Expression))
