"""Print a shape's Kubernetes manifests, for those who commit them. It does not ask the cluster.

    python scripts/render_manifests.py --shape prod.toml > prod.yaml

No Secret is printed: the first lines name those to create. Applying the rest runs none of Seatrial's checks.
"""

from dataclasses import dataclass

from seatrial.base import paths
from seatrial.base.cluster import Manifest
from seatrial.base.errors import BadInput
from seatrial.base.shared_files import config_map_of
from seatrial.box.attachment import look_at
from seatrial.box.preflight import require_key_if_exposed
from seatrial.cli import command
from seatrial.gateway.routes import Routes
from seatrial.models.hub_lookup import hub_token
from seatrial.render.renderer import render_release
from seatrial.render.shapefile import ShapeFile, choose_shape
from seatrial.render.store import write_copies
from seatrial.runtimes import kubernetes
from seatrial.runtimes.common import route_table
from seatrial.runtimes.compose_file import as_yaml
from seatrial.runtimes.kubernetes_fetch import fetch_job, token_secret_name, volume_models
from seatrial.runtimes.kubernetes_objects import claim_object, instance_objects, object_name, spec_of


@dataclass
class Manifests(command.Result):
    release: str
    secrets: dict[str, list[str]]  # those that must be created, each with its keys
    objects: list[Manifest]

    def text(self) -> str:
        lines = [f"# Release {self.release}, rendered by Seatrial. Edit the shape, not this file."]
        lines += [f"# It needs a Secret named {name}, with {', '.join(keys)}." for name, keys in self.secrets.items()]
        return "\n".join([*lines, *(f"---\n{as_yaml(manifest).rstrip()}" for manifest in self.objects)])


def render_manifests(source: ShapeFile) -> Manifests:
    release = render_release(source, "kubernetes")
    require_key_if_exposed(release)
    look_at(release)
    write_copies(source.copied_files)
    spec, by_lane = spec_of(release), volume_models(release)
    for name, models in by_lane.items():
        if spec.upload_models or not all(model.hub_files() for model in models):
            problem = (
                "its model is local, must be converted, or was not found on the hub, so only a rollout can copy it in"
            )
            raise BadInput(f"{source.path}: lanes.{name}.model: {problem}. Name a repository in the engine's format.")
    cluster, models = spec.target, list(dict.fromkeys(model for own in by_lane.values() for model in own))
    table = route_table(release, {name: (name, kubernetes.lane_url(release.services[name])) for name in release.lanes})
    routes = config_map_of(cluster, paths.routes_file(), Routes(table, url=release.url).encode())
    objects = [*([] if spec.claim else [claim_object(cluster, spec)]), fetch_job(cluster, release, models), routes]
    objects += [each for service in release.services.values() for each in instance_objects(cluster, release, service)]
    needed = {name: [key for key in each.secrets if each.secrets[key]] for name, each in release.services.items()}
    secrets = {object_name(cluster, name): keys for name, keys in needed.items() if keys}
    secrets |= {token_secret_name(cluster): ["HF_TOKEN"]} if hub_token() else {}
    return Manifests(
        release.hash, secrets, [*{(each["kind"], each["metadata"]["name"]): each for each in objects}.values()]
    )


def main(argv: list[str] | None = None) -> int:
    args = command.parser(__doc__, "shape", "arm").parse_args(argv)
    return command.run(lambda: render_manifests(choose_shape("", args.shape, args.arm)), args.json)


if __name__ == "__main__":
    raise SystemExit(main())
