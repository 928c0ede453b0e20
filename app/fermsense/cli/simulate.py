"""The `fermsense simulate` command."""

from pathlib import Path
from typing import Annotated, Literal

import typer

lazy from fermsense.simulators import simulate
lazy from fermsense.tables import write_table

app = typer.Typer()


@app.command("simulate")
def simulate_batches(
    process: Annotated[Literal["lysozyme", "glutamate"], typer.Argument(help="The process to simulate.")],
    output_path: Annotated[Path, typer.Option("--out", help="The table to write: .csv or .parquet.")],
    batch_count: Annotated[int, typer.Option("--batches", help="The number of batches.")] = 15,
    seed: Annotated[int, typer.Option(help="The random seed. The same seed gives the same batches.")] = 0,
) -> None:
    """Write a training table of simulated batches."""
    table = simulate(process, batch_count, seed)
    write_table(table, output_path)
    noun = "batch" if batch_count == 1 else "batches"
    typer.echo(
        f"Wrote {batch_count:,} simulated {process} {noun} ({len(table):,} rows) to {output_path}."
        " None of it is measured."
    )
