"""What a release needs of a GPU board and its disks. Each failure gives the command that fixes it."""

import os
import re
import shutil
from collections import defaultdict
from pathlib import Path

import psutil

from seatrial.base import paths, runner
from seatrial.base.errors import CheckFailed, NotJudged
from seatrial.base.files import GIB
from seatrial.base.verdict import Finding, passes_if
from seatrial.box import page_cache
from seatrial.box.budget import MemoryPool, predict
from seatrial.box.budget_demands import lacking_gpus, read_demands, summarize_lane
from seatrial.engines import ENGINES
from seatrial.engines.common import known_image
from seatrial.runtimes import RUNTIMES
from seatrial.runtimes.common import ImageNeeds
from seatrial.spec.board import read_machine
from seatrial.spec.release import Release

TEGRA_RELEASE = Path("/etc/nv_tegra_release")
JETSON_LINUX = re.compile(r"R(\d+) \(release\), REVISION: ([\d.]+)")
POWER_MODES = Path("/etc/nvpmodel.conf")
LEAST_DRIVER = {13: 580, 12: 525, 11: 450}  # by CUDA's major version
LEAST_JETSON_LINUX = {13: 38, 12: 36, 11: 34}
JETPACK = {13: 7, 12: 6, 11: 5}
COMPATIBILITY_SWITCHES = ("NVIDIA_DISABLE_REQUIRE", "VLLM_ENABLE_CUDA_COMPATIBILITY")
LARGE_FRACTION = 0.2  # a lane of this share may be refused for memory that only caches hold
# An AGX Orin is reported to prefill 3.9 times as fast at MAXN as at 30 W, and to take 40 minutes for 1M tokens at MAXN.
FULL_POWER_CONTEXT = 800_000
SPARE_DISK_GIB = 1


def driver(release: Release, images: dict[str, ImageNeeds]) -> Finding:
    """Compare the driver, or else the JetPack, with the CUDA version of each lane's image."""
    listed = runner.attempt(["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]) or ""
    version = re.match(r"(\d+)[\d.]*", listed.strip())
    jetson = JETSON_LINUX.search(TEGRA_RELEASE.read_text()) if TEGRA_RELEASE.exists() else None
    figures = {"driver": version and version[0], "jetson_linux": jetson and f"{jetson[1]}.{jetson[2]}"}
    names = {"driver": figures["driver"], "Jetson Linux": figures["jetson_linux"]}
    found = " and ".join(f"{name} {value}" for name, value in names.items() if value)
    if not (known := version or jetson):
        raise NotJudged("neither nvidia-smi nor /etc/nv_tegra_release gives the driver's version")
    least = LEAST_DRIVER if version else LEAST_JETSON_LINUX
    needed = {name: needs.cuda_major or 0 for name, needs in images.items() if needs.cuda_major in least}
    needed = {name: cuda for name, cuda in needed.items() if not _runs_on_older_drivers(release.services[name].env)}
    for name, cuda in needed.items():
        if int(known[1]) < least[cuda]:
            problem = f"{release.services[name].image} is built for CUDA {cuda} and needs driver {LEAST_DRIVER[cuda]}"
            fix = f"Run `sudo ubuntu-drivers install nvidia:{LEAST_DRIVER[cuda]}` or its equivalent, and reboot."
            if jetson:
                fix = f"Flash JetPack {JETPACK[cuda]} with `sdkmanager`."
            other = f"Or set lanes.{name}.image to one for an older CUDA."
            other += "" if jetson else " With CUDA's forward compatibility, waive this check."
            return Finding("fail", f"{problem}, but this box has {found}. {fix} {other}", figures)
    if images and not needed:
        raise NotJudged(f"the box has {found}, and the images' CUDA version is not known")
    return Finding("pass", f"{found}, enough for CUDA {max(needed.values())}" if needed else found, figures)


def _runs_on_older_drivers(env: dict[str, str]) -> bool:
    return any(env.get(switch, "0") != "0" for switch in COMPATIBILITY_SWITCHES)


def toolkit(release: Release) -> Finding | None:
    try:
        found = RUNTIMES[release.runtime].gpu_access(release.board)
    except CheckFailed as error:
        return Finding("fail", str(error))
    return Finding("pass", found) if found else None


def gpus(release: Release) -> Finding | None:
    """Require the cards that lanes name, and enough of them for their parallelism."""
    count, is_asked = len(read_machine().gpus) or 1, False
    for name, lane in release.shape.lanes.items():
        cache = ENGINES[lane.engine].cache(lane, True)
        if not cache.may_use_other_boxes and (lacking := lacking_gpus(name, lane, cache, count)):
            return Finding("fail", f"{lacking}. `nvidia-smi -L` lists the box's.")
        is_asked |= bool(lane.gpus) or cache.gpu_count > 1
    return Finding("pass", f"the box has {count}") if is_asked else None


def power_mode(release: Release) -> Finding | None:
    wanted = release.board.power_mode
    found = re.search(r"Power Mode: *(\S+)", runner.attempt(["nvpmodel", "-q"]) or "", re.IGNORECASE)
    if found is None:
        if wanted:
            raise NotJudged("`nvpmodel -q` does not give it")
        return None
    mode, figures = found[1], {"mode": found[1]}
    if wanted is None or mode.startswith(wanted):
        return Finding("pass", mode, figures)
    modes = POWER_MODES.read_text(errors="replace") if POWER_MODES.exists() else ""
    listed = re.search(rf"^< POWER_MODEL ID=(\d+) NAME={re.escape(wanted)} >", modes, re.MULTILINE)
    fix = f"Run `sudo nvpmodel -m {listed[1] if listed else 0}`, and reboot if it asks."
    longest = max(lane.context for lane in release.shape.lanes.values())
    if longest >= FULL_POWER_CONTEXT:
        return Finding("fail", f"in {mode}, a prompt of {longest:,} tokens may take hours and time out. {fix}", figures)
    return Finding("pass", f"{mode}. Warning: the board can be several times as fast in {wanted}. {fix}", figures)


def drop_caches(release: Release) -> Finding | None:
    if not release.board.unified_memory:
        return None
    if page_cache.try_to_drop():
        return Finding("pass", "Seatrial may drop the page cache")
    problem = "Seatrial may not drop the page cache, whose memory CUDA counts as used"
    detail = f"{problem}. Run `{page_cache.command_that_allows_it()}`"
    total_gib = release.board.memory_gib or psutil.virtual_memory().total / GIB
    lanes = predict(read_demands(release), MemoryPool(total_gib, 0)).lanes.values()
    if max(lane.needs_gib or lane.holds_gib or 0 for lane in lanes) < LARGE_FRACTION * total_gib:
        raise NotJudged(f"no lane is known to be large, so this may do no harm: {detail}")
    return Finding("fail", detail)


def disk(release: Release, images: dict[str, ImageNeeds]) -> Finding | None:
    """Compare each disk's free space with all that must be fetched onto it."""
    lanes = release.shape.lanes
    fetches = {
        f"the image {release.services[name].image}": (needs.folder, needs.pull_gib) for name, needs in images.items()
    }
    for name, lane in lanes.items():  # lanes may share a model
        variant = f" as {lane.quantization}" if lane.quantization else ""
        fetches[f"{lane.gguf_file or lane.model_id}{variant}"] = (paths.hub(), summarize_lane(release, name).fetch_gib)
    unknown = [what for what, (_, gib) in fetches.items() if gib is None]
    by_disk = defaultdict[int, list[tuple[Path, float]]](list)
    for folder, gib in fetches.values():
        if gib != 0:
            by_disk[nearest_existing(folder).stat().st_dev].append((nearest_existing(folder), gib or 0))
    details, is_enough = [], True
    for needs in by_disk.values():
        needed_gib, free_gib = sum(gib for _, gib in needs) + SPARE_DISK_GIB, shutil.disk_usage(needs[0][0]).free / GIB
        folders = " and ".join(dict.fromkeys(str(folder) for folder, _ in needs))
        details.append(f"the disk of {folders} needs {needed_gib:.1f} GiB, and has {free_gib:.1f} free")
        is_enough &= needed_gib <= free_gib
    if is_enough and unknown:
        raise NotJudged(f"the size of {', '.join(unknown)} is unknown. Besides that, {'; '.join(details)}")
    fix = (
        "Free some, as with `docker image prune --all`. Or move SEATRIAL_CACHE or Docker's data-root to a larger disk."
    )
    return Finding(passes_if(is_enough), "; ".join(details) + ("" if is_enough else f". {fix}")) if details else None


def images_of(release: Release) -> dict[str, ImageNeeds]:
    """Return what each lane's image needs. Lanes without one are left out."""
    by_image, found = dict[str, ImageNeeds | None](), {}
    for name, lane in release.shape.lanes.items():
        service = release.services[name]
        if (image := service.image or "") not in by_image:
            by_image[image] = RUNTIMES[release.runtime].image_needs(
                service, known_image(image, ENGINES[lane.engine].KNOWN_IMAGES)
            )
        if needs := by_image[image]:
            found[name] = needs
    return found


def nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if os.path.exists(path))  # noqa: PTH110  (it may be unreadable)
