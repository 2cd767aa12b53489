"""A fitted workflow over HTTP, and as the tensors that Triton exchanges."""
