"""What some work costs, in µs."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Cost:
    kernels: float = 0.0  # the device's time in the attention's own kernels, which a trial can measure
    around: float = 0.0  # its time in copies, projections and summaries, and in waiting for cuDNN's plans
    host: float = 0.0  # the host's time to queue it all, before `Device.host` scales that. A CPU has none
    doubt: float = 0.0  # by how much `kernels` may be off

    @property
    def time(self) -> float:
        """The price."""
        return self.kernels + self.around

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.kernels + other.kernels, self.around + other.around, self.host + other.host, self.doubt + other.doubt
        )

    def __mul__(self, share: float) -> "Cost":
        return Cost(share * self.kernels, share * self.around, share * self.host, share * self.doubt)

    def aside(self) -> "Cost":
        """As work that no trial runs."""
        return Cost(around=self.time, host=self.host)


FREE = Cost()
