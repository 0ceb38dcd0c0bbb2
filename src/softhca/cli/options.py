"""The options that describe a fabric, which several commands take."""

from collections.abc import Callable
from typing import Any

import click

from softhca.api.options import ADAPTERS, LINKS, MANAGERS, TRACE_TOPICS

ALL = "*"  # The value of an option whose list is left out.


def fabric_options(function: Callable[..., int]) -> Callable[..., int]:
    for option in (
        click.option(
            "--trace",
            is_flag=False,
            flag_value=ALL,
            metavar="[TOPIC,...]",
            help=f"Print every step, or those of: {', '.join(TRACE_TOPICS)}.",
        ),
        click.option(
            "--quiet", is_flag=True, default=None, help="Do not explain failed verbs and work requests."
        ),
        click.option(
            "--adapter", metavar="KIND[,...]", help=f"{', '.join(ADAPTERS)}; dealt out to the nodes in turn."
        ),
        click.option(
            "--opfn",
            is_flag=False,
            flag_value=ALL,
            metavar="[NODE,...]",
            help="Negotiate as Omni-Path does.",
        ),
        click.option("--memlock", metavar="SIZE", help="Limit what a process may register."),
        click.option("--seed", type=int, metavar="N", help="Repeat the choices of random faults."),
        click.option("--fault", multiple=True, metavar="SPEC[@PLACE]", help="See `softhca fault --help`."),
        click.option("--capture-headers", is_flag=True, default=None, help="Leave the payload out."),
        click.option("--capture-at", metavar="NODE[:PORT]", help="Capture only there."),
        click.option("--capture", metavar="FILE", help="Write every packet to a file for Wireshark."),
        click.option("--listen", metavar="ADDRESS", help="Put node 1 on the real network, as RoCE v2."),
        click.option("--link", metavar="|".join(LINKS), help="InfiniBand (the default) or RoCE v2 ports."),
        click.option("--sm", metavar="|".join(MANAGERS), help="The subnet manager (default builtin)."),
        click.option(
            "--topology", metavar="FILE|fat-tree:K", help="Saved output of ibnetdiscover, or a fat tree."
        ),
        click.option("--devices", type=int, metavar="N", help="Adapters on each node (default 1)."),
        click.option("--nodes", type=int, metavar="N", help="Nodes behind one switch (default 2)."),
    ):
        function = option(function)
    return function


def given(options: dict[str, Any]) -> dict[str, Any]:
    """Those that the user has typed."""
    options |= {name: True for name in ("opfn", "trace") if options[name] == ALL}
    return {name: value for name, value in options.items() if value not in (None, ()) and value is not False}
