"""A fitted etl workflow, for Triton's Python backend. etl must be installed in the backend's environment."""

import os
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

if np.lib.NumpyVersion(np.__version__) < "2.0.0":  # Triton needs it, and etl's expressions follow NumPy 2's types.
    np._set_promotion_state("weak")  # type: ignore[attr-defined]

from etlcli.serving.triton import TritonModel


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        self._model = TritonModel(os.path.join(arguments["model_repository"], arguments["model_version"]))

    def execute(self, requests: list[Any]) -> list[Any]:
        given = [{tensor.name(): tensor.as_numpy() for tensor in request.inputs()} for request in requests]
        return [
            triton.InferenceResponse(error=triton.TritonError(answer, triton.TritonError.INVALID_ARG))
            if isinstance(answer, str)
            else triton.InferenceResponse([triton.Tensor(name, values) for name, values in answer.items()])
            for answer in self._model.answers(given)
        ]
