"""Files other than Parquet. They are parsed once, however many passes follow."""
