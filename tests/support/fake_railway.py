"""Railway's GraphQL API on loopback. graphql-core validates each request against the part of the schema that is below.

It is as awkward as the real one is known to be, and where that is not known it takes the harder case: pages are small,
a new service appears in every environment, two services may share a name, a deployment starts some time after its
patch, and the first one gives the service a region that overrides `numReplicas`.
"""

import copy
import functools
import json
import threading
import uuid
from contextlib import contextmanager

from graphql import GraphQLError, build_schema, execute_sync, parse, validate

from tests.support.threaded_http import QuietHandler, serving_in_thread

TOKEN, PROJECT_TOKEN = "0f6a2c1e-account-token-7d41", "9b3e5d70-project-token-c2a8"
PROJECT, PRODUCTION, STAGING = (str(uuid.UUID(int=number)) for number in (1, 2, 3))
PAGE, DEFAULT_REGION = 2, "us-west2"
SCHEMA = build_schema("""
scalar EnvironmentConfig
scalar EnvironmentVariables
scalar DeploymentMeta
enum DeploymentStatus {
  BUILDING CRASHED DEPLOYING FAILED INITIALIZING NEEDS_APPROVAL QUEUED REMOVED REMOVING SKIPPED SLEEPING SUCCESS WAITING
}
enum DeploymentInstanceStatus { CRASHED CREATED EXITED INITIALIZING REMOVED RESTARTING RUNNING STOPPED }
type PageInfo { hasNextPage: Boolean! endCursor: String }
type Replica { id: String! status: DeploymentInstanceStatus! }
type Deployment {
  id: ID! status: DeploymentStatus! meta: DeploymentMeta deploymentStopped: Boolean! instances: [Replica!]!
}
type Service { id: ID! name: String! }
type ServiceEdge { node: Service! }
type Services { edges: [ServiceEdge!]! pageInfo: PageInfo! }
type ServiceInstance { serviceId: String! latestDeployment: Deployment }
type ServiceInstanceEdge { node: ServiceInstance! }
type ServiceInstances { edges: [ServiceInstanceEdge!]! pageInfo: PageInfo! }
type Environment {
  id: ID!
  name: String!
  config(decryptVariables: Boolean): EnvironmentConfig!
  serviceInstances(first: Int, after: String): ServiceInstances!
}
type EnvironmentEdge { node: Environment! }
type Environments { edges: [EnvironmentEdge!]! pageInfo: PageInfo! }
type Project { id: ID! services(first: Int, after: String): Services! }
input ServiceSourceInput { image: String repo: String }
input ServiceCreateInput {
  projectId: String! environmentId: String name: String source: ServiceSourceInput variables: EnvironmentVariables
}
type Query {
  project(id: String!): Project!
  environment(id: String!, projectId: String): Environment!
  environments(projectId: String!, first: Int, after: String): Environments!
}
type Mutation {
  serviceCreate(input: ServiceCreateInput!): Service!
  environmentPatchCommit(environmentId: String!, patch: EnvironmentConfig, commitMessage: String): String!
  serviceInstanceDeployV2(environmentId: String!, serviceId: String!): String!
}
""")
# The schema calls a patch a scalar, so its keys are checked here.
PATCH_KEYS = {"source": {"image"}, "deploy": {"startCommand", "numReplicas", "multiRegionConfig"}}
# The statuses that a deployment shows at each look, by a word in its image's name.
LIVES = {"missing": ["DEPLOYING", "FAILED"], "exits": ["SUCCESS", "CRASHED"], "slow": ["QUEUED"]}


@functools.cache
def validated(query):
    return (document := parse(query)), validate(SCHEMA, document)


def page_of(nodes, after):
    at = int(after or 0)
    edges = [{"node": node} for node in nodes[at : at + PAGE]]
    return {"edges": edges, "pageInfo": {"hasNextPage": at + PAGE < len(nodes), "endCursor": str(at + PAGE)}}


def merge(config, patch):
    for key, value in patch.items():
        if value is None:
            config.pop(key, None)
        elif isinstance(value, dict):
            merge(config.setdefault(key, {}), value)
        else:
            config[key] = value


class FakeRailway:
    """The project's state. Its methods with Railway's spelling are the schema's resolvers."""

    def __init__(self):
        self.environment_names = {str(uuid.UUID(int=9)): "pr-1", STAGING: "staging", PRODUCTION: "production"}
        self.names, self.configs = {}, {environment: {} for environment in self.environment_names}
        self.deployments, self.starting, self.unlisted = {}, {}, set()
        self.calls, self.faults, self.deploys_on_patch = [], {}, True
        self.theirs = [self.add_service(name, {}) for name in ("db", "cache", "web")]  # so ours are on a later page

    def add_service(self, name, variables):
        self.names[service := str(uuid.uuid4())] = name
        for config in self.configs.values():
            config[service] = {"variables": {key: {"value": value} for key, value in variables.items()}}
        return service

    def ids(self, name):
        return [service for service, own in self.names.items() if own == name]

    def config(self, name, environment=PRODUCTION):
        (service,) = self.ids(name)
        return self.configs[environment][service]

    def deployment(self, name, environment=PRODUCTION):
        return self.deployments[environment, self.ids(name)[0]]

    def running(self, environment=PRODUCTION):
        """Return the image and the replicas of each service's latest deployment."""
        return sorted(
            (self.names[service], found["meta"]["image"], found["replicas"])
            for (place, service), found in self.deployments.items()
            if place == environment
        )

    @property
    def mutations(self):
        return [name for name in self.calls if name in ("Create", "Patch", "Deploy")]

    def project(self, _, id):
        self._require(id == PROJECT)
        listed = [{"id": service, "name": name} for service, name in self.names.items() if service not in self.unlisted]
        return {"id": id, "services": lambda _, first, after: page_of(listed, after)}

    def environments(self, _, projectId, first, after):
        self._require(projectId == PROJECT)
        return page_of([{"id": key, "name": name} for key, name in self.environment_names.items()], after)

    def environment(self, _, id, projectId):
        self._require(projectId == PROJECT and id in self.configs)

        def config(_, decryptVariables=False):
            services = copy.deepcopy(self.configs[id])
            for variable in (own for service in services.values() for own in service["variables"].values()):
                variable["value"] = variable["value"] if decryptVariables and not variable.get("isSealed") else None
            return {"services": services}

        def instances(_, first, after):
            listed = [service for service in self.configs[id] if service not in self.unlisted]
            nodes = [{"serviceId": one, "latestDeployment": lambda _, one=one: self._look(id, one)} for one in listed]
            return page_of(nodes, after)

        return {"id": id, "config": config, "serviceInstances": instances}

    def serviceCreate(self, _, input):
        self._require(input["projectId"] == PROJECT)
        return {"id": self.add_service(input["name"], input["variables"]), "name": input["name"]}

    def environmentPatchCommit(self, _, environmentId, patch, commitMessage):
        configs = self.configs[environmentId]
        for service, change in patch["services"].items():
            assert service not in self.theirs
            self._require(service in self.names and (service in configs or change.pop("isCreated", False)))
            if change.get("isDeleted"):
                del configs[service]
                self.deployments.pop((environmentId, service), None)
                continue
            assert change.keys() <= {*PATCH_KEYS, "variables", "isCreated"}
            assert all(change[key].keys() <= allowed for key, allowed in PATCH_KEYS.items())
            merge(configs.setdefault(service, {"variables": {}}), change)
            if self.deploys_on_patch:
                self.starting[environmentId, service] = 1  # looks until it appears
        return "workflow"

    def serviceInstanceDeployV2(self, _, environmentId, serviceId):
        return self._deploy(environmentId, serviceId)

    def _deploy(self, environment, service):
        config = self.configs[environment][service]
        regions = config["deploy"].setdefault("multiRegionConfig", {DEFAULT_REGION: {"numReplicas": 1}})
        image, replicas = config["source"]["image"], sum(region["numReplicas"] for region in regions.values())
        life = next((list(life) for word, life in LIVES.items() if word in image), ["DEPLOYING", "SUCCESS"])
        self.starting.pop((environment, service), None)
        self.deployments[environment, service] = {
            "id": str(uuid.uuid4()),
            "meta": {"image": image},
            "replicas": replicas,
            "life": life,
            "deploymentStopped": False,
            "variables": {name: variable["value"] for name, variable in config["variables"].items()},
        }
        return self.deployments[environment, service]["id"]

    def _look(self, environment, service):
        if self.starting.get(key := (environment, service)) == 0:
            self._deploy(*key)
        elif key in self.starting:
            self.starting[key] -= 1
        if (found := self.deployments.get(key)) is None:
            return None
        status = found["life"].pop(0) if len(found["life"]) > 1 else found["life"][0]
        instances = [{"status": "RUNNING"}] * found["replicas"] if status == "SUCCESS" else []
        return found | {"status": status, "instances": instances}

    def _require(self, is_allowed):
        if not is_allowed:
            raise GraphQLError("Not Authorized")


class Handler(QuietHandler):
    def do_POST(self):
        """A fault is set for a call's number or its name: a function of this handler and the call itself."""
        fake, request = self.server.fake, json.loads(self.body())
        if self.headers["Authorization"] != f"Bearer {TOKEN}" and self.headers["Project-Access-Token"] != PROJECT_TOKEN:
            return self.answer({"errors": [{"message": "Not Authorized"}], "data": None})

        document, errors = validated(request["query"])
        if errors:
            self.server.bugs += errors
            return self.answer({"errors": [error.formatted for error in errors]}, 400)

        def call():
            result = execute_sync(SCHEMA, document, fake, variable_values=request["variables"])
            self.server.bugs += [error for error in result.errors or () if error.message != "Not Authorized"]
            return result.formatted

        with self.server.lock:
            fake.calls.append(name := request["query"].split()[1].partition("(")[0])
            fault = fake.faults.pop(len(fake.calls), None) or fake.faults.pop(name, None)
            return fault(self, call) if fault else self.answer(call())

    def answer(self, body, status=200, **headers):
        self.reply(status, json.dumps(body).encode(), **headers)


@contextmanager
def fake_railway():
    with serving_in_thread(Handler) as server:
        server.fake, server.lock, server.bugs = FakeRailway(), threading.Lock(), []
        server.fake.url = f"{server.url}/graphql/v2"
        yield server.fake
    assert server.bugs == []  # no request was invalid, and none touched another's service


# What makes an apply quick against this stand-in: MODULE.NAME of `seatrial.fleet`, and its value.
QUICK = {
    "railway.MIN_GAP_S": 0,
    "railway_environment.FIRST_POLL_S": 0.001,
    "railway_environment.LONGEST_POLL_S": 0.002,
    "railway_environment.STAYS_UP_S": 1e-6,
    "railway_environment.SETTLE_S": 0.3,
}


def account(fake, services, **keys):
    return {"project": PROJECT, "api_url": fake.url, "services": services, **keys}
