import numpy as np
import pytest

from fermsense.methods.ensemble.blending import blend_predictions


def test_blend_weights_by_precision_within_each_target_and_downweights_an_outlier():
    mixture = blend_predictions(
        means=np.array([[1.0, 1.0, 1.0, 5.0, 5.2, 50.0]]),
        variances=np.array([[1.0, 3.0, 1.0, 1.0, 1.0, 1.0]]),
        gate_weights=np.array([[1.0, 1.0, 0.0, 1.0, 1.0, 1.0]]),
        same_target_mask=np.kron(np.eye(2), np.ones((3, 3))),
    )
    np.testing.assert_allclose(mixture.weights[0, :3], [0.75, 0.25, 0.0])
    assert (mixture.mean[0, 0], mixture.variance[0, 0]) == pytest.approx((1.0, 1.5))
    assert 5.0 < mixture.mean[0, 3] < 10.0  # The unweighted mean is 20.
