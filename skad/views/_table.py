"""The rows of a table."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from skad.nn import Architecture, Objective
from skad.synthetic import row_anomalies
from skad.views._view import Plan, View


@dataclass(kw_only=True, eq=False, repr=False)
class TableView(View):
    """Standardised columns through a dense network. Its map is the error of each column.

    Its scaler, and so its scoring, is in float64: a score must not depend on its batch to 1e-7.
    """

    sigma: float | None = 0

    name = "a table"
    unused = ("image_size", "memory", "roi", "asymmetric")
    # Anomalous rows often form a tight cluster, which a network learns from a few members.
    suspects = (6, 3, 3, 3)
    has_frames = False
    anomalies: ClassVar = staticmethod(row_anomalies)

    def default_plan(self, sparse: bool) -> Plan:
        network = Architecture(self.shape, (256,), 32)
        return Plan(network, Objective(), 0.7, 256, lr=7e-3, steps=240, most_epochs=120)

    def reconstructions(self, x: Tensor) -> list[Tensor]:
        """Each is reconstructed once more, which takes it nearer to normal."""
        network = self.network
        first = network(x).reconstructions
        if self.plain:
            return first
        pairs = zip(network.decoders, first, strict=True)
        return [network.decode(decoder, network.encode(r)[0]) for decoder, r in pairs]
