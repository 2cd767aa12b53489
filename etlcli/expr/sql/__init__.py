"""SQL expressions in DuckDB's dialect, compiled to the expression tree. sqlglot is slow to import, so import late."""
