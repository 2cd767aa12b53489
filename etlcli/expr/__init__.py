"""Row-wise expressions and their one evaluator."""
