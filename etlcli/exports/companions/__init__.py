"""Modules that an export copies beside its JSON. They run in the trainer's environment, without etl."""
