"""The model of examples/daily, for Triton's Python backend."""

from pathlib import Path

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, arguments):
        self.tables = list(np.load(Path(__file__).with_name("weights.npz")).values())

    def execute(self, requests):
        return [triton.InferenceResponse([triton.Tensor("score", self.scores(request))]) for request in requests]

    def scores(self, request):
        ids = triton.get_input_tensor_by_name(request, "sparse").as_numpy()
        logits = sum(table[ids[:, [slot]]] for slot, table in enumerate(self.tables))
        return np.float32(1 / (1 + np.exp(-logits)))
