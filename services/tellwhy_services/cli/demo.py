import click


@click.command()
@click.option("--serve", is_flag=True, help="Then keep the inspector open on a day of data.")
def command(serve: bool) -> None:
    """Replay an incident through the real services, against a scripted upstream.

    It needs no key, network or config, and leaves nothing behind. It exits 1 if the response, the
    logs and the warning disagree.
    """
    from tellwhy_services.cli.incident import run

    raise SystemExit(0 if run(keep_serving=serve) else 1)
