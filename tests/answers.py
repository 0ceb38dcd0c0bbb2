"""Compares what programs/answers prints under Linux and on a node. docs/linux.md lists what may differ."""

import re

from harness import PROGRAMS, ROOT, run

FEWEST_QUESTIONS = 190


def build(folder):
    program, sources = folder / "answers", (PROGRAMS / "answers").glob("*.c")
    run("gcc", "-Wall", "-Werror", "-o", program, *sources, "-libverbs", "-lrdmacm")
    return program


def parse(printed):
    return dict(line.split(": ", 1) for line in printed.splitlines())


def documented_differences(heading):
    """The answers of Linux and of softhca, by question."""
    section = (ROOT / "docs/linux.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `(.+?)` \| (.+?) \| (.+?) \|", section, re.MULTILINE)
    return {question: (linux, ours) for question, linux, ours in rows}


def compare(printed_by_linux, program, node, device, *headings):
    """The answers must differ exactly as the tables under `headings` say."""
    linux = parse(printed_by_linux)
    ours = parse(run(program, device, node.address, env=node.environment()).stdout)
    assert list(ours) == list(linux)
    assert len(linux) >= FEWEST_QUESTIONS
    expected = {}
    for heading in headings:
        expected |= documented_differences(heading)
    found = {
        question: (linux[question], answer) for question, answer in ours.items() if answer != linux[question]
    }
    assert found == expected, set(found.items()) ^ set(expected.items())
