"""A seeded operator, who changes the box and kills its processes."""

import itertools
import json
import random
import subprocess
import time
from collections import Counter
from contextlib import suppress

import psutil
import requests

from bench.soak.lanes import BROKEN_MARK, FAST_TOKEN_S, LANES, SOUND_MARKS, Lanes, script
from bench.soak.traffic import Kill, Traffic
from seatrial.base.errors import SeatrialError
from seatrial.box.live import read_box, rollback_target
from seatrial.box.state import load_state
from seatrial.box.watcher import watcher_status
from seatrial.client.api import is_healthy
from seatrial.render.store import stored_releases
from seatrial.runtimes.process_table import is_alive
from seatrial.scripts.show_status import show_status
from seatrial.spec.replicas import lane_name
from seatrial.watch.back_off import CRASH_WINDOW_S, MAX_CRASHES
from tests.support.servers import wait_until

HOLD_S = 900  # longer than a tuning run, through which three of the lanes wait
HEAL_S = 240
SHARE_WITH_A_KILL = 0.5  # of the commands
# What a command may exit with, besides its usual codes, after each kind of kill. A restart or a restore that loses the
# lane which it has just booted gives 4, and leaves that lane to the watcher.
CODES_AFTER = {None: [], "watcher": [], "command": [-9], "lane": [1, 3, 4], "gateway": [1, 3]}
AB = {"gen_tokens": 16, "concurrency": 1, "depth_tokens": 300}


class NotHealed(Exception):
    pass


def running_watcher():
    if (found := watcher_status()).state != "running" or not found.pid:
        raise NotHealed(f"the watcher is {found.state}")
    return psutil.Process(found.pid)


class Operator:
    def __init__(self, box, seed):
        self.box, self.lanes = box, Lanes(box)
        self.rng, self._kill_rng = random.Random(seed), random.Random(f"kills {seed}")
        self.tuning_spans = []  # when each tuning run began and ended
        self.victims = []  # the kinds of process that may be killed now
        self.done, self.kills, self.faults, self.adoptions = Counter(), [], [], 0
        self._marks, self._key_names = itertools.cycle(SOUND_MARKS), (f"key-{number}" for number in itertools.count())
        self._watchers = []  # those that it has started
        first = dict.fromkeys(LANES, next(self._marks))
        box.run("rollout", "--shape", self._shape(first))
        box.run("rollout", "--shape", self._shape(first | {"chat": next(self._marks)}), "--yes")  # for a rollback
        self._keys = [self._add_key()]
        self.traffic = Traffic(box.url, self._keys[0][1])

    def roll_out(self):
        marks = self._live_marks() | dict.fromkeys(self.rng.sample(LANES, self.rng.choice([1, 2])), next(self._marks))
        if self._command("rollout", "--shape", self._shape(marks, *self._way()), "--yes") == 0:
            self._expect("a rollout", self._live_marks(), marks)

    def roll_out_broken(self):
        marks = self._live_marks() | {self.rng.choice(LANES): BROKEN_MARK}
        self._command("rollout", "--shape", self._shape(marks, *self._way()), "--yes", codes=[1], kind="broken rollout")
        if BROKEN_MARK in self._live_marks().values():
            raise NotHealed("a broken release went live")

    def roll_back(self):
        wanted = rollback_target().hash
        if self._command("rollback", "--yes") == 0:
            self._expect("a rollback", load_state().live, wanted)

    def tune(self, *flags):
        marks = [next(self._marks), next(self._marks)]
        scripts = [script(marks[0], FAST_TOKEN_S), script(marks[1], 0.05)]
        tune = {"lane": "tuned", "space": {"env.FAKE": [*map(json.dumps, scripts)]}}
        path = self._shape(self._live_marks(), replicas=len(read_box().live.replicas_of("chat")), ab=AB, tune=tune)
        before, began = self._live_marks(), time.monotonic()
        self._command("tune", "--shape", path, "--yes", *flags, codes=[0, 3], kill_within_s=60)
        self.tuning_spans.append((began, time.monotonic()))
        if flags and self._live_marks() != before:
            self.adoptions += 1
            before = before | {"tuned": marks[0]}
        self._expect("a tuning run", self._live_marks(), before)

    def tune_and_adopt(self):
        self.tune("--adopt")

    def restart(self):
        lane, before = self.rng.choice(LANES), {seen.pid for seen in read_box().observed}
        if self._command("restart", "--lane", lane, "--yes", kill_within_s=4) == 0:
            old = [seen.pid for seen in read_box().observed if lane_name(seen.name) == lane and seen.pid in before]
            self._expect("a restart", [*filter(None, old)], [])

    def prune(self):
        keep = self.rng.choice([1, 2])
        if self._command("prune", "--keep", keep, "--yes", kill_within_s=2) == 0:  # one more may be for a rollback
            self._expect("a prune", stored_releases()[keep + 2 :], [])

    def change_key(self):
        """Move the clients to a new key, and remove the one before their last."""
        self._keys.append(self._add_key())
        self.traffic.key = self._keys[-1][1]
        self.done["keys"] += 1
        if len(self._keys) > 2:
            name, key = self._keys.pop(0)
            self.box.run("keys.remove", "--name", name)
            if requests.get(f"{self.box.url}/v1/models", headers={"Authorization": f"Bearer {key}"}).status_code != 401:
                self.faults.append(f"the removed key {name} still works")

    def kill(self, command=None):
        """Return the kind of process that was killed, if any."""
        victims = [victim for victim in self.victims if command or victim != "command"]
        victim = self._kill_rng.choice([victim for victim in victims if not self.done[f"kill {victim}"]] or victims)
        if victim == "command":
            command.kill()
        elif victim == "watcher":
            self._kill_watcher()
        elif not (victim := self._kill_service(victim == "gateway")):
            return None
        self._say(f"killed the {victim}")
        self.done[f"kill {victim}"] += 1
        return victim

    def wait_until_sound(self):
        """The box must heal by itself."""
        deadline = time.monotonic() + HEAL_S
        while True:
            self._note_gateway()
            try:
                if (status := show_status()).exit_status() == 0:
                    return
                why = status.text()
            except SeatrialError as error:
                why = str(error)
            if time.monotonic() > deadline:
                raise NotHealed(f"the box has not healed in {HEAL_S} s:\n{why}")
            time.sleep(0.2)

    def _way(self):
        """Return a strategy and a count of replicas. Replacing replicas in turn lets users in before the commit."""
        return self.rng.choice([("auto", 1), ("auto", 2), ("replace", 1)])

    def _shape(self, marks, strategy="auto", replicas=1, **keys):
        lanes = {name: self.lanes.marked(name, mark) for name, mark in marks.items()}
        lanes["chat"]["replicas"] = replicas
        return self.box.shape(lanes, gateway={"hold_s": HOLD_S}, rollout={"strategy": strategy}, **keys)

    def _live_marks(self):
        return self.traffic.history[self.traffic.note_live()]

    def _add_key(self):
        name = next(self._key_names)
        return name, self.box.run("keys.add", "--name", name)["key"]

    def _command(self, *argv, codes=(0,), kind="", kill_within_s=12):
        """Run a command, and perhaps kill something meanwhile. Return its exit code."""
        kind, is_kill_due = kind or argv[0], self.rng.random() < SHARE_WITH_A_KILL
        kill_at, deadline = time.monotonic() + self.rng.uniform(0.3, kill_within_s), time.monotonic() + HOLD_S
        self._say(kind)
        with (self.box.folder / "commands.log").open("a+") as log:
            start, command = log.tell(), self.box.start(*argv, stdout=log, stderr=log)
            while command.poll() is None:
                if is_kill_due and time.monotonic() > kill_at:
                    is_kill_due, victim = False, self.kill(command)
                    codes = [*codes, *CODES_AFTER[victim]]
                if time.monotonic() > deadline:
                    command.kill()
                    raise NotHealed(f"{kind} has not ended in {HOLD_S} s")
                self._note_gateway()
                time.sleep(0.05)
            log.seek(start)
            said = log.read()
        self._say(f"{kind} exited with {command.returncode}")
        self.done[kind] += 1
        if command.returncode not in codes or "Traceback" in said:
            self.faults.append(f"{kind} exited with {command.returncode}: {said[-600:]}")
        return command.returncode

    def _expect(self, what, found, wanted):
        if found != wanted:
            self.faults.append(f"{what} left {found}, and not {wanted}")

    def _kill_service(self, is_gateway):
        """Return the kind of service that was killed, if one runs that the watcher would not give up on."""
        recent = Counter(kill.victim for kill in self.kills if time.monotonic() - kill.began < CRASH_WINDOW_S)
        running = [seen for seen in read_box().observed if seen.running and (seen.name == "gateway") == is_gateway]
        running = [seen for seen in running if recent[lane_name(seen.name)] < MAX_CRASHES - 3]
        share = self._kill_rng.random()
        if not running:
            return None
        seen = sorted(running, key=lambda seen: seen.instance)[int(share * len(running))]
        with suppress(psutil.NoSuchProcess):
            process, kill = psutil.Process(seen.pid), Kill(lane_name(seen.name), time.monotonic())
            process.kill()
            wait_until(lambda: not is_alive(process))
            kill.ended = time.monotonic()
            self.kills.append(kill)
            return "gateway" if is_gateway else "lane"
        return None

    def _kill_watcher(self):
        """Start the next as systemd would."""
        process = running_watcher()
        process.kill()
        wait_until(lambda: not is_alive(process))
        time.sleep(1)
        self._watchers = [watcher for watcher in self._watchers if watcher.poll() is None]
        with (self.box.folder / "watchers.log").open("a") as log:
            self._watchers.append(self.box.start("watch", stdout=log, stderr=subprocess.STDOUT))

    def _note_gateway(self):
        dead = [kill for kill in self.kills if kill.victim == "gateway" and kill.is_back_at > time.monotonic()]
        if dead and is_healthy(f"{self.box.url}/health"):
            dead[0].is_back_at = time.monotonic()

    def _say(self, text):
        print(
            f"{time.strftime('%H:%M:%SZ', time.gmtime())}  {time.monotonic():.1f} s  {self.box.runtime}: {text}",
            flush=True,
        )
