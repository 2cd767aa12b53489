"""Asks `etl serve` for the ids of a raw row, and scores them: score.py URL WEIGHTS USER MOVIE"""

import json
import sys
from urllib.request import urlopen

import numpy as np
from train import scores

url, weights, user, movie = sys.argv[1:]
with urlopen(f"{url}/transform", json.dumps({"rows": [{"userId": user, "movieId": movie}]}).encode()) as response:
    [ids] = json.load(response)["rows"]
print(f"{ids}: {scores(np.load(weights), ids):.4f}")
