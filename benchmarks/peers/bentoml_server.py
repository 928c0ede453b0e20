import os

import bentoml
import gp
import numpy as np


@bentoml.service(workers=1, logging={"access": {"enabled": False}})
class GpService:
    def __init__(self):
        self.regressors = gp.load_regressors()

    @bentoml.api(batchable="BATCHING" in os.environ, max_batch_size=16)
    def predict(self, x: np.ndarray) -> np.ndarray:
        return gp.predict(self.regressors, x)
