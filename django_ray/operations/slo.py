"""Burn rates: how fast failed attempts consume the error budget."""

from dataclasses import dataclass

from django_ray import conf
from django_ray.monitoring import rollups
from django_ray.monitoring.rollups import DAY, HOUR

WINDOWS = {"1h": HOUR, "6h": 6 * HOUR, "3d": 3 * DAY}
MONTH = 30 * DAY
# This rate consumes 2% of a month's budget in an hour, and all of it in 50 hours.
CRITICAL_BURN_RATE = 14.4


@dataclass(frozen=True)
class BurnRate:
    """The error rate and budget consumption of one window."""

    window: str
    succeeded: int
    failed: int
    error_rate: float
    #: The error rate as a multiple of what the target allows.
    burn_rate: float
    status: str
    #: The fraction of a month's budget that this window spent.
    budget_used: float
    #: The fraction that a whole month like this window would spend.
    projected_monthly: float
    #: Seconds that a full budget lasts at this rate.
    exhausted_in: float | None


@dataclass(frozen=True)
class SloStatus:
    """The burn rate of each window. `status` is that of the highest rate."""

    target: float
    windows: dict[str, BurnRate]
    status: str

    @property
    def budget_minutes(self) -> float:
        """A month's budget, as minutes in which every attempt fails."""
        return (1 - self.target) * MONTH / 60


def slo_status(target: float | None = None, *, queue: str | None = None) -> SloStatus:
    """Return the burn rates for `target`, the fraction of attempts that should succeed."""
    parse = conf.SETTING_FIELDS["SLO_TARGET"].metadata["parse"]
    effective_target = conf.get_config().slo_target if target is None else parse(target)
    starts = [rollups.get_window_start(seconds, by_task=False) for seconds in WINDOWS.values()]
    windows = {
        window: _compute_burn_rate(window, succeeded, failed, effective_target)
        for window, (succeeded, failed) in zip(
            WINDOWS, rollups.count_outcomes(starts, queue), strict=True
        )
    }
    return SloStatus(
        effective_target,
        windows,
        _classify_burn_rate(max(burn.burn_rate for burn in windows.values())),
    )


def _compute_burn_rate(window: str, succeeded: int, failed: int, target: float) -> BurnRate:
    error_rate = failed / (succeeded + failed) if failed else 0.0
    # Round away float error (1 - 0.999 != 0.001), so that a rate on a threshold equals it.
    rate = float(f"{error_rate / (1 - target):.9g}")
    return BurnRate(
        window,
        succeeded,
        failed,
        error_rate,
        burn_rate=rate,
        status=_classify_burn_rate(rate),
        budget_used=rate * WINDOWS[window] / MONTH,
        projected_monthly=rate,
        exhausted_in=MONTH / rate if rate else None,
    )


def _classify_burn_rate(burn_rate: float) -> str:
    if burn_rate >= CRITICAL_BURN_RATE:
        return "CRITICAL"
    return "WARNING" if burn_rate > 1 else "HEALTHY"
