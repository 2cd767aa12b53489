"""Avro. fastavro opens the file and unpacks its blocks, but would take a Python object for each value in them."""
