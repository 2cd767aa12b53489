"""A fitted workflow for single requests: the same expressions and evaluator, with none of the engine."""
