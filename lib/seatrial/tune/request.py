"""What a tuning run is asked to do, checked before anything stops."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any

from seatrial.ab.request import waivable_checks
from seatrial.ab.trial import ABTrial, trial_of
from seatrial.base import extras
from seatrial.base.errors import BadInput, suggest
from seatrial.base.files import content_hash
from seatrial.base.waivers import Waiver, read_waivers
from seatrial.box.live import read_box
from seatrial.box.lock import operator
from seatrial.render.renderer import render_release
from seatrial.render.shapefile import ShapeFile, live_or_chosen_shape, vary_shape
from seatrial.spec.experiments import Tune, as_arm
from seatrial.spec.release import Release
from seatrial.tune.space import Point, Space, shown_settings

EXAMPLE = 'space = { "args.parallel" = [1, 2, 4] }'
NOT_TUNED = ("lane", "task", "accept", "aliases", "on_demand", "idle_s")  # they say what the lane is for
TRIED_COMBINATIONS = 30  # with a value that is not valid alone


@dataclass
class TuneRequest:
    source: ShapeFile
    lane: str
    space: Space
    runtime: str = ""
    adopt: bool = False
    waivers: list[Waiver] = field(default_factory=list)

    @classmethod
    def of(cls, board: str = "", shape: str = "", runtime: str = "", *, adopt: bool = False) -> TuneRequest:
        source, live_runtime = live_or_chosen_shape(read_box().live, board, shape)
        tune, chats = source.shape.tune, [name for name, lane in source.shape.lanes.items() if lane.kind.is_chat]
        if not tune.space:
            raise BadInput(f"{source.path}: tune.space: missing. Add a table [tune], with a line such as `{EXAMPLE}`.")
        if tune.lane not in chats and (tune.lane or len(chats) != 1):
            raise BadInput(f"{source.path}: tune.lane: name the chat lane to tune. {suggest(tune.lane, chats)}")
        if fixed := [key for key in tune.space if key.partition(".")[0] in NOT_TUNED]:
            raise BadInput(f"{source.path}: tune.space.{fixed[0]}: it is not a setting that can be tuned. Remove it.")
        extras.require("tune", "optuna")
        request = cls(source, tune.lane or chats[0], Space.of(tune.space), runtime or live_runtime, adopt)
        if request.space.count == 1 and request.incumbent_point is not None:
            raise BadInput(f"{source.path}: tune.space: it has only the lane's own values. Add others to try.")
        return request

    def waiving(self, checks: Sequence[str], reason: str, approver: str = "") -> TuneRequest:
        releases = [self.base_trial.releases[self.lane], *chain(*self.example_releases.values())]
        self.waivers = read_waivers(checks, reason, approver or operator(), waivable_checks(self.base_trial, releases))
        return self

    @property
    def settings(self) -> Tune:
        return self.source.shape.tune

    @property
    def challenger(self) -> str:
        """The best trial's name in the A/B."""
        return f"{self.lane}-tuned"

    @cached_property
    def examples(self) -> dict[str, list[ShapeFile]]:
        """For each key and each of its values, a valid shape that has it. A value without one is a mistake."""
        return {key: [self.example({key: value}) for value in values] for key, values in self.space.values.items()}

    @cached_property
    def example_releases(self) -> dict[str, list[Release]]:
        runtime = self.base_trial.releases[self.lane].runtime
        return {key: [render_release(example, runtime) for example in shapes] for key, shapes in self.examples.items()}

    @cached_property
    def incumbent_point(self) -> Point | None:
        """Where the lane as it is written lies in the space, if it does."""
        lane = self.source.shape.lanes[self.lane]
        by_key = [[example.shape.lanes[self.lane] for example in shapes] for shapes in self.examples.values()]
        return tuple(lanes.index(lane) for lanes in by_key) if all(lane in lanes for lanes in by_key) else None

    @cached_property
    def base_trial(self) -> ABTrial:
        """The work and the rule of every trial, which suit each value of the space."""
        every = list(chain(*self.examples.values()))
        others = [example for example in every if example.hash != self.source.hash] or every
        narrowest = min(others, key=lambda example: example.shape.lanes[self.lane].context)
        sources = {self.lane: self.source, self.challenger: narrowest}
        return trial_of(self.source, self.lane, sources, self.runtime, max_hours=self.settings.max_hours)

    @cached_property
    def key(self) -> str:
        """The hash of what is searched and how it is measured. The limits of trials and time may change."""
        trial, shape = self.base_trial, self.source.shape
        services = [service.hash for service in trial.releases[self.lane].services.values()]
        # These cover the files that the space names, such as an adapter that has been trained again since.
        services += [release.services[self.lane].hash for release in chain(*self.example_releases.values())]
        files = [content_hash(content) for content in self.source.copied_files.values()]
        tables = shape.model_dump(include={"lanes", "limits", "ab"}, exclude_defaults=True)
        asked = [asdict(question) for question in trial.questions]
        return content_hash(
            [services, files, tables, self.lane, [*self.space.values.items()], trial.work.traffic, asked]
        )

    def varied(self, name: str, settings: dict[str, Any]) -> ShapeFile:
        return vary_shape(self.source, name, as_arm(self.lane, settings))

    def trial_against(self, name: str, variation: ShapeFile) -> ABTrial:
        """Return the A/B of the incumbent and one variation."""
        base = self.base_trial
        return replace(
            base,
            sources={self.lane: self.source, name: variation},
            releases={self.lane: base.releases[self.lane], name: render_release(variation, self.runtime)},
            rule=replace(base.rule, arms=[self.lane, name]),
        )

    def example(self, settings: dict[str, Any]) -> ShapeFile:
        """Return a valid shape with these settings: alone if it can, and else with values of the space's other keys."""
        rng, problem = random.Random(0), None
        for attempt in range(TRIED_COMBINATIONS if len(self.space.values) > len(settings) else 1):
            others = {other: rng.choice(values) for other, values in self.space.values.items()} if attempt else {}
            try:
                return self.varied(self.challenger, others | settings)
            except BadInput as error:
                problem = problem or error
        raise BadInput(f"{self.source.path}: tune.space: {shown_settings(settings)}: {problem}")
