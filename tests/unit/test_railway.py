import json
import re
import time
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest

from seatrial.base import paths
from seatrial.base.errors import BadInput, CheckFailed, CouldNotRun, NeedsPerson
from seatrial.fleet import railway as railway_api
from seatrial.fleet.railway import RailwayApi
from seatrial.fleet.targetfile import load_target
from seatrial.scripts.plan_fleet import plan_fleet
from seatrial.scripts.reconcile_fleet import reconcile_fleet
from seatrial.scripts.render_report import render_report
from seatrial.scripts.show_fleet import show_fleet
from tests.support.fake_railway import PRODUCTION, PROJECT, PROJECT_TOKEN, STAGING, TOKEN, account, fake_railway
from tests.support.targets import write_target

API = {"api": {"image": "api:1"}}


def actions():
    return {name: step.action for name, step in plan_fleet().services.items()}


def audited():
    return [json.loads(line)["event"] for line in (paths.home() / "audit.jsonl").read_text().splitlines()]


def error_in_a_200(message, *, is_run=False):
    return lambda handler, call: handler.answer(
        {"data": call()["data"] if is_run else None, "errors": [{"message": message}]}
    )


@pytest.fixture
def serving(railway):
    railway.declare(API)
    assert reconcile_fleet().verdict == "pass"
    return railway


def test_a_services_life(railway, monkeypatch):
    monkeypatch.setenv("DATABASE", "first-secret-value")
    api = {"image": "api:1", "command": ["serve", "a b; c"], "secrets": ["DATABASE"], "replicas": 3}
    api["env"] = {"PORT": 80, "API_KEY": "${{shared.API_KEY}}"}
    railway.declare({"api": api})
    assert (actions(), railway.mutations, paths.home().exists()) == ({"main/api": "add"}, [], False)
    assert reconcile_fleet().changed == ["main/api"]
    assert (railway.running(), railway.running(STAGING)) == ([("api", "api:1", 3)], [])
    assert railway.config("api")["deploy"]["startCommand"] == "serve 'a b; c'"
    assert railway.deployment("api")["variables"].items() > {"PORT": "80", "DATABASE": "first-secret-value"}.items()
    assert list(railway.config("api", STAGING)["variables"]) == ["SEATRIAL_FLEET"]

    before = railway.mutations
    assert (reconcile_fleet().changed, show_fleet().verdict, railway.mutations) == ([], "pass", before)

    monkeypatch.setenv("DATABASE", "second-secret-value")
    railway.declare({"api": api | {"image": "api:2", "command": [], "region": "europe-west4-drams3a"}})
    assert plan_fleet().services["main/api"].reasons == [
        "image api:1 -> api:2",
        "the command differs",
        "region us-west2 -> europe-west4-drams3a",
        "variable DATABASE differs",
    ]
    assert reconcile_fleet().verdict == "pass"
    assert railway.running() == [("api", "api:2", 3)]
    assert railway.deployment("api")["variables"]["DATABASE"] == "second-secret-value"
    render_report(Path("report.html"))
    assert "main/api" in Path("report.html").read_text()

    write_target()
    with pytest.raises(BadInput, match="removing main/api needs --yes"):
        reconcile_fleet()
    assert (reconcile_fleet(yes=True).verdict, railway.running(), actions()) == ("pass", [], {})
    assert audited() == ["create", "patch", "patch", "patch", "delete"]
    written = "".join(path.read_text() for top in (paths.home(), paths.evidence()) for path in top.rglob("*.*"))
    assert not re.search(f"{TOKEN}|secret-value", written)

    railway.declare(API)  # the project still has it, for its other environments
    assert (reconcile_fleet().verdict, railway.running(), len(railway.ids("api"))) == ("pass", [("api", "api:1", 1)], 1)


@pytest.mark.parametrize(
    ("edit", "drift"),
    [
        (lambda fake: fake.config("api")["source"].update(image="other"), "image other -> api:1"),
        (lambda fake: fake.config("api")["deploy"].update(startCommand="sh"), "the command differs"),
        (
            lambda fake: fake.config("api")["deploy"]["multiRegionConfig"].update(eu={"numReplicas": 2}),
            "replicas 3 -> 1",
        ),
        (lambda fake: fake.deployment("api").update(life=["CRASHED"]), "its latest deployment is CRASHED"),
        (lambda fake: fake.deployment("api").update(deploymentStopped=True), "its latest deployment is STOPPED"),
        (lambda fake: fake.deployment("api").update(replicas=0), "0 of 1 replicas run"),
        (lambda fake: fake.deployment("api").update(meta={"image": "api:0"}), "its latest deployment runs api:0"),
        (lambda fake: fake.configs[PRODUCTION].pop(fake.ids("api")[0]), "it was deleted on Railway"),
    ],
)
def test_drift_is_shown_makes_a_saved_plan_stale_and_is_repaired(serving, edit, drift):
    plan_fleet(out="plan.json")
    edit(serving)
    assert (show_fleet().verdict, plan_fleet().services["main/api"].drift) == ("fail", [drift])
    with pytest.raises(CheckFailed, match="Plan again"):
        reconcile_fleet(saved_plan="plan.json")
    assert (reconcile_fleet().verdict, show_fleet().verdict) == ("pass", "pass")
    assert serving.running() == [("api", "api:1", 1)]


def test_a_saved_plan_is_applied_unless_its_table_has_changed(railway):
    railway.declare(API)
    plan_fleet(out="plan.json")
    for changed in ({"services": {"api": {"image": "api:2"}}}, {"services": API, "environment": "staging"}):
        railway.declare(**changed)
        with pytest.raises(CheckFailed, match="Plan again"):
            reconcile_fleet(saved_plan="plan.json")
    railway.declare(API)
    assert reconcile_fleet(saved_plan="plan.json").changed == ["main/api"]


def test_a_variable_from_the_dashboard_is_deleted_only_with_yes_and_a_sealed_one_never(serving):
    variables = serving.config("api")["variables"]
    variables |= {"DEBUG": {"value": "1"}, "KEPT": {"value": "x", "isSealed": True}}
    with pytest.raises(BadInput, match="removing the variable DEBUG of main/api needs --yes"):
        reconcile_fleet()
    assert (reconcile_fleet(yes=True).verdict, sorted(variables)) == ("pass", ["KEPT", "SEATRIAL_FLEET"])
    serving.declare({"api": {"image": "api:1", "env": {"KEPT": "y"}}})
    assert "KEPT is sealed" in plan_fleet().refusals[0]


@pytest.mark.parametrize(("image", "verdict"), [("missing", "fail"), ("exits", "fail"), ("slow", "inconclusive")])
def test_the_old_deployments_success_does_not_pass_a_new_one_and_nothing_goes_on_after_it(serving, image, verdict):
    serving.declare({"api": {"image": image}, "next": {"image": "next:1"}}, deploy_within="500ms")
    applied = reconcile_fleet()
    assert (applied.verdict, applied.untouched, actions()["main/api"]) == (verdict, ["main/next"], "change")


def test_a_patch_that_starts_no_deployment_is_followed_by_one(serving, monkeypatch):
    monkeypatch.setattr("seatrial.fleet.railway_environment.DEPLOY_STARTS_WITHIN_S", 0)
    serving.deploys_on_patch = False
    serving.declare({"api": {"image": "api:1", "env": {"A": "1"}}})
    assert (reconcile_fleet().verdict, serving.deployment("api")["variables"]["A"]) == ("pass", "1")


def test_a_readonly_fleet_and_a_name_that_another_has_are_refused(railway):
    for keys, message in (
        ({"services": API, "readonly": True}, "readonly"),
        ({"services": {"DB": API["api"]}}, "did not make"),
    ):
        railway.declare(**keys)
        with pytest.raises(CheckFailed, match=message):
            reconcile_fleet(yes=True)
    assert railway.mutations == []


@pytest.mark.parametrize(
    "fault",
    [
        lambda handler, call: call(),
        lambda handler, call: (call(), handler.answer({}, 502)),
        error_in_a_200("Problem processing request", is_run=True),
        lambda handler, call: handler.answer({}, 429, Retry_After=0),
    ],
)
def test_a_lost_reply_makes_no_second_service(railway, fault):
    railway.declare(API)
    railway.faults["Create"] = fault
    assert (reconcile_fleet().verdict, len(railway.ids("api"))) == ("pass", 1)


def made_but_not_listed(railway):
    railway.declare(API)
    railway.faults["Create"] = lambda handler, call: railway.unlisted.add(call()["data"]["serviceCreate"]["id"])
    assert reconcile_fleet().verdict == "inconclusive"


def test_a_service_that_is_listed_late_is_waited_for(railway, monkeypatch):
    monkeypatch.setattr("seatrial.fleet.railway_environment.SETTLE_S", 60)
    made_but_not_listed(railway)
    railway.faults[len(railway.calls) + 25] = lambda handler, call: (railway.unlisted.clear(), handler.answer(call()))
    assert (reconcile_fleet().verdict, len(railway.ids("api")), railway.faults) == ("pass", 1, {})


def test_a_service_that_appears_after_it_was_given_up_never_runs_and_is_removed(railway):
    made_but_not_listed(railway)
    assert reconcile_fleet().verdict == "pass"
    railway.unlisted.clear()
    assert sorted(actions().values()) == ["keep", "remove"]
    assert (reconcile_fleet(yes=True).verdict, actions()) == ("pass", {"main/api": "keep"})
    assert railway.running() == [("api", "api:1", 1)]


def test_anothers_service_of_the_same_name_is_not_taken_for_a_lost_one(railway):
    railway.declare(API)
    railway.faults["Create"] = lambda handler, call: railway.theirs.append(railway.add_service("api", {}))
    assert reconcile_fleet().verdict == "inconclusive"
    time.sleep(0.3)
    with pytest.raises(CheckFailed, match="did not make"):
        reconcile_fleet()
    write_target()
    assert (reconcile_fleet(yes=True).verdict, railway.mutations) == ("pass", ["Create"])


def test_two_environments_share_a_service_and_each_is_removed_alone(railway, monkeypatch):
    monkeypatch.setenv("STAGING_TOKEN", PROJECT_TOKEN)
    keys = {"environment": "Staging", "token_env": "STAGING_TOKEN", "token_kind": "project"}
    accounts = {"main": account(railway, API), "test": account(railway, {"api": {"image": "api:2"}}, **keys)}
    write_target(fleet={"railway": accounts})
    assert (reconcile_fleet().verdict, len(railway.ids("api"))) == ("pass", 1)
    assert (railway.running(), railway.running(STAGING)) == ([("api", "api:1", 1)], [("api", "api:2", 1)])
    write_target(fleet={"railway": {"renamed": accounts["main"]}})
    assert reconcile_fleet(yes=True).changed == ["test/api"]
    assert (railway.running(), railway.running(STAGING)) == ([("api", "api:1", 1)], [])
    write_target(fleet={"railway": {"a": accounts["main"], "b": accounts["main"] | {"environment": PRODUCTION}}})
    with pytest.raises(BadInput, match="same service as a/api"):
        plan_fleet()


def test_a_service_that_moves_is_removed_only_once_its_successor_runs(serving):
    serving.declare({"api": {"image": "missing"}}, environment="staging")
    assert (reconcile_fleet(yes=True).verdict, serving.running()) == ("fail", [("api", "api:1", 1)])
    serving.declare(API, environment="staging")
    assert (reconcile_fleet(yes=True).verdict, serving.running(), len(serving.running(STAGING))) == ("pass", [], 1)


@pytest.mark.parametrize("call", ["Environments", "Services", "Instances"])
def test_an_error_beside_data_leaves_the_services_unknown_and_untouched(serving, call):
    serving.faults[call], before = error_in_a_200("Problem processing request", is_run=True), serving.mutations
    applied = reconcile_fleet(yes=True)
    assert (applied.exit_status(), applied.outcome) == (3, "Nothing can be done for: main/api.")
    assert serving.mutations == before


def test_an_error_that_quotes_a_secret_is_masked(railway, monkeypatch):
    monkeypatch.setenv("PIN", "4711")
    railway.declare({"api": {"image": "api:1", "secrets": ["PIN"]}})
    railway.faults["Patch"] = error_in_a_200(f"Bad value 4711 for {TOKEN}")
    assert reconcile_fleet().checks[0].detail == "Railway answered: Bad value [secret] for [secret]."


def test_a_service_that_cannot_be_reached_any_more_is_unknown_until_it_is_forgotten(serving, monkeypatch):
    monkeypatch.setenv("RAILWAY_API_TOKEN", "revoked")
    assert "Check RAILWAY_API_TOKEN" in plan_fleet().text()
    with pytest.raises(BadInput, match="not a service that has left"):
        reconcile_fleet(forget="main/api")
    write_target()
    assert "--forget 'main/api'" in plan_fleet().text()
    assert (reconcile_fleet(forget="main/api").verdict, len(serving.running())) == ("pass", 1)


def test_a_damaged_ledger_stops_the_plan(serving):
    (load_target().folder / "services.json").write_text("{")
    with pytest.raises(NeedsPerson, match="may still be billing"):
        plan_fleet()


def test_rate_limits_are_waited_for_unless_they_are_long(railway, monkeypatch):
    slept, api = [], RailwayApi(railway.url, "RAILWAY_API_TOKEN", "account")
    monkeypatch.setattr(time, "sleep", slept.append)
    soon = (datetime.now(timezone.utc) + timedelta(seconds=100)).isoformat().replace("+00:00", "Z")
    railway.faults[1] = lambda handler, call: handler.answer({}, 429, Retry_After=50)
    railway.faults[2] = lambda handler, call: handler.answer(call(), X_RateLimit_Remaining=0, X_RateLimit_Reset=soon)
    assert len(api.services(PROJECT)) == 3
    assert slept[1:] == pytest.approx([50, 100], abs=20)
    railway.faults["Services"] = lambda handler, call: handler.answer({}, 429, Retry_After=3000)
    with pytest.raises(CouldNotRun, match=r"Try again in 0:(50|49)"):
        api.services(PROJECT)
    assert len(railway.calls) == 4


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"project": "my-project"}, "the project's id"),
        ({"environment": "prod"}, "no environment named 'prod'"),
        ({"token_env": "UNSET_TOKEN"}, "needs the secret UNSET_TOKEN"),
        ({"api_url": "http://example.com"}, "must start with https"),
        ({"services": {"api": {"image": "i", "variables": {}}}}, "write them as `env`"),
        ({"services": {"api": {"image": "i", "env": {"API_KEY": "typed"}}}}, "a target holds no secret"),
        ({"services": {"api": {"image": "i", "secrets": ["TEMPLATE"]}}}, "as a reference"),
        ({"services": {"api": API["api"], "API": API["api"]}}, "only in letter case"),
    ],
)
def test_a_mistake_in_a_table_is_named(railway, monkeypatch, keys, message):
    monkeypatch.setenv("TEMPLATE", "a${{db.PASSWORD}}")
    railway.declare(**{"services": API} | keys)
    with pytest.raises(BadInput, match=message):
        plan_fleet()


def test_the_stand_in_rejects_a_query_that_the_schema_does_not_allow(monkeypatch):
    monkeypatch.setenv("RAILWAY_API_TOKEN", TOKEN)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(railway_api, "SERVICES", railway_api.SERVICES.replace("id name", "id title"))
    with pytest.raises(AssertionError), fake_railway() as fake, pytest.raises(CouldNotRun, match="field 'title'"):
        RailwayApi(fake.url, "RAILWAY_API_TOKEN", "account").services(PROJECT)


def test_a_service_that_left_two_environments_at_once_is_removed_from_both(serving):
    serving.declare({"api": {"image": "missing"}}, environment="staging")
    assert reconcile_fleet(yes=True).outcome.startswith("Changed: none. Unfinished")
    serving.declare({})
    assert (reconcile_fleet(yes=True).verdict, serving.running(), serving.running(STAGING)) == ("pass", [], [])


def test_a_service_in_a_deleted_environment_can_be_forgotten_by_the_name_in_the_plan(serving):
    del serving.configs[PRODUCTION]
    serving.declare(API, environment="staging")
    assert reconcile_fleet().verdict == "inconclusive"
    label = re.search("--forget '(.+)'", plan_fleet().text())[1]
    assert (label[:24], reconcile_fleet(forget=label).verdict) == ("main/api (in production,", "pass")


def test_an_environment_in_which_another_has_set_up_our_service_is_refused(serving):
    serving.config("api", STAGING)["source"] = {"image": "theirs:9"}
    serving.declare(API, environment="staging")
    with pytest.raises(CheckFailed, match="someone else has set it up"):
        reconcile_fleet(yes=True)


@pytest.mark.parametrize("is_gone", [False, True])
def test_a_service_that_one_list_misses_is_still_deleted(serving, is_gone):
    (service,) = serving.ids("api")
    serving.unlisted.add(service)
    if is_gone:
        del serving.configs[PRODUCTION][service]
    serving.declare({})
    assert (reconcile_fleet(yes=True).verdict, service in serving.configs[PRODUCTION]) == ("pass", False)


def test_no_service_is_removed_while_an_account_cannot_be_read(serving):
    write_target(fleet={"railway": {"other": account(serving, {}, project=STAGING)}})
    assert (reconcile_fleet(yes=True).untouched, len(serving.running())) == (["main/api"], 1)


def test_an_account_without_a_name_or_with_a_pasted_token_is_explained(railway):
    write_target(fleet={"railway": account(railway, API)})
    with pytest.raises(BadInput, match=r"\[fleet.railway.main\]"):
        plan_fleet()
    railway.declare(API, token_env=TOKEN)
    with pytest.raises(BadInput, match="not the key itself") as refused:
        plan_fleet()
    assert TOKEN not in str(refused.value)
