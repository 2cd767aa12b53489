"""From text to sqlglot's tree."""

from functools import lru_cache
from itertools import accumulate
from typing import Any, ClassVar

from sqlglot import TokenType, exp
from sqlglot.dialects.duckdb import DuckDB
from sqlglot.errors import ParseError, TokenError
from sqlglot.parsers.duckdb import DuckDBParser

from etlcli.errors import EtlError

MAX_LENGTH = 100_000
MAX_DEPTH = 64
_NESTING = {TokenType.L_PAREN: 1, TokenType.L_BRACKET: 1, TokenType.R_PAREN: -1, TokenType.R_BRACKET: -1}
_OWN_SYNTAX = ("CAST", "TRY_CAST", "EXTRACT", "POSITION", "SUBSTRING", "TRIM")


class _Parser(DuckDBParser):
    """Leaves a call as its name and arguments, where sqlglot would translate it into a dialect of its own."""

    FUNCTIONS: ClassVar[dict[str, Any]] = {}
    FUNCTION_PARSERS: ClassVar[dict[str, Any]] = {name: DuckDBParser.FUNCTION_PARSERS[name] for name in _OWN_SYNTAX}


@lru_cache(4096)
def parse(sql: str) -> exp.Expr:
    if len(sql) > MAX_LENGTH:
        raise EtlError(f"has an expression of over {MAX_LENGTH:,} characters")
    dialect = DuckDB()
    try:
        tokens = dialect.tokenize(sql)
        if max(accumulate(_NESTING.get(token.token_type, 0) for token in tokens), default=0) > MAX_DEPTH:
            raise RecursionError
        trees = _Parser(dialect=dialect).parse(tokens, sql)
    except ParseError as error:
        problem = error.errors[0] if error.errors else {}
        raise EtlError(f'cannot parse "{sql[:200]}" near "{problem.get("highlight", "")[:40]}"') from None
    except TokenError:
        raise EtlError(f'cannot parse "{sql[:200]}"; is a quote left open?') from None
    except RecursionError:
        raise EtlError("has an expression that is nested too deeply; compute it in steps") from None
    if len(trees) != 1 or trees[0] is None:
        raise EtlError(f'needs one expression, not "{sql[:200]}"')
    return trees[0]


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
