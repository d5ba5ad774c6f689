"""When in doubt, try exact: finds apps that fail on a rounded model, as by checking its hash."""

from dataclasses import dataclass, replace

# Exact rounds must have worked where rounded ones failed this often, for that to be the cause.
_STRIKES = 2


@dataclass(frozen=True)
class Probation:
    """The state of one model. It stops mattering once a rounded round has worked.

    Attributes
    ----------
    is_exact
        Whether the model travels exactly, because its last rounded round failed.
    strikes
        How often an exact round has then worked.
    """

    has_passed: bool = False
    is_exact: bool = False
    strikes: int = 0

    @property
    def is_for_good(self) -> bool:
        return self.strikes >= _STRIKES

    def after_failure(self) -> "Probation":
        """Clients all failed or changed nothing, or the strategy kept its model."""
        return self if self.has_passed else replace(self, is_exact=True)

    def after_success(self) -> "Probation":
        """The model has moved. If that took exact values, try rounding once more."""
        if not self.is_exact:
            return replace(self, has_passed=True)
        strikes = min(self.strikes + 1, _STRIKES)
        return replace(self, is_exact=strikes == _STRIKES, strikes=strikes)
