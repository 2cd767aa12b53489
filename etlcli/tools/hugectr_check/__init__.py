"""Holds any HugeCTR dataset against the rules of its readers, most of which they do not check themselves."""
