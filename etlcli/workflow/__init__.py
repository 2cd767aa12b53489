"""From a workflow file to a plan, a fitted workflow and its output."""
