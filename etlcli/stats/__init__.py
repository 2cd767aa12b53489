"""Statistics that fitted ops learn. Each is a fold: start, add, and then merge and finish."""
