"""Everything that goes wrong. Each fault heals by itself, and says whom it may fairly harm."""

from simulation import scheduler, standby, storage, yarn
from yarn_gpu.v1.job_pb2 import END_REASON_OUT_OF_MEMORY, END_REASON_YARN_PREEMPTED
from yarn_gpu_scheduler.core.model.resources import NOTHING

# Short steps of the protocol, which a fault at a random time would rarely hit.
MOMENTS = (
    "launch",
    "claim",
    "admit",
    "start",
    "fence",
    "save",
    "pause",
    "signal",
    "upload",
    "write",
    "record",
    "stop",
    "finish",
)
# Around each lease and timeout.
_LENGTHS_S = ((0.5, 6), (0.5, 6), (6, 17), (6, 17), (17, 35), (6, 35), (35, 70))
_LAST_FAULT_S = 50
# A fault returns this if it happens only later, and is counted then.
_LATER = "later"
# No running job may suffer from these.
HARMLESS = (
    "scheduler_killed",
    "scheduler_doomed",
    "scheduler_doomed",
    "scheduler_paused",
    "scheduler_cut_off",
    "resource_manager_restarts",
    "stream_reset",
    "messages_repeated",
    "clock_steps",
)
# These are harmless too, but need a standby.
FAILOVER = (
    "scheduler_frozen",
    "scheduler_cut_from_database",
    "database_away",
    "scheduler_hands_over",
    "standby_killed",
)
# These are harmless within the default timeouts.
RIDDEN_OUT = (
    "storage_outage",
    "safe_mode",
    "quota_full",
    "storage_answer_lost",
    "master_paused",
    "worker_paused",
    "node_freezes",
)
HARMFUL = (
    # Those that leave ranks behind are the likeliest to break a promise, and so come thrice.
    *["master_killed", "master_paused", "master_cut_from_scheduler", "node_cut_off"] * 3,
    *["worker_paused", "messages_late", "link_cut"] * 3,
    "worker_killed",
    "rank_crashes",
    "rank_crashes",
    "rank_hangs",
    "worker_out_of_memory",
    "node_loses_power",
    "node_manager_dies",
    "resource_manager_forgets",
    "yarn_preempts",
    "driver_dies",
    "launch_answer_lost",
    "checkpoint_torn",
    "outcome_torn",
    "gpu_breaks",
    "others_fill_a_node",
)
_MIXED = 2 * (HARMLESS + RIDDEN_OUT) + HARMFUL


class Faults:
    def __init__(self, world, only=()):
        self.world, self.rng, self.yarn = world, world.rng, world.yarn
        self.active = 0
        self.outcomes_to_tear = 0
        self._armed = []
        self._frozen = set()
        rng = self.rng
        kinds = rng.choice((HARMLESS + RIDDEN_OUT, 2 * RIDDEN_OUT, HARMFUL, *[_MIXED] * 3))
        # A few kinds at a time meet each other more often than all of them would.
        self._kinds = list(only) or rng.sample(kinds, rng.randint(2, 8))
        if world.has_standby and not only:
            self._kinds += rng.sample((*FAILOVER, "scheduler_killed", "scheduler_paused"), 3)
        for _ in range(rng.randint(1, 5)):
            if rng.random() < 0.7:
                self._armed.append([rng.choice(MOMENTS), rng.randrange(3)])
            else:
                world.clock.after(rng.uniform(2, 20), self._inject, None)
        if rng.random() < 0.5:
            # Then only leases end what is left behind.
            self.yarn.sluggish = True
            world.clock.after(2 * _LAST_FAULT_S, setattr, self.yarn, "sluggish", False)
        world.clock.after(_LAST_FAULT_S, self.stop)

    @property
    def _scheduler_host(self):
        return self.world.scheduler.host

    def stop(self):
        self._kinds = []
        for each in self.world.schedulers:
            each.cancel_crash()
        self.outcomes_to_tear = self.yarn.launches_to_lose = self.world.storage.answers_to_lose = 0

    def moment(self, name, application):
        for armed in self._armed:
            if armed[0] == name:
                armed[1] -= 1
                if armed[1] == -1:
                    delay_s = self.rng.choice((0, 0, 0.03, 0.3))
                    self.world.clock.after(delay_s, self._inject, application)

    def _inject(self, application):
        if not self._kinds:
            return
        rng, live = self.rng, [c for c in self.yarn.containers if c.running]
        application = application or (live and rng.choice(live).application) or None
        own = [container for container in live if container.application is application]
        self.master = next((c for c in own if c.worker is None), None)
        self.worker = rng.choice([c for c in own if c.worker is not None] or [None])
        self.any = rng.choice(own or [None])
        self.node = self.any.node if self.any else rng.choice(list(self.yarn.nodes.values()))
        self.seconds = rng.uniform(*rng.choice(_LENGTHS_S))
        kind = rng.choice(self._kinds)
        if not (subject := getattr(self, kind)()):
            self.world.clock.after(rng.uniform(0, 2), self._inject, None)
            return
        if subject != _LATER:
            self.world.count(kind.replace("_", " "), f"{subject}, {self.seconds:.1f} s")
        if rng.random() < 0.7:
            # Recovery is where most bugs live.
            delay_s = rng.choice((0, rng.uniform(0, 3), rng.uniform(0, 3), self.seconds))
            self.world.clock.after(delay_s, self._inject, application)

    def _for_a_while(self, undo=lambda: None):
        def heal():
            self.active -= 1
            undo()
            self.yarn.stir()
            for rank in self.world.promises.running:
                rank.stir()

        self.active += 1
        self.world.clock.after(self.seconds, heal)

    def _increment_for_a_while(self, owner, counter):
        setattr(owner, counter, getattr(owner, counter) + 1)
        self._for_a_while(lambda: setattr(owner, counter, getattr(owner, counter) - 1))

    def _cut(self, *hosts):
        self.world.network.cuts.append(hosts)
        self._for_a_while(lambda: self.world.network.heal(hosts))
        return " from ".join(hosts)

    def _harm(self, container, seconds=0):
        self.world.harm(seconds, container.application)
        return container.process.name

    def _kill(self, container):
        if container:
            container.process.kill()
            self._for_a_while()
            return self._harm(container)
        return None

    def _pause(self, container):
        if container:
            container.process.pause(self.seconds)
            self._for_a_while()
            self.world.harm_by_pause(self.seconds, container.application)
            return container.process.name
        return None

    def _break_storage(self, undo):
        self.world.harm_by_storage(self.seconds)
        if self.rng.random() < 0.3:
            self._for_a_while(undo)
        else:
            # No script lingers for it, so that saves and the ends of jobs fall into it.
            self.world.clock.after(self.seconds, undo)
        return storage.HOST

    def _rank(self):
        return next((r for r in self.world.promises.running if r.container is self.worker), None)

    def _call(self):
        return self.any and self.rng.choice(self.world.network.calls_of(self.any.process) or [None])

    def scheduler_killed(self):
        if not self.world.scheduler.process.dead:
            self.world.scheduler.kill(self.seconds)
            self._for_a_while()
            return self._scheduler_host
        return None

    def scheduler_doomed(self):
        point = self.rng.choice(scheduler.CRASH_POINTS)
        self.world.scheduler.plan_crash(self.rng.randrange(3), point, self.seconds)
        return _LATER

    def scheduler_paused(self):
        self.world.scheduler.process.pause(self.seconds)
        if self.world.has_standby and self.world.scheduler.epoch:
            self.world.users.call_when_it_wakes(self.world.scheduler)
        self._for_a_while()
        return self._scheduler_host

    def scheduler_frozen(self):
        """Its clock stops too, as in a paused virtual machine, so it still trusts its lease."""
        if not self.world.scheduler.serving:
            return None
        self.world.scheduler.process.offset_s -= self.seconds
        for each in self.world.schedulers:
            each.may_mistake_time = True
        return self.scheduler_paused()

    def scheduler_cut_from_database(self):
        return self._cut(self._scheduler_host, standby.DATABASE)

    def database_away(self):
        return self._cut(standby.DATABASE)

    def scheduler_hands_over(self):
        if self.world.scheduler.serving:
            self.world.scheduler.hand_over(self.seconds)
            self._for_a_while()
            return self._scheduler_host
        return None

    def standby_killed(self):
        for each in self.world.schedulers:
            if each is not self.world.scheduler and not each.process.dead:
                each.kill(self.seconds)
                return each.host
        return None

    def scheduler_cut_off(self):
        return self._cut(self._scheduler_host)

    def resource_manager_restarts(self):
        self._cut(yarn.HOST)
        self.seconds += self.rng.uniform(0, 10)
        self._increment_for_a_while(self.yarn, "recovering")
        return yarn.HOST

    def resource_manager_forgets(self):
        self.world.harm(self.seconds, *self.yarn.nodes)
        self.yarn.forget_all()
        return self._cut(yarn.HOST)

    def stream_reset(self):
        if call := self._call():
            if lingers := self.rng.random() < 0.5:
                call.up.hold(self.rng.uniform(0, 4))
                call.up.queue.extend(call.up.last)
            call.reset(lingers=lingers)
            return call.client.name
        return None

    def messages_repeated(self):
        repeating, host = (
            self.world.network.repeating,
            self.rng.choice((self.node.name, self._scheduler_host)),
        )
        repeating.append(host)
        self._for_a_while(lambda: repeating.remove(host))
        return host

    def messages_late(self):
        if call := self._call():
            self.seconds = min(self.seconds, 24)
            self.rng.choice((call.up, call.down)).hold(self.seconds)
            self._for_a_while()
            return self._harm(self.any, self.seconds)
        return None

    def master_killed(self):
        # Before there are ranks, little is at stake.
        return (self._rank() or self.rng.random() < 0.2) and self._kill(self.master)

    def master_paused(self):
        return self._pause(self.master)

    def worker_killed(self):
        return self._kill(self.worker)

    def worker_paused(self):
        return self._pause(self.worker)

    def node_freezes(self):
        """Its ranks freeze too. No lease could end them, so the freeze is shorter than a lease."""
        if not self.world.outlasts_pauses or self.node in self._frozen:
            return None
        self.seconds = min(self.seconds, 30)
        self._frozen.add(self.node)
        for container in self.yarn.containers:
            if container.node is self.node and container.running:
                self._pause(container)
        for rank in self.world.promises.running:
            if rank.host == self.node.name:
                rank.process.pause(self.seconds)
        return self.node.name

    def rank_crashes(self):
        # Nothing shows that a file is torn if a freeze came between its last write and the crash.
        if (rank := self._rank()) and not (rank.saving and self.worker.node in self._frozen):
            rank.gang.at_fault = True
            # No one can tell that a file which a failing program has closed is torn.
            rank.die(-9 if rank.saving else 1, "ZeroDivisionError")
            return self.worker.process.name
        return None

    def rank_hangs(self):
        # Only a rank that has attached to the library is watched.
        if (rank := self._rank()) and rank.script.uses_library and rank.step:
            rank.hung = rank.gang.hung = True
            return self.worker.process.name
        return None

    def worker_out_of_memory(self):
        if rank := self._rank():
            rank.gang.at_fault, self.worker.exit_reason = True, END_REASON_OUT_OF_MEMORY
            return self._kill(self.worker)
        return None

    def node_loses_power(self):
        node, network = self.node, self.world.network
        self.world.harm(self.seconds, node.name)
        for container in self.yarn.containers:
            if container.node is node and container.running:
                container.process.kill()
        for call in network.calls:
            for pipe, sender in ((call.up, call.client), (call.down, call.server)):
                if sender.host == node.name:
                    last = [item for item in pipe.queue if type(item) is not bytes]
                    pipe.queue.clear()
                    pipe.queue.extend(last)
        return self._cut(node.name)

    def node_manager_dies(self):
        self.world.harm(self.seconds, self.node.name)
        self._increment_for_a_while(self.node, "unmanaged")
        return self.node.name

    def node_cut_off(self):
        self.world.harm(self.seconds, self.node.name)
        return self._cut(self.node.name)

    def master_cut_from_scheduler(self):
        """YARN cannot end the master either, and the master still reaches the job folder."""
        if self.master and self.worker:
            name = self.master.node.name
            self.world.harm(self.seconds, name)
            self._cut(name, yarn.HOST)
            return self._cut(name, self._scheduler_host)
        return None

    def link_cut(self):
        others = [name for name in self.yarn.nodes if name != self.node.name]
        other = self.rng.choice((*others, *others, self._scheduler_host, yarn.HOST, storage.HOST))
        if self.rng.random() < 0.1:
            self.world.harm(self.seconds, storage.HOST)
            return self._cut(self._scheduler_host, storage.HOST)
        self.world.harm(self.seconds, self.node.name)
        return self._cut(self.node.name, other)

    def yarn_preempts(self):
        if self.any and not (self.yarn.recovering or (yarn.HOST,) in self.world.network.cuts):
            words = "Container preempted by scheduler."
            self.yarn.finish(self.any, words, exited=False, reason=END_REASON_YARN_PREEMPTED)
            return self._harm(self.any)
        return None

    def driver_dies(self):
        self.world.harm(self.seconds, "driver")
        self._increment_for_a_while(self.yarn, "driver_down")
        return "driver"

    def launch_answer_lost(self):
        self.yarn.launches_to_lose += 1
        return _LATER

    def storage_outage(self):
        network, hosts = self.world.network, (storage.HOST,)
        network.cuts.append(hosts)
        return self._break_storage(lambda: network.heal(hosts))

    def safe_mode(self):
        return self._refuse_writes("safe mode")

    def quota_full(self):
        self.world.promises.quota_may_fail_jobs |= not self.world.outlasts_outages
        return self._refuse_writes("quota")

    def _refuse_writes(self, cause):
        refusals = self.world.storage.refusals
        refusals.append(cause)
        return self._break_storage(lambda: refusals.remove(cause))

    def clock_steps(self):
        host, steps_s = (
            self.rng.choice((self.node.name, self._scheduler_host)),
            self.world.clock.steps_s,
        )
        step_s = self.rng.choice((-1, 1)) * self.rng.choice((self.seconds, 7200))
        steps_s[host] = steps_s.get(host, 0) + step_s
        return f"{host} by {step_s:.0f} s"

    def storage_answer_lost(self):
        self.world.storage.answers_to_lose += self.rng.choice((1, 1, 6))
        return _LATER

    def checkpoint_torn(self):
        files = self.world.storage.files
        saved = [p for p in files if "/checkpoints/step-" in p and "/rank-" in p]
        if saved:
            files[saved[-1]] = files[saved[-1]][:-1]
            self.world.promises.damaged.add(saved[-1].rpartition("/")[0])
            return saved[-1]
        return None

    def outcome_torn(self):
        self.outcomes_to_tear += 1
        return _LATER

    def gpu_breaks(self):
        node, gpu = self.node, self.rng.choice(self.node.gpus)
        self.world.harm(self.seconds, "gpu")
        node.broken_gpus.append(gpu)
        self._for_a_while(lambda: node.broken_gpus.remove(gpu))
        return gpu

    def others_fill_a_node(self):
        node = self.node
        node.crowd = node.total._replace(gpus=0)
        self._for_a_while(lambda: setattr(node, "crowd", NOTHING))
        return node.name
