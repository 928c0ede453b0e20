"""A simulated control system with an OPC UA server. It runs simulated batches in sequence, faster than real time."""

import asyncio
import logging
from collections.abc import Callable, Container, Mapping
from datetime import UTC, datetime
from itertools import count
from typing import Any

from asyncua import ua
from asyncua.common.callback import CallbackType
from asyncua.server.server import Server
from asyncua.ua.attribute_ids import AttributeIds
from asyncua.ua.uaerrors._auto import BadWriteNotSupported

from fermsense.core.quality import BAD, GOOD, QUALITY_NAMES, UNCERTAIN
from fermsense.simulators.fermenter import STEP_H, Fermenter

FERMENTER_NAME = "F1"
SHORT_NAMES = {
    "ph": "pH",
    "do": "DO",
    "co2": "CO2",
    "biomass": "X",
    "substrate": "S",
    "sugar": "S",
    "activity": "P",
    "glutamate": "P",
}
OUTPUT_SUFFIXES = {"value": "", "low": "Low", "high": "High", "quality": "Q"}
PREPARATION_H, CLEANING_H = 2, 1
STATUS_INTERVAL_H = 2
HISTORY_LENGTH = 5000  # Values kept for each tag.


def format_tag(name: str, suffix: str = "") -> str:
    """Return the node id of a process variable, such as `ns=2;s=F1.pH` for `ph`."""
    short_name = SHORT_NAMES.get(name, name[0].upper() + name[1:])
    return f"ns=2;s={FERMENTER_NAME}.{short_name}{suffix}"


def render_plant_file(plant_class: type[Fermenter], url: str, model_name: str, poll_s: float) -> str:
    """Return the text of the plant file that connects fermsense to this server."""
    lines = [
        "# For the simulated plant.",
        f'[sources.dcs]\nurl = "{url}"\nsecurity = "none"\n',
        f'[fermenters.{FERMENTER_NAME}]\nsource = "dcs"\nmodel = "{model_name}"\npoll_s = {poll_s:g}',
        f'batch = "{format_tag("BatchId")}"\nage_h = "{format_tag("Age")}"\nheartbeat = "{format_tag("Heartbeat")}"',
        *(f'inputs.{name} = "{format_tag(name)}"' for name in plant_class.sensors),
    ]
    for name in plant_class.assays:
        result_tag, age_tag = format_tag(name, "Lab"), format_tag("LabAge")
        lines.append(f'labs.{name} = {{ tag = "{result_tag}", age_h = "{age_tag}" }}')
    for name in plant_class.assays:
        tags = ", ".join(f'{field} = "{format_tag(name, suffix)}"' for field, suffix in OUTPUT_SUFFIXES.items())
        lines.append(f"outputs.{name} = {{ {tags} }}")
    return "\n".join(lines) + "\n"


class SimulatedDcs:
    """An OPC UA server with history. Like many real servers, it rejects a write that carries a timestamp."""

    def __init__(self, url: str) -> None:
        # asyncua warns about unencrypted passwords, of which there are none, and logs the errors that it raises.
        logging.getLogger("asyncua.server").setLevel(logging.CRITICAL)
        self.server = Server()
        self.server.set_endpoint(url)
        self.server.set_server_name("fermsense simulated plant")
        self.server.set_security_policy([ua.SecurityPolicyType.NoSecurity])
        self._variant_types: dict[str, ua.VariantType] = {}
        self._historized_tags = set[str]()

    async def initialize_server(self) -> None:
        await self.server.init()
        await self.server.register_namespace("urn:fermsense:simulated-plant")
        self.server.subscribe_server_callback(CallbackType.PreWrite, _reject_timestamped_writes)

    async def add_tag(
        self, tag: str, variant_type: ua.VariantType, is_writable: bool = False, has_history: bool = True
    ) -> None:
        """Add a variable with the node id `tag`. With `is_writable`, it keeps no history."""
        self._variant_types[tag] = variant_type
        node_id = ua.NodeId.from_string(tag)
        browse_name = ua.QualifiedName(str(node_id.Identifier), node_id.NamespaceIndex)
        initial_value = ua.Variant(ua.get_default_value(variant_type), variant_type)
        node = await self.server.nodes.objects.add_variable_with_id(node_id, browse_name, initial_value)
        if is_writable:
            await node.set_writable()
        elif has_history:
            await node.set_attr_bit(AttributeIds.AccessLevel, ua.AccessLevel.HistoryRead)
            await self.server.iserver.history_manager.storage.new_historized_node(node_id, None, HISTORY_LENGTH)
            self._historized_tags.add(tag)

    async def set_values(self, values: Mapping[str, Any], timestamp: datetime | None = None) -> None:
        """Set tags to `values` with one timestamp. A status code in place of a value marks the tag bad."""
        timestamp = timestamp or datetime.now(UTC)
        for tag, value in values.items():
            node_id = ua.NodeId.from_string(tag)
            if isinstance(value, ua.StatusCode):
                data_value = ua.DataValue(StatusCode=value, SourceTimestamp=timestamp)
            else:
                data_value = ua.DataValue(ua.Variant(value, self._variant_types[tag]), SourceTimestamp=timestamp)
            await self.server.write_attribute_value(node_id, data_value)
            if tag in self._historized_tags:
                await self.server.iserver.history_manager.storage.save_node_value(node_id, data_value)

    def get_value(self, tag: str) -> Any:
        return self.server.read_attribute_value(ua.NodeId.from_string(tag)).to_python()


def _reject_timestamped_writes(event: Any, _: object) -> None:
    if event.is_external and any(write.Value.SourceTimestamp for write in event.request_params.NodesToWrite):
        raise BadWriteNotSupported


async def start_server(plant_class: type[Fermenter], url: str) -> SimulatedDcs:
    """Return a server that listens at `url`, with the tags of `plant_class` and no batch running."""
    dcs = SimulatedDcs(url)
    await dcs.initialize_server()
    await dcs.add_tag(format_tag("BatchId"), ua.VariantType.String)
    for tag in (format_tag("Age"), *map(format_tag, plant_class.sensors), *_list_lab_tags(plant_class)):
        await dcs.add_tag(tag, ua.VariantType.Double)
    await dcs.add_tag(format_tag("Heartbeat"), ua.VariantType.Int16, is_writable=True)
    for assay in plant_class.assays:
        for field, suffix in OUTPUT_SUFFIXES.items():
            variant_type = ua.VariantType.Int16 if field == "quality" else ua.VariantType.Float
            await dcs.add_tag(format_tag(assay, suffix), variant_type, is_writable=True)
    await dcs.server.start()
    return dcs


async def run_batches(
    dcs: SimulatedDcs, plant_class: type[Fermenter], step_s: float, seed: int, print_status: Callable[[str], None]
) -> None:
    """Run batches until cancelled, at `step_s` seconds per step. `print_status` receives the estimates written back."""
    empty_lab_tags = dict.fromkeys(_list_lab_tags(plant_class), ua.StatusCode.BadNoValue)
    for batch_number in count(1):
        plant, batch_name = plant_class(1, seed + batch_number), f"simulated-{batch_number:03}"
        print_status(f"{batch_name}: being prepared")
        await dcs.set_values({format_tag("BatchId"): batch_name} | _read_process_tags(plant) | empty_lab_tags)
        await asyncio.sleep(step_s * PREPARATION_H / STEP_H)
        while not plant.finished:
            published_ages = plant.reported().keys()
            plant.step()
            await dcs.set_values(_read_process_tags(plant) | _read_new_lab_tags(plant, published_ages))
            await asyncio.sleep(step_s)
            if plant.time_h % STATUS_INTERVAL_H == 0:
                print_status(f"{batch_name} {plant.time_h:4.0f} h  {_format_estimates(dcs, plant)}")
        await dcs.set_values({format_tag("BatchId"): ""})
        await asyncio.sleep(step_s * CLEANING_H / STEP_H)


def _list_lab_tags(plant_class: type[Fermenter]) -> list[str]:
    return [format_tag("LabAge"), *(format_tag(assay, "Lab") for assay in plant_class.assays)]


def _read_process_tags(plant: Fermenter) -> dict[str, Any]:
    """Return the batch's age and its sensor readings, by tag."""
    readings = {format_tag(sensor): value.item() for sensor, value in plant.readings().items()}
    return {format_tag("Age"): plant.time_h} | readings


def _read_new_lab_tags(plant: Fermenter, published_ages: Container[float]) -> dict[str, float]:
    """Return, by tag, the age and the results of the latest reported lab sample that is not in `published_ages`."""
    values = {}
    for sampled_h, results in plant.reported().items():
        if sampled_h not in published_ages:
            values[format_tag("LabAge")] = sampled_h
            values |= {format_tag(assay, "Lab"): result.item() for assay, result in results.items()}
    return values


def _format_estimates(dcs: SimulatedDcs, plant: Fermenter) -> str:
    """Return each assay's estimate and quality from the output tags, with its true value."""
    truth, texts = plant.truth(), []
    for assay in plant.assays:
        quality_code = dcs.get_value(format_tag(assay, OUTPUT_SUFFIXES["quality"]))
        estimate: str = QUALITY_NAMES[BAD]
        if quality_code in (UNCERTAIN, GOOD):
            estimate = f"{dcs.get_value(format_tag(assay)):5.1f} {QUALITY_NAMES[quality_code]}"
        texts.append(f"{assay} {estimate} (true {truth[assay].item():.1f})")
    return "  ".join(texts)
