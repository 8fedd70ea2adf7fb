"""Which nodes count as dead, second by second, with no network and no clock."""

from yarn_gpu_scheduler.backends.yarn.liveness import MAX_PROBES, Answer, Liveness


class World:
    """Live nodes change their pulse every 3 s, unless they are `still`."""

    def __init__(self, count):
        self.names = [f"n{number}" for number in range(count)]
        self.liveness, self.now_s, self.probes = Liveness(), 0, 0
        self.readings = dict.fromkeys(self.names, 0)
        self.still, self.answers = set(), {}

    def die(self, names, answer=Answer.REFUSED):
        self.still |= set(names)
        self.hide(names, answer)

    def hide(self, names, answer=Answer.NONE):
        self.answers |= dict.fromkeys(names, answer)

    def heal(self, names):
        self.still -= set(names)
        self.hide(names, Answer.YES)

    def run(self, seconds, *, yarn=True):
        """Every node that counted as dead at some time."""
        accused = set()
        for _ in range(seconds):
            self.now_s += 1
            if yarn:
                self.readings |= {n: self.now_s // 3 for n in self.names if n not in self.still}
                self.liveness.see(self.readings, self.now_s)
                accused |= self.liveness.dead().keys()
            due = self.liveness.due(self.now_s)
            assert len(due) <= MAX_PROBES
            self.probes += len(due)
            self.liveness.record({n: self.answers.get(n, Answer.YES) for n in due}, self.now_s)
        return accused


def settled(count):
    world = World(count)
    assert not world.run(20)
    return world


def test_a_death_among_a_thousand_nodes_is_noticed_in_seconds_for_few_probes():
    world = settled(1000)
    world.probes = 0
    assert not world.run(120)
    assert world.probes < 25 * 120
    world.die(["n7"])
    world.die(["n8"], Answer.NONE)
    world.run(10)
    assert world.liveness.dead() == {"n7": Answer.REFUSED, "n8": Answer.NONE}
    world.heal(["n7", "n8"])
    world.run(1)
    assert not world.liveness.dead()


def test_a_node_that_dies_again_soon_after_a_restart_is_noticed_again():
    world = settled(2)
    for _ in range(3):
        world.die(["n0"])
        assert world.run(10) == {"n0"}
        world.heal(["n0"])
        assert not world.run(4)


def test_a_node_that_died_before_we_started_is_noticed():
    world = World(3)
    world.die(["n0"], Answer.NONE)
    assert world.run(10) == {"n0"}


def test_the_only_node_is_dead_once_its_port_closes():
    world = settled(1)
    world.die(["n0"])
    assert world.run(10) == {"n0"}


def test_a_firewall_around_all_nodes_accuses_none_even_if_they_are_idle():
    for answer in (Answer.NONE, Answer.REFUSED):
        world = World(50)
        world.hide(world.names, answer)
        world.still = set(world.names[:25])
        assert not world.run(300)


def test_a_firewall_around_some_nodes_accuses_none_even_once_they_fall_idle():
    world = World(50)
    world.hide(world.names[:10], Answer.REFUSED)
    assert not world.run(30)
    world.still = set(world.names)
    assert not world.run(300)


def test_an_outage_of_our_own_accuses_none_as_it_begins_or_ends():
    world = settled(500)
    world.die(world.names, Answer.NONE)
    assert not world.run(30) | world.run(30, yarn=False)
    world.heal(world.names)
    assert not world.run(30)


def test_nodes_with_no_readings_are_judged_by_probes_alone():
    world = World(1000)
    world.still = set(world.names)
    assert not world.run(30)
    world.die(["n500"])
    assert world.run(15) == {"n500"}


def test_slow_polls_do_not_make_beating_nodes_look_still():
    watch, probes = Liveness(), 0
    for now_s in range(55):
        if now_s % 6 == 0:
            watch.see(dict.fromkeys("abcdef", now_s), now_s)
        probes += len(due := watch.due(now_s))
        watch.record(dict.fromkeys(due, Answer.YES), now_s)
    assert probes == 6


def test_routine_probes_of_many_nodes_are_spread_out():
    watch, rounds = Liveness(), []
    for now_s in range(120):
        watch.see(dict.fromkeys(map(str, range(600)), now_s), now_s)
        rounds.append(due := watch.due(now_s))
        watch.record(dict.fromkeys(due, Answer.YES), now_s)
    assert max(map(len, rounds[10:])) < 30
    assert len(set().union(*rounds[10:])) == 600
