"""Files on disk or on an object store, and what tasks keep in them."""
