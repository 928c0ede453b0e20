"""Parses the sensor faults of stored predictions, and describes them for the dashboard."""

from typing import TypedDict

from fermsense.core.quality import FAULT_NAMES, InputFault, format_fault_reason
from fermsense.core.replies import PredictionResponse
from fermsense.model.model import Model

_FAULTS_BY_STORED_NAME = {name: fault for fault, name in FAULT_NAMES.items()}


class FaultDescription(TypedDict):
    name: str
    explanation: str


def parse_faults(prediction: PredictionResponse) -> dict[str, InputFault]:
    """Return the fault of each faulty tag in `prediction`."""
    return {tag: _FAULTS_BY_STORED_NAME[name] for tag, name in prediction.get("faults", {}).items()}


def describe_fault(fault: InputFault, tag: str, model: Model | None) -> FaultDescription:
    """Return the fault's name and its explanation, which is only the name if `model` is no longer served."""
    name = FAULT_NAMES[fault]
    explanation = format_fault_reason(fault, tag, model.summary.ranges.get(tag)) if model else name
    return FaultDescription(name=name, explanation=explanation)
