"""The tasks that look after a box that serves."""

from seatrial.cli.command import Result
from seatrial.cli.pipeline import pipeline


@pipeline
def top(once: bool = False) -> Result:
    """Show each lane's traffic and the box's memory, temperature and events, live."""
    from seatrial.scripts.show_top import show_top

    return show_top(once=once)


@pipeline
def restart(lane: str = "", yes: bool = False) -> Result:
    """Restart one lane, beside its live instance where there is room.

    --lane: The lane to restart, or `gateway`.
    """
    from seatrial.scripts.restart_lane import restart_lane

    return restart_lane(lane, yes=yes)


@pipeline
def watch() -> Result:
    """Keep the live release serving, in the foreground. A rollout starts this in the background."""
    from seatrial.scripts.watch_box import watch_box

    return watch_box()


@pipeline
def prune(keep: int = 2, yes: bool = False) -> Result:
    """Show what old releases and their models take, ask, and free it.

    --yes: Do not ask before deleting.
    """
    from seatrial.scripts.prune_box import prune_box

    return prune_box(keep, yes=yes)


@pipeline
def attach(shape: str = "", context: str = "", namespace: str = "", name: str = "", off: bool = False) -> Result:
    """Have the other commands act on a deployment in a Kubernetes cluster.

    --name: The shape's kubernetes.name. Default: seatrial.
    """
    from seatrial.scripts.attach_cluster import attach_cluster

    return attach_cluster(shape, context, namespace, name, off)


@pipeline
def manifests(shape: str = "", arm: str = "") -> Result:
    """Print a shape's Kubernetes manifests, to commit or to apply with another tool."""
    from seatrial.render.shapefile import choose_shape
    from seatrial.scripts.render_manifests import render_manifests

    return render_manifests(choose_shape("", shape, arm))
