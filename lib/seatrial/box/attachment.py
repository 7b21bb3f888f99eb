"""What a home's commands act on: its box, or one deployment in a cluster. That never changes by accident."""

from seatrial.base.cluster import ClusterTarget, KubectlFailed, remember, remembered, use
from seatrial.base.errors import BadInput, CouldNotRun
from seatrial.box.lock import lock_holder
from seatrial.box.state import load_state
from seatrial.spec.release import Release

OWN_HOME = "Or give it a SEATRIAL_HOME of its own."


def look_at(release: Release) -> None:
    """Act on the release's box or cluster for this command alone."""
    use(release.cluster.target if release.cluster else None)


def attach_for(release: Release) -> None:
    """Attach an unused home to the release's cluster. Refuse if the home acts on something else."""
    wanted, current = release.cluster.target if release.cluster else None, remembered()
    if current and wanted != current:
        where, flags = (wanted, f"--shape {release.source}") if wanted else ("this box", "--off")
        problem = f"{release.name} is for {where}, and this home is attached to {current}"
        raise BadInput(f"{problem}.\nRun `seatrial attach {flags}` first. {OWN_HOME}")
    if wanted != current:
        attach(wanted)
    use(wanted)


def attach(cluster: ClusterTarget | None) -> None:
    """Nothing is lost by this: a cluster keeps its own state, and the box's must be empty."""
    if cluster:
        use(None)
        if (state := load_state()).live or state.run or lock_holder():
            raise BadInput(f"This home serves on its box. Run `seatrial down` before it acts on a cluster. {OWN_HOME}")
        if not cluster.has_namespace():
            raise CouldNotRun(f"The context {cluster.context} has no namespace {cluster.namespace}. Create it first.")
        use(cluster)
        try:
            load_state()
        except KubectlFailed as error:
            raise CouldNotRun(
                f"{error}\nCheck the namespace's name, and that you have Seatrial's Role in it."
            ) from None
    remember(cluster)
