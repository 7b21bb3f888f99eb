"""When to try a service again, and when to stop trying. Pure."""

import math
from dataclasses import dataclass, field

FAILED_DELAYS_S = (2, 5, 15, 45)  # after each try in a row that fails. One more is the last
CRASH_WINDOW_S = 600
FREE_CRASHES = 3  # in that window. Each later one doubles the delay, from a second
MAX_CRASHES = 10  # then it pauses for a window. One client's bad request must not end a lane for good


@dataclass
class BackOff:
    failures: int = 0  # in a row
    crashes: list[float] = field(default_factory=list)  # when it died or hung, having served
    retry_at: float = 0
    why_given_up: str | None = None

    def is_due(self, now: float) -> bool:
        return now >= self.retry_at

    def is_given_up(self, now: float) -> bool:
        return bool(self.why_given_up) and not self.is_due(now)

    def crashed(self, now: float) -> None:
        self.crashes = [*(at for at in self.crashes if now - at < CRASH_WINDOW_S), now]
        if len(self.crashes) >= MAX_CRASHES:
            minutes, self.retry_at = CRASH_WINDOW_S // 60, now + CRASH_WINDOW_S
            self.why_given_up = f"it has died or hung {MAX_CRASHES} times in {minutes} minutes, and rests for as long"
        elif len(self.crashes) > FREE_CRASHES:
            self.retry_at = now + 2 ** (len(self.crashes) - FREE_CRASHES - 1)

    def failed(self, now: float) -> None:
        self.failures += 1
        if self.failures > len(FAILED_DELAYS_S):
            self.retry_at, self.why_given_up = math.inf, f"{self.failures} tries in a row have failed"
        else:
            self.retry_at, self.why_given_up = now + FAILED_DELAYS_S[self.failures - 1], None

    def is_back(self) -> None:
        self.crashes = [] if self.why_given_up else self.crashes
        self.failures, self.retry_at, self.why_given_up = 0, 0, None
