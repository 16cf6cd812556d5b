"""The `shardwise` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import json
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from orchestrator import api
from orchestrator.argument_names import on_the_command_line
from orchestrator.cli import cluster_commands, data_commands, demo_files, model_commands, rows, serving_commands
from orchestrator.cli.options import Address, AsJson, JobFile, Overrides, Profile, Run, Workers, write_text
from orchestrator.errors import ShardwiseError, UserError

app = typer.Typer(
    help="Elastic training of recommendation models on Ray and TorchRec.",
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(rows.app, name="rows")


@app.callback()
def _before_any_command(context: typer.Context) -> None:
    context.with_resource(on_the_command_line())


app.command()(data_commands.sequences)
app.command()(data_commands.init)


@app.command()
def plan(
    job_file: JobFile,
    workers: Workers = None,
    cluster: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Plan for the nodes in this Ray cluster launcher file.")
    ] = None,
    profile: Profile = None,
    gpus_per_node: Annotated[int | None, typer.Option(metavar="N", help="The GPUs of a node, with --profile.")] = None,
    network: Annotated[
        str | None, typer.Option(metavar="BANDWIDTH", help="The network of one node, such as 3200Gbit.")
    ] = None,
    node_link: Annotated[
        str | None, typer.Option(metavar="BANDWIDTH", help="The link of one worker within its node, such as 64GB/s.")
    ] = None,
    samples: Annotated[
        int | None, typer.Option(metavar="N", help="The samples of an epoch. By default the data says.")
    ] = None,
    price: Annotated[float | None, typer.Option(metavar="AMOUNT", help="The price of one node for an hour.")] = None,
    as_json: AsJson = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the plan as an HTML page.")] = None,
    overrides: Overrides = None,
) -> None:
    """Show where each table would go and what it would cost. Needs no cluster."""
    from planner import render
    from planner.units import parse_bandwidth

    overrides = _with_profile(overrides, profile)
    for flag, key, bandwidth in (("--network", "network", network), ("--node-link", "node_link", node_link)):
        try:
            overrides += [] if bandwidth is None else [f"workers.{key}={parse_bandwidth(bandwidth)}"]
        except ValueError as error:
            raise UserError(f"{flag} {bandwidth}: {error}.") from None
    report = api.plan(job_file, workers, cluster, overrides, gpus_per_node=gpus_per_node, samples=samples, price=price)
    if html:
        write_text(html, render.as_html(report))
    print(json.dumps(report) if as_json else render.as_text(report))


app.command()(cluster_commands.calibrate)
app.command()(cluster_commands.check)


@app.command()
def train(
    job_file: JobFile,
    run_dir: Annotated[str, typer.Option(metavar="RUN", help="The run folder, for checkpoints and events.")],
    workers: Workers = None,
    address: Address = None,
    profile: Profile = None,
    trace: Annotated[
        str | None, typer.Option(metavar="FIRST:LAST", help="Write a profiler trace of these steps.")
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Train a job, or resume it if the run folder holds a checkpoint."""
    if trace is not None:
        if not re.fullmatch(r"\d+:\d+", trace):
            raise UserError(f"--trace {trace}: write the first step and the last, such as 20:25.")
        overrides = [*(overrides or ()), f"train.trace_steps={[int(step) for step in trace.split(':')]}"]
    result = api.train(job_file, run_dir, workers, address, _with_profile(overrides, profile))
    if result is not None:
        with suppress(BrokenPipeError):  # The result is in the run folder too.
            print(json.dumps(result), flush=True)


@app.command()
def status(run: Run, as_json: AsJson = False) -> None:
    """Show a run's state, step and workers."""
    from orchestrator.control.commands import read_status
    from orchestrator.store import open_store

    found = read_status(open_store(run))
    if as_json:
        print(json.dumps(found))
        return
    print(f"{found['state']} at step {found['step']:,}")
    for worker in found["workers"]:
        print(f"  rank {worker['rank']}: pid {worker['pid']} on node {worker['node'][:12]}")
    if "error" in found:
        print(found["error"])


@app.command()
def resize(run: Run, workers: Annotated[int, typer.Argument(metavar="N", help="The number of workers.")]) -> None:
    """Set a running job's target number of workers, from workers.min to workers.max."""
    from orchestrator.control.commands import request_resize
    from orchestrator.store import open_store

    holder = request_resize(open_store(run), workers)
    if holder.is_alive:
        print(
            f"The target worker count is now {workers}. `shardwise status {run}` shows when it is reached.",
            file=sys.stderr,
        )
    else:
        print(f"{holder.describe_silence()} The request waits for it.", file=sys.stderr)


@app.command()
def stop(
    run: Run,
    force: Annotated[
        bool, typer.Option("--force", help="If the driver does not respond, treat it as dead and free the run folder.")
    ] = False,
) -> None:
    """Ask a running job to finish its step, save and exit."""
    from orchestrator.control.commands import force_stop, request_stop
    from orchestrator.store import open_store

    store = open_store(run)
    if force and force_stop(store):
        print("The run is now stopped, at its last checkpoint.", file=sys.stderr)
        return
    holder = request_stop(store)
    if holder is None:
        print("The run is not running.", file=sys.stderr)
    elif holder.is_alive:
        print("The run will save and exit.", file=sys.stderr)
    else:
        print(
            f"{holder.describe_silence()} The request waits for it: if it wakes, it saves and exits. "
            "If it is dead, add --force.",
            file=sys.stderr,
        )


@app.command()
def checkpoints(
    run: Run, verify: Annotated[bool, typer.Option("--verify", help="Read every file and verify its checksum.")] = False
) -> None:
    """List a run's checkpoints."""
    from orchestrator.cli.listing import list_checkpoints
    from orchestrator.store import open_store

    list_checkpoints(open_store(run), verify)


app.command()(model_commands.report)
app.command("eval")(model_commands.evaluate)
app.command()(model_commands.predict)
app.command()(model_commands.recommend)
app.command()(model_commands.embed)
app.command()(serving_commands.export)
app.command()(serving_commands.apply)
app.command()(serving_commands.serve)
app.command()(cluster_commands.drain_on_spot_notice)


@app.command()
def demo(
    folder: Annotated[Path, typer.Argument(help="The folder for the data, the job file and the run.")] = Path(
        "shardwise-demo"
    ),
) -> None:
    """Generate a click log, plan, train on two workers, and write a report."""
    from orchestrator.demo import write_demo

    demo_files.check_replaceable(folder)
    job_file = write_demo(folder)
    demo_files.record(folder, demo_files.INPUTS)
    run = str(folder / "run")
    try:
        plan(job_file)
        train(job_file, run)
        model_commands.report([run], folder / "report.html")
    finally:
        demo_files.record(folder, demo_files.RESULTS)


def _with_profile(overrides: list[str] | None, profile: str | None) -> list[str]:
    from planner.profiles import BUILT_IN

    if not profile:
        return overrides or []
    # Unlike the job file's paths, this one is relative to the working directory.
    name_or_path = profile if profile in BUILT_IN else os.path.abspath(profile)
    return [*(overrides or ()), f"workers.profile={json.dumps(name_or_path)}"]


def main() -> None:
    try:
        app(prog_name="shardwise")
    except ShardwiseError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)
    except BrokenPipeError:  # The reader has gone, as with `| head`.
        pass
    except OSError as error:
        print(f"{error.filename}: {error.strerror}." if error.filename else error, file=sys.stderr)
        sys.exit(1)
    finally:
        _drop_unwritable_output()


def _drop_unwritable_output() -> None:
    """Discard output whose reader has gone. Python would otherwise fail to flush it and exit with status 120."""
    for stream, harmless in ((sys.stdout, BrokenPipeError), (sys.stderr, OSError)):
        try:
            if stream is not None:
                stream.flush()
        except harmless:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
