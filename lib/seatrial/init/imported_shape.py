"""A source's servers as one shape: its board, its runtime, its lanes and its gateway."""

import ipaddress
from contextlib import suppress

from seatrial.base.errors import BadInput
from seatrial.base.secrets import API_KEY
from seatrial.box.budget_demands import chosen_gpus
from seatrial.engines.lane_draft import LaneDraft
from seatrial.init.imported_lane import has_own_program, import_lane
from seatrial.init.lane_names import name_lanes
from seatrial.init.launch import Source
from seatrial.init.servers import FoundServer
from seatrial.init.shape_draft import ShapeDraft
from seatrial.init.sizing import Room, lane_spec
from seatrial.runtimes import runs_containers, runtime_for
from seatrial.spec.board import detect_board, load_board, read_machine
from seatrial.spec.shape import MAX_LANES

SHOWN_CAUSES = 20
ON_DEMAND_HOLD_S = 600


def import_shape(source: Source, servers: list[FoundServer], board: str = "") -> ShapeDraft:
    if len(servers) > MAX_LANES:
        raise BadInput(f"{source.description} has {len(servers)} servers, and a shape's limit is {MAX_LANES} lanes.")
    shape = ShapeDraft("", source.description, {}, {}, {}, notes=source.notes)
    _choose_board(shape, source, servers, board)
    room = Room.of(load_board(shape.keys["board"]))
    in_containers = _choose_runtime(shape, servers, room)
    imported = []
    for server in servers:
        try:
            imported.append((server, import_lane(server, room, in_container=in_containers)))
        except BadInput as error:
            source.leave_out_whole(server.launch.label, str(error))
    if not imported:
        causes = "".join(f"\n  - {line}" for line in source.not_carried[:SHOWN_CAUSES])
        needs = "" if servers else " It starts neither `vllm serve` nor `llama-server`."
        raise BadInput(f"No lane could be made of {source.description}.{needs}{causes}")
    shape.lanes = name_lanes([lane for _, lane in imported], [server.launch.names for server, _ in imported])
    shape.name = next(iter(shape.lanes)) if len(shape.lanes) == 1 else "box"
    if source.is_in_boot_order and len(shape.lanes) > 1:
        shape.keys["boot_order"], shape.reasons["boot_order"] = list(shape.lanes), "from depends_on"
    _place_gateway(shape, source, imported)
    shape.not_carried = list(dict.fromkeys([*source.not_carried, *_of_lanes(shape, "not_carried")]))
    shape.to_supply = [*_of_lanes(shape, "to_supply"), *_overfull_shares(shape)]
    shape.notes += _of_lanes(shape, "notes")
    return shape


def _choose_board(shape: ShapeDraft, source: Source, servers: list[FoundServer], given: str) -> None:
    board, reason = given or detect_board(read_machine()), "" if given else "detected"
    wants_gpu = any(server.launch.container and server.launch.container.wants_gpu for server in servers)
    if (wants_gpu or source.gpu_board) and load_board(board).gpu_access == "none":
        if given:
            source.leave_out(
                "", f"its GPUs: the board {given} has none, and an image for CUDA may not start without one"
            )
        else:
            board = source.gpu_board or "cuda"
            reason = "the source uses a GPU, and this machine has none. --board names another"
    shape.keys["board"], shape.reasons["board"] = board, reason


def _choose_runtime(shape: ShapeDraft, servers: list[FoundServer], room: Room) -> bool:
    """Run the lanes as most of them ran, or else as the board does. Return whether that is in containers."""
    contained, own = sum(bool(server.launch.container) for server in servers), sum(map(has_own_program, servers))
    in_containers = contained >= own if contained or own else runs_containers(room.board.runtime)
    if in_containers != runs_containers(room.board.runtime):
        shape.keys["runtime"] = runtime_for(containers=in_containers)
        shape.reasons["runtime"] = f"the source runs {'containers' if in_containers else 'its own programs on the box'}"
    if in_containers and contained < len(servers) - own:
        shape.notes.append("A lane whose source names no image gets the board's. Set its `image` for another version")
    return in_containers


def _place_gateway(shape: ShapeDraft, source: Source, imported: list[tuple[FoundServer, LaneDraft]]) -> None:
    """Give the gateway the port that clients used, on loopback."""
    addresses = [source.listens or _reached_at(server, lane) for server, lane in imported]
    gateway = shape.keys["gateway"] = {}
    if first := next(filter(None, addresses), None):
        host, gateway["port"] = first
        default = "the source's default. Change it if it was told another"
        shape.reasons["gateway.port"] = (
            default if source.listens else "the source's. Stop the old server before the rollout"
        )
        if not _is_loopback(host):
            gateway["bind"] = "127.0.0.1"
            shape.notes.append(
                f"It listened on {host}, and now only this box can reach it. To open it, set gateway.bind and {API_KEY}"
            )
    for (name, lane), address in zip(shape.lanes.items(), addresses, strict=True):
        if address and address[1] != gateway["port"]:
            lane.not_carried.append(
                f"port {address[1]}: clients now ask for {name} at the gateway's port, {gateway['port']}"
            )
    if any(lane.keys.get("on_demand") for lane in shape.lanes.values()):
        gateway["hold_s"] = max(source.hold_s or 0, ON_DEMAND_HOLD_S)
        shape.reasons["gateway.hold_s"] = "how long a request waits for its lane to wake"


def _reached_at(server: FoundServer, lane: LaneDraft) -> tuple[str, int] | None:
    container = server.launch.container
    if container is None or container.is_on_host_network:
        return lane.host, lane.port
    own = next((port for port in container.ports if port.inside == lane.port and port.on_box), None)
    others = [port for port in container.ports if port != own]
    lane.not_carried += [f"the port {port.on_box or port.inside}: only the gateway's is published" for port in others]
    return (own.address or "0.0.0.0", own.on_box) if own and own.on_box else None


def _overfull_shares(shape: ShapeDraft) -> list[str]:
    """Name the lanes that are always on, use the same cards, and ask for more than all of their memory."""
    by_cards: dict[tuple[int, ...], dict[str, float]] = {}
    for name, lane in shape.lanes.items():
        if (spec := lane_spec(lane)).memory_fraction and not spec.on_demand:
            by_cards.setdefault(tuple(chosen_gpus(spec)), {})[name] = spec.memory_fraction
    overfull = [shares for shares in by_cards.values() if sum(shares.values()) > 1]
    return [
        f"{', '.join(shares)}: smaller shares. Their memory_fraction adds up to {sum(shares.values()):.2f}"
        for shares in overfull
    ]


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    return False


def _of_lanes(shape: ShapeDraft, kind: str) -> list[str]:
    """Return the lanes' lines of one kind. A line that several lanes have stands once, after all of their names."""
    owners: dict[str, list[str]] = {}
    for name, lane in shape.lanes.items():
        for line in dict.fromkeys(getattr(lane, kind)):
            owners.setdefault(line, []).append(name)
    return [line if len(names) == len(shape.lanes) else f"{', '.join(names)}: {line}" for line, names in owners.items()]
