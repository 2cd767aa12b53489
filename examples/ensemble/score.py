"""Sends a raw row to Triton's ensemble, and prints its score: score.py HOST:PORT USER MOVIE"""

import sys

import numpy as np
from tritonclient.http import InferenceServerClient, InferInput

address, user, movie = sys.argv[1:]
inputs = [
    InferInput(name, [1, 1], "INT64").set_data_from_numpy(np.array([[int(value)]]))
    for name, value in (("userId", user), ("movieId", movie))
]
print(f"{InferenceServerClient(address).infer('ensemble', inputs).as_numpy('score').item():.4f}")
