"""Railway's GraphQL API. Each field that is asked for is one that its docs or its CLI use.

Settings are changed only by a patch of one environment. The older `serviceInstanceUpdate` and `serviceDelete` may act
on every environment of the project.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import requests
from pydantic import TypeAdapter, ValidationError
from urllib3 import Retry
from urllib3.exceptions import InvalidHeader

from seatrial.base.errors import CouldNotRun
from seatrial.base.masking import without_quoted
from seatrial.base.secrets import for_header, required
from seatrial.base.tables import clock
from seatrial.fleet.provider_tables import TokenKind

TIMEOUT_S, TRIES, PAGE, MAX_PAGES = 30, 4, 100, 1000
MIN_GAP_S = 0.1  # the lowest plan with a limit by the second allows ten requests
MAX_WAIT_S = 120  # for a rate limit. A longer one ends the run, and says when to try again
TOO_MANY = 429

PAGE_INFO = "pageInfo { hasNextPage endCursor }"
ENVIRONMENTS = f"""query Environments($project: String!, $first: Int, $after: String) {{
  environments(projectId: $project, first: $first, after: $after) {{ edges {{ node {{ id name }} }} {PAGE_INFO} }}
}}"""
SERVICES = f"""query Services($project: String!, $first: Int, $after: String) {{
  project(id: $project) {{ services(first: $first, after: $after) {{ edges {{ node {{ id name }} }} {PAGE_INFO} }} }}
}}"""
INSTANCES = f"""query Instances($project: String!, $environment: String!, $first: Int, $after: String) {{
  environment(id: $environment, projectId: $project) {{
    config(decryptVariables: true)
    serviceInstances(first: $first, after: $after) {{
      edges {{ node {{ serviceId latestDeployment {{ id status meta deploymentStopped instances {{ status }} }} }} }}
      {PAGE_INFO}
    }}
  }}
}}"""
CREATE = "mutation Create($input: ServiceCreateInput!) { serviceCreate(input: $input) { id } }"
PATCH = """mutation Patch($environment: String!, $patch: EnvironmentConfig!, $message: String) {
  environmentPatchCommit(environmentId: $environment, patch: $patch, commitMessage: $message)
}"""
DEPLOY = """mutation Deploy($environment: String!, $service: String!) {
  serviceInstanceDeployV2(environmentId: $environment, serviceId: $service)
}"""


@dataclass(frozen=True)
class RailwayDeployment:
    id: str
    status: str
    image: str | None
    running: int  # replicas

    @classmethod
    def of(cls, body: Mapping[str, Any]) -> RailwayDeployment:
        status = "STOPPED" if body["deploymentStopped"] and body["status"] == "SUCCESS" else body["status"]
        running = sum(replica["status"] == "RUNNING" for replica in body["instances"])
        return cls(body["id"], status, (body["meta"] or {}).get("image"), running)


@dataclass(frozen=True)
class ServiceInstance:
    """A service as it is in one environment."""

    image: str | None
    command: str | None
    variables: dict[str, str | None]  # a sealed one has no value
    replicas: int
    regions: list[str]
    deployment: RailwayDeployment | None  # the latest

    @classmethod
    def of(cls, config: Mapping[str, Any], deployment: Mapping[str, Any] | None) -> ServiceInstance:
        deploy, variables = config.get("deploy") or {}, config.get("variables") or {}
        by_region = (deploy.get("multiRegionConfig") or {}).items()
        regions = {name: own["numReplicas"] for name, own in by_region if own and own.get("numReplicas")}
        return cls(
            (config.get("source") or {}).get("image"),
            deploy.get("startCommand") or None,
            {name: None if own.get("isSealed") else own.get("value") for name, own in variables.items() if own},
            sum(regions.values()) or deploy.get("numReplicas") or 1,  # the regions win where both are given
            sorted(regions),
            RailwayDeployment.of(deployment) if deployment else None,
        )


class RailwayApi:
    def __init__(self, url: str, token_env: str, token_kind: TokenKind) -> None:
        self.url, self.token_env = url, token_env
        token = for_header(token_env, required(token_env, "Railway"))
        is_project = token_kind == "project"
        self._headers = {"Project-Access-Token": token} if is_project else {"Authorization": f"Bearer {token}"}
        self._secrets, self._not_before = {token}, 0.0

    def hide(self, secrets: Iterable[str]) -> None:
        """Keep these out of errors. Railway may quote what it was sent."""
        self._secrets.update(secrets)

    def environments(self, project: str) -> dict[str, str]:
        """Return the name of each environment, by its id."""
        with _expected_form():
            return {node["id"]: node["name"] for node, _ in self._nodes(ENVIRONMENTS, "environments", project=project)}

    def services(self, project: str) -> dict[str, str]:
        """Return the name of each of the project's services, by its id, whichever environments it is in."""
        with _expected_form():
            return {node["id"]: node["name"] for node, _ in self._nodes(SERVICES, "project.services", project=project)}

    def instances(self, project: str, environment: str) -> dict[str, ServiceInstance]:
        """Return the services that are in this environment, by their ids."""
        found, path = {}, "environment.serviceInstances"
        with _expected_form():
            for node, page in self._nodes(INSTANCES, path, project=project, environment=environment):
                config = (page["environment"]["config"].get("services") or {}).get(node["serviceId"]) or {}
                if not config.get("isDeleted"):
                    found[node["serviceId"]] = ServiceInstance.of(config, node["latestDeployment"])
        return found

    def create(self, project: str, environment: str, name: str, variables: dict[str, str]) -> str:
        """Make a service with no image, which runs nowhere until it is patched. Return its id."""
        given = {"projectId": project, "environmentId": environment, "name": name, "variables": variables}
        with _expected_form():
            return str(self._send(CREATE, {"input": given})["serviceCreate"]["id"])

    def patch(self, environment: str, service: str, patch: dict[str, Any], message: str) -> None:
        """Change a service in one environment, all at once. Railway then deploys it."""
        self._send(PATCH, {"environment": environment, "patch": {"services": {service: patch}}, "message": message})

    def deploy(self, environment: str, service: str) -> None:
        self._send(DEPLOY, {"environment": environment, "service": service})

    def _nodes(self, query: str, path: str, **variables: str) -> Iterator[tuple[Any, Any]]:
        """Yield each node of the list at `path`, with the reply that it came in."""
        after = None
        for _ in range(MAX_PAGES):
            page = connection = self._send(query, {**variables, "first": PAGE, "after": after})
            for key in path.split("."):
                connection = connection[key]
            yield from ((edge["node"], page) for edge in connection["edges"])
            if not connection["pageInfo"]["hasNextPage"]:
                return
            if connection["pageInfo"]["endCursor"] in (None, after):
                break
            after = connection["pageInfo"]["endCursor"]
        raise CouldNotRun("Railway's list does not end.")

    def _send(self, query: str, variables: dict[str, Any]) -> Any:
        """Send a request, with retries. A mutation is repeated only after a 429, which says that it was not run."""
        is_query = query.startswith("query")
        for tried in range(TRIES):
            self._wait_for_turn()
            try:
                body = {"query": query, "variables": variables}
                reply = requests.post(
                    self.url, json=body, headers=self._headers, timeout=TIMEOUT_S, allow_redirects=False
                )
            except requests.RequestException as failure:
                error, may_repeat, wait_s = f"No answer from Railway ({type(failure).__name__}).", is_query, None
            else:
                wait_s = _wait_asked_for(reply)
                self._not_before = time.monotonic() + max(wait_s or 0, MIN_GAP_S)
                answer = _json_object(reply)
                if reply.status_code == 200 and answer.get("data") and not answer.get("errors"):
                    return answer["data"]  # with errors, even a part of it cannot be trusted
                error = self._explain(reply, answer)
                may_repeat = reply.status_code == TOO_MANY or (is_query and reply.status_code >= 500)
            if not may_repeat:
                break
            if wait_s is None:
                self._not_before = time.monotonic() + MIN_GAP_S * 4**tried
        raise CouldNotRun(error)

    def _wait_for_turn(self) -> None:
        if (wait_s := self._not_before - time.monotonic()) > MAX_WAIT_S:
            raise CouldNotRun(f"Railway's rate limit is used up. Try again in {clock(wait_s)}.")
        time.sleep(max(wait_s, 0))

    def _explain(self, reply: requests.Response, answer: dict[str, Any]) -> str:
        errors = answer["errors"] if isinstance(answer.get("errors"), list) else []
        said = "; ".join(dict.fromkeys(str(error.get("message")) for error in errors if isinstance(error, dict)))
        said = without_quoted(said, self._secrets)
        is_denied = reply.status_code in (401, 403) or "not authorized" in said.lower()
        remedy = f" Check {self.token_env}, token_kind and the project's id." if is_denied else ""
        return f"Railway answered: {said.rstrip('.') or f'HTTP {reply.status_code} with no data':.300}.{remedy}"


@contextmanager
def _expected_form() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError):
        raise CouldNotRun("Railway's answer is not in the form of its API.") from None


def _json_object(reply: requests.Response) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(answer := reply.json(), dict):
            return answer
    return {}


def _wait_asked_for(reply: requests.Response) -> float | None:
    """Return the seconds until the next request is allowed, if this one used up the limit and the reply says."""
    if reply.status_code != TOO_MANY and reply.headers.get("X-RateLimit-Remaining") != "0":
        return None
    retry_after, reset = reply.headers.get("Retry-After", ""), reply.headers.get("X-RateLimit-Reset", "")
    with suppress(InvalidHeader):
        return Retry().parse_retry_after(retry_after)
    with suppress(ValidationError):
        return max(TypeAdapter(datetime).validate_python(reset).timestamp() - time.time(), 0)
    return None
