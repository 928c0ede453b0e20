"""A custom runtime, because MLServer's scikit-learn runtime returns no standard deviation."""

import gp
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceRequest, InferenceResponse


class GpRuntime(MLModel):
    async def load(self) -> bool:
        self.regressors = gp.load_regressors()
        return True

    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        estimates = gp.predict(self.regressors, NumpyCodec.decode_input(payload.inputs[0]))
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("estimates", estimates)])
