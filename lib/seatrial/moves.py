"""The one table of moves: every module and name of a released Seatrial still imports from where it was.

A module that is gone becomes another name for the first of its new homes. A name that a module no longer has is
looked up in its homes, under its new spelling. Seatrial's own code uses none of this.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# The flat modules that went into a package as they were, by that package.
INTO_PACKAGE = {
    "base": "console errors extras files memory_cap paths rows runner sheets signals tables tomlfile verdict waivers",
    "box": "journal measured preflight sampler sensors",
    "checks": "box_checks",
    "cli": "command pipeline",
    "client": "api logprobs metrics",
    "models": "causal_lm checkpoint gguf_writer hub",
    "rollout": "detach",
    "spec": "board release",
}
# Each old module: its new homes, and OLD=NEW for each name that was changed.
MOVES = {name: f"{package}.{name}" for package, names in INTO_PACKAGE.items() for name in names.split()} | {
    "ab.downtime": "ab.deadline",
    "ab.progress": "Progress=ABProgress",
    "ab.rule": "base.stats Rule=DecisionRule",
    "ab.trial": "Trial=ABTrial",
    "accuracy": "probes.accuracy paired_gate=paired_check",
    "adapt.data": "Row=ChatRow",
    "adapt.folder": "models.adapter_folder",
    "adapt.gate_rule": "base.stats quality.words probe_score=share_asserted",
    "adapt.gguf_lora": "models.gguf_lora",
    "adapt.lanes": "checks.adapter_checks rollout.fetch adapter_probes=checks_of_adapters",
    "adapt.redaction": "Rule=RedactionRule",
    "boot": "box.boot checks.board_checks",
    "box": "box.live",
    "box.state": "box.lock",
    "budget": "box.budget box.budget_remedies Pool=MemoryPool",
    "budget_inputs": "box.budget_inputs box.budget_demands",
    "changes": "box.changes box.differences",
    "chat": "models.chat models.chat_turns",
    "compose": "runtimes.compose_file",
    "embedded": "engines.llamacpp_programs",
    "engines.common": "spec.flags Cache=CacheSettings",
    "engines.vllm": "engines.vllm_memory",
    "evidence": "evidence.writer evidence.record",
    "fleet.hosts": "Step=PlannedChange Remembered=KnownHost",
    "fleet.remote": "base.ssh Seen=HostStatus",
    "fleet.targetfile": "fleet.target_types fleet.provider_tables Target=TargetSpec",
    "fleet.wheel": "base.wheel",
    "geometry": "models.geometry models.geometry_families models.geometry_sizes",
    "kv.lanes": "checks.scales_checks rollout.fetch",
    "kv.overlay": "models.overlay",
    "kv.scales": "models.scales",
    "lane_checks": "checks.lane_checks client.messages checks.ranking",
    "provenance": "evidence.provenance base.masking",
    "records": "evidence.reader",
    "render": "render.renderer runtimes.compose engines.common runtimes.process engines.llamacpp_models "
    "spec.lane_paths base.paths gateway.aiohttp_app kept_path=copy_path",
    "report.panels": "Run=RunPanel",
    "research.runs": "Row=Experiment Run=ResearchRun",
    "research.settings": "Settings=ResearchSettings",
    "runtimes.process": "runtimes.process_table",
    "secrets": "base.secrets base.masking",
    "scripts.ab_judge": "ab.summary",
    "scripts.accept_lanes": "checks.acceptance Probe=CheckFunction Probes=CheckList release_probes=release_checks "
    "holding_probes=stability_checks answering_probes=serving_checks "
    "quick_probes=quick_checks slow_probes=slow_checks run_probes=run_checks",
    "scripts.accuracy_bench": "probes.accuracy_tool",
    "scripts.agentic_probe": "probes.agent_sessions",
    "scripts.boot_release": "rollout.restore give_back=restore_and_finish WITHOUT_AN_ANSWER=CHECKS_WITHOUT_A_PROMPT",
    "scripts.check_evidence": "evidence.validation",
    "scripts.eval_gate": "adapt.inputs models.questions Options=GateOptions PROBE_COLUMNS=HEADERS "
    "MAX_PROBES=MAX_QUESTIONS",
    "scripts.export_gguf": "engines.llamacpp_models Exported=ExportedModel",
    "scripts.export_leg_corpus": "adapt.export Options=ExportOptions Exported=ExportedCorpus",
    "scripts.fetch_shape": "rollout.fetch",
    "scripts.gateway": "gateway.body gateway.endpoints gateway.errors gateway.aiohttp_app Lane=LaneRoute",
    "scripts.kv_calibrate": "Options=CalibrateOptions",
    "scripts.load_bench": "probes.load_cell Work=LoadWork Cell=LoadCell",
    "scripts.measure_arm": "ab.measurement ab.arm_runner Turns=ArmRunner",
    "scripts.ncu_sweep": "sweep.measure",
    "scripts.needle_probe": "probes.needle_cell Work=NeedleWork Cell=NeedleCell",
    "scripts.peft_train": "adapt.request Settings=TrainSettings Options=TrainOptions",
    "scripts.plan_budget": "box.budget_plan",
    "scripts.plan_fleet": "fleet.plan fleet.change",
    "scripts.plan_rollout": "rollout.plan",
    "scripts.run_ab": "ab.request ab.steps ab.downtime rollout.request "
    "Contest=ABRequest Past=PastTimings Request=RolloutRequest",
    "scripts.run_adapt": "adapt.steps adapt.stages adapt.request rollout.request "
    "Job=AdaptRequest Request=RolloutRequest",
    "scripts.run_rollout": "rollout.request rollout.steps rollout.fetch render.shapefile "
    "Request=RolloutRequest drive=roll_out_locked",
    "scripts.run_wave": "waves.driver",
    "scripts.show_research": "Progress=ResearchProgress",
    "shape": "spec.shape spec.key_types spec.task_kinds spec.experiments Gateway=GatewaySpec Lane=LaneSpec",
    "shapefile": "render.shapefile render.validation MAX_KEPT_BYTES=MAX_COPIED_BYTES stamp=file_fingerprint",
    "spec.shape": "spec.key_types",
    "state": "box.state box.lock Run=JournalEntry",
    "store": "render.store runtimes.compose_file base.paths",
    "sweep.measure": "Cell=SweepCell",
    "tasks": "task_groups.research task_groups.fleet task_groups.upkeep",
    "waves.attempt": "WATCHDOG=SUPERVISOR",
    "waves.pools": "Pool=WorkerPool",
    "waves.standing": "QueueStanding=QueueStatus Standing=WaveStatus",
}
# Fields and parameters that were renamed, by the module that has them now.
RENAMED_ARGUMENTS = {
    "ab.downtime": "Costs:gates_s=checks_s Costs.rounds_s:ungated=unchecked",
    "ab.progress": "ArmProgress:gate=acceptance",
    "ab.rule": "judge:gates=acceptance",
    "box.preflight": "require_all:kept=copied_files require_files:kept=copied_files",
    "checks.acceptance": "run_checks:probes=checks",
    "engines.llamacpp_models": "gguf_path:stamp=fingerprint",
    "fleet.hosts": "Member:marks=deployed_hashes KnownHost:marks=deployed_hashes",
    "fleet.targetfile": "TargetSpec.queue_of:gate=rules",
    "render.shapefile": "ShapeFile:kept=copied_files ShapeFile:stamps=file_fingerprints",
    "render.store": "store_release:kept=copied_files",
    "rollout.fetch": "prepare_trial:kept=copied_files",
    "rollout.request": "RolloutRequest:kept=copied_files",
    "spec.release": "Release:stamps=file_fingerprints",
    "waves.acceptance": "judge:gate=rules",
}


def old_module(name: str) -> ModuleType:
    """Import `seatrial.NAME` when it is read as an attribute, as it could be once any script was imported."""
    if name not in MOVES:
        raise AttributeError(f"module 'seatrial' has no attribute {name!r}")
    return import_module(f"seatrial.{name}")


class OldNameFinder:
    """The import hook that `seatrial/__init__.py` installs."""

    def find_spec(self, fullname: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        package, _, name = fullname.partition(".")
        if package != "seatrial" or not (name in MOVES or name in RENAMED_ARGUMENTS):
            return None
        spec = PathFinder.find_spec(fullname, path) or ModuleSpec(fullname, None)
        spec.loader = OldNameLoader(fullname, spec.origin or "")
        return spec


class OldNameLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        name = self.name.removeprefix("seatrial.")
        words = MOVES.get(name, "").split()
        homes = [f"seatrial.{word}" for word in words if "=" not in word]
        if self.path:
            super().exec_module(module)
        else:  # the same module object, so that patching it under either name has the same effect
            module = sys.modules[self.name] = import_module(homes[0])
        if words:
            renamed = dict(word.split("=") for word in words if "=" in word)
            vars(module)["__getattr__"] = functools.partial(_find_moved, module, homes, renamed)
        for entry in RENAMED_ARGUMENTS.get(name, "").split():
            _accept_old_argument(module, *entry.replace("=", ":").split(":"))


def _find_moved(module: ModuleType, homes: list[str], renamed: dict[str, str], old_name: str) -> Any:
    name = renamed.get(old_name, old_name)
    is_submodule = "__path__" in vars(module) and PathFinder.find_spec(name, module.__path__)
    if old_name == "__all__":  # for `import *`
        return [*renamed, *(key for home in (module.__name__, *homes) for key in _names(home) if key[0] != "_")]
    for home in () if name.startswith("__") or is_submodule else (module.__name__, *homes):
        if name in _names(home):
            return _names(home)[name]
    raise AttributeError(f"module {module.__name__!r} has no attribute {old_name!r}")


def _names(module: str) -> dict[str, Any]:
    return vars(import_module(module))


def _accept_old_argument(module: ModuleType, path: str, old: str, new: str) -> None:
    def renamed(keywords: dict[str, Any]) -> dict[str, Any]:
        rest = {key: value for key, value in keywords.items() if key != old}
        return rest | {new: keywords[old]} if old in keywords else rest  # `dataclasses.replace` passes both

    *owners, name = path.split(".")
    owner: Any = functools.reduce(getattr, owners, module)
    if isinstance(found := getattr(owner, name), type):
        setattr(found, old, property(lambda self: getattr(self, new), lambda self, value: setattr(self, new, value)))
        if copy := getattr(found, "model_copy", None):
            found.model_copy = lambda self, *, update=None, deep=False: copy(  # type: ignore[attr-defined]
                self, update=renamed(update or {}), deep=deep
            )
        owner, name = found, "__init__"
    function: Callable[..., Any] = getattr(owner, name)

    @functools.wraps(function)
    def accepting_both(*args: Any, **keywords: Any) -> Any:
        return function(*args, **renamed(keywords))

    setattr(owner, name, accepting_both)
