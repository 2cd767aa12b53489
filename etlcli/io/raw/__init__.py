"""Files other than Parquet. They are converted once, so that every pass and both devices read one format."""
