"""RunPod as a provider: pods, and for Ray's workers the checks before they are rented and the wait until they join."""

import time

from seatrial.base.console import Elapsed
from seatrial.base.errors import CheckFailed, CouldNotRun
from seatrial.fleet import ray_layout
from seatrial.fleet.audit import audit
from seatrial.fleet.change import PlannedChange
from seatrial.fleet.pod_ledger import Rental
from seatrial.fleet.pods import NOT_JOINED, Pods

POLL_S = 10


class PodProvider:
    def __init__(self, pods: Pods) -> None:
        self.pods, self.file = pods, pods.file

    def plan(self) -> tuple[dict[str, PlannedChange], list[str]]:
        spec = self.pods.spec if self.pods.spec and self.pods.spec.count else None  # nothing may stop ending them all
        refusals = list(ray_layout.table_refusals(spec)) if spec else []
        if refusals and not self.pods.live:
            return {}, refusals
        try:
            self.pods.refresh()
            head = self.pods.check_head() if spec and spec.ray and not refusals else None
            steps, over_the_cap = self.pods.steps()
        except CouldNotRun as error:
            return {"all pods": PlannedChange("unknown", [str(error)])}, refusals
        if head and head.refusals:
            refusals = head.refusals
        elif head and head.why_unknown:  # ending a pod needs no head
            unknown = PlannedChange("unknown", [head.why_unknown])
            steps = {name: step if step.action == "remove" else unknown for name, step in steps.items()}
        return steps, refusals + over_the_cap

    def apply(self, name: str, step: PlannedChange) -> str:
        if step.action == "remove":
            with Pods.locked(self.file) as pods:
                if any(rental.id is None for rental in pods.live):
                    pods.refresh()
                pods.end([rental for rental in pods.live if rental.name == name], step.reasons[0])
            return f"ended: {step.reasons[0]}"
        count, made = step.facts["count"], list[Rental]()
        is_ray = self.pods.spec is not None and self.pods.spec.ray is not None
        for batch in (1, count - 1) if is_ray and count > 1 else (count,):  # a bad image then costs only one pod
            with Pods.locked(self.file) as pods:
                pods.refresh()
                made += list(pods.add(batch, step.facts["usd_per_hour"], count - len(made) - batch))
            if is_ray:
                self._wait_until_joined({rental.name for rental in made[-batch:]})
        with Pods.locked(self.file) as pods:
            now = [rental for rental in pods.ledger.rentals if rental.name in {new.name for new in made}]
        return "; ".join(f"{rental.name}: {rental}{', joined Ray' if is_ray else ''}" for rental in now)

    def _wait_until_joined(self, names: set[str]) -> None:
        """Wait for new workers, and end those that are late. The lock is free in between, for `fleet.expire`."""
        with Elapsed("joining Ray"):
            while True:
                with Pods.locked(self.file) as pods:
                    why_unchecked = pods.check_workers()
                    pods.end([rental for rental in pods.late() if rental.name in names], NOT_JOINED)
                new = [rental for rental in pods.ledger.rentals if rental.name in names]
                if all(rental.ended or rental.join_by is None for rental in new):
                    break
                time.sleep(POLL_S)
        for rental in new:
            if not rental.ended:
                audit(self.file.name, rental.name, "joined", address=rental.address)
        if ended := [f"{rental.name} was {rental.why_ended}" for rental in new if rental.ended]:
            remedy = "Check the image's Ray and Python, or raise fleet.runpod.ray.join_within."
            advice = f"The last check failed: {why_unchecked}" if why_unchecked else remedy
            raise CheckFailed(f"{'; '.join(ended)}, so it was ended. {advice}")
