"""The colours of `softhca draw --load`.

The link that holds a job back is the one that needs longest for its traffic. So a direction's load is its
traffic divided by its rate, and a 1X link stands out among 4X links that have carried the same bytes.
"""

from typing import NamedTuple

from softhca.cli.links import BITS_PER_BYTE, Direction, Json, directions
from softhca.cli.picture.arrangement import port_key
from softhca.cli.picture.markup import TEXT_COLOUR
from softhca.fabric.rates import Speed, Width, data_rate


class Shade(NamedTuple):
    background: str
    text: str
    line_width: float


# Each shade is darker and wider than the one before, so the order does not depend on seeing colours.
SHADES = (
    Shade("#d3e88a", TEXT_COLOUR, 1.5),
    Shade("#7fcdaa", TEXT_COLOUR, 2.2),
    Shade("#2fa5c4", TEXT_COLOUR, 3),
    Shade("#2260b0", "white", 4),
    Shade("#12124f", "white", 5),
)
# A direction below this share of both the highest load and the most traffic gets no colour. That leaves out
# those that carry only acknowledgements or management packets.
IDLE_SHARE = 0.02
PERCENT_PER_SHADE = 100 // len(SHADES)


def busy_time(direction: Direction) -> float:
    """The seconds that its bytes take at the link's capacity, or without one, on hardware."""
    link = direction.link
    true_rate = data_rate(Width["X" + link["width"].removesuffix("X")], Speed[link["speed"]])
    return float(direction.sent * BITS_PER_BYTE / (link["capacity"] or true_rate))


class LoadScale:
    def __init__(self, status: Json) -> None:
        ranked = sorted(directions(status), key=busy_time, reverse=True)
        self.longest = busy_time(ranked[0]) if ranked else 0
        few_bytes = IDLE_SHARE * max((one.sent for one in ranked), default=0)
        self.busy = {
            port_key(one.sender): one
            for one in ranked
            if one.sent > few_bytes or self.share(one) > IDLE_SHARE
        }
        """The directions that get a colour, by their sending ports, the busiest first."""

    def share(self, direction: Direction) -> float:
        return busy_time(direction) / self.longest if self.longest else 0

    def shade(self, direction: Direction) -> Shade:
        """It goes by the percentage that the legend prints."""
        percent = max(round(self.share(direction) * 100), 1)
        return SHADES[(percent - 1) // PERCENT_PER_SHADE]
