"""The options that describe a fabric, which several commands take."""

from collections.abc import Callable
from typing import Any

import click

from softhca.api.awkward_kinds import AWKWARD_KINDS
from softhca.api.options import ADAPTERS, LINKS, MANAGERS, TRACE_TOPICS

ALL = "*"  # The value of an option whose list is left out.
TRACE_OPTION, AWKWARD_OPTION = "--trace", "--awkward"
# The options whose list may be left out, with what the list's items are called, and all of them.
LIST_OPTIONS = {TRACE_OPTION: ("Topics", TRACE_TOPICS), AWKWARD_OPTION: ("Kinds", tuple(AWKWARD_KINDS))}


class FabricCommand(click.Command):
    """A command that takes `fabric_options`.

    click would take the word after a bare `--trace` for its topics. That word may be the user's program, as
    in `softhca run --trace ibv_devinfo`, so the topics must follow an equals sign. So must the kinds of
    `--awkward`.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = {name: one for one in self.params if isinstance(one, click.Option) for name in one.opts}
        words, is_value = list(args), False
        for index, (word, following) in enumerate(zip(args, [*args[1:], ""], strict=False)):
            if is_value:
                is_value = False
            elif word == "--" or not (word.startswith("-") or ctx.allow_interspersed_args):
                break  # The remaining words are the user's command.
            elif word in LIST_OPTIONS:
                noun, items = LIST_OPTIONS[word]
                if set(following.split(",")) <= set(items):
                    raise click.UsageError(f"{noun} follow an equals sign: {word}={following}")
                words[index] = f"{word}={ALL}"
            elif (option := options.get(word)) is not None and not option.is_flag:
                is_value = not (option.flag_value == ALL and following.startswith("-"))
        return super().parse_args(ctx, words)


def fabric_options(function: Callable[..., int]) -> Callable[..., int]:
    for option in (
        click.option(
            TRACE_OPTION,
            metavar="[=TOPIC,...]",
            help=f"Print every step, or those of: {', '.join(TRACE_TOPICS)}.",
        ),
        click.option(
            AWKWARD_OPTION,
            metavar="[=KIND,...]",
            help=f"Behave in legal but unusual ways: {', '.join(AWKWARD_KINDS)}.",
        ),
        click.option("--suppress", multiple=True, metavar="KIND[:FUNCTION]", help="Ignore these findings."),
        click.option(
            "--sanitize", is_flag=True, default=None, help="Find the RDMA mistakes that hardware hides."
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
        click.option("--seed", type=int, metavar="N", help="Repeat the choices of faults and --awkward."),
        click.option("--fault", multiple=True, metavar="SPEC[@PLACE]", help="See `softhca fault --help`."),
        click.option("--capture-headers", is_flag=True, default=None, help="Leave the payload out."),
        click.option("--capture-at", metavar="PLACE", help="Capture only there."),
        click.option("--capture", metavar="FILE", help="Write every packet to a file for Wireshark."),
        click.option(
            "--listen", metavar="ADDRESS|INTERFACE", help="Put node 1 on the real network, as RoCE v2."
        ),
        click.option("--link", metavar="|".join(LINKS), help="InfiniBand (the default) or RoCE v2 ports."),
        click.option("--slowdown", type=float, metavar="N", help="Links carry 1/N of their true rates."),
        click.option("--sm", metavar="|".join(MANAGERS), help="The subnet manager (default builtin)."),
        click.option(
            "--topology", metavar="FILE|fat-tree:K", help="Saved output of ibnetdiscover, or a fat tree."
        ),
        click.option("--devices", type=int, metavar="N", help="Adapters on each node (default 1)."),
        click.option("--nodes", type=int, metavar="N", help="Nodes behind one switch (default 2)."),
    ):
        function = option(function)
    return function


def given_options(options: dict[str, Any]) -> dict[str, Any]:
    """Returns the options that the user has typed, as keywords for `Fabric`."""
    options |= {name: True for name in ("opfn", "trace", "awkward") if options[name] == ALL}
    return {name: value for name, value in options.items() if value not in (None, ()) and value is not False}
