"""The `fermsense demo` command."""

import os
from typing import Annotated, Literal

import typer

lazy from fermsense.cli import demo_runner

app = typer.Typer()


@app.command("demo")
def start_demo(
    process: Annotated[
        Literal["lysozyme", "glutamate"],
        typer.Argument(help="The process to simulate. glutamate adds a forecast and feed advice."),
    ] = "lysozyme",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The HTTP port of the dashboard.")] = 8000,
) -> None:
    """Show a simulated plant on the dashboard. The models, trained on simulated batches, are temporary."""
    # Set before NumPy loads: BLAS threads only slow down matrices this small.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    demo_runner.run_demo(process, port)
