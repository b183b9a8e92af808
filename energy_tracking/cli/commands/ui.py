"""`energy-tracking ui`."""

from __future__ import annotations

import click

from energy_tracking.cli.stores import quieten_mlflow, tracking_uri_option


@click.command("ui")
@click.option("--port", type=click.IntRange(1, 65535), help="By default 5000, or any free one if that is taken.")
@tracking_uri_option
def command(port: int | None, tracking_uri: str | None) -> None:
    """Serve MLflow's UI on this machine, and print the link that shows the runs' energy.

    For a store that is a server already, it only prints the link.
    """
    quieten_mlflow()
    from energy_tracking.cli.server import serving
    from energy_tracking.export.stored import Store
    from energy_tracking.export.view import add_view, view_link

    store = Store(tracking_uri)
    experiments = store.tracked_experiments()
    with store.asking("save the view"):
        for experiment_id in experiments:
            newest = store.client.search_runs([experiment_id], "tags.energy.source LIKE '%'", max_results=1)
            add_view(store.client, experiment_id, newest[0].data.metrics)

    def show_links(address: str) -> None:
        for experiment_id, name in experiments.items():
            click.echo(f"{name}: {view_link(address, experiment_id)}")
        if experiments:
            click.echo(
                'Click "Override saved view" there once, or MLflow drops the columns on reload and Back.', err=True
            )
        else:
            click.echo(f"No run has energy figures yet: {view_link(address, '0').partition('#')[0]}")

    if store.uri.startswith(("http://", "https://")):
        show_links(store.uri)
        return
    click.echo(f"Starting MLflow's server for {store} ...", err=True)
    with serving(store.uri, port) as server:
        show_links(server.address)
        click.echo("Press Ctrl-C to stop it.", err=True)
        server.wait()
