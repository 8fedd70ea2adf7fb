"""When a plain program counts as being between two saves, under a fake clock."""

import os
import stat

import pytest

from yarn_gpu.storage.entries import folders_of
from yarn_gpu.worker.files.folders import Found
from yarn_gpu.worker.files.save_detector import SaveDetector, UnfinishedError
from yarn_gpu.worker.processes.procfs import OpenFile


class Program:
    """Its files exist only in `state`. Its folders are real, for the sake of their times."""

    def __init__(self, tmp_path, pattern="", restored=(), alone=True):
        self.root, self.now_s, self.state, self.open = tmp_path, 1000.0, {}, {}
        self.write(*restored)
        self.now_s += 1
        self.detector = SaveDetector(
            dict(self.state), pattern, lambda path: str(tmp_path / path), alone=alone
        )

    def write(self, *paths, keep_open=False, **how):
        self.now_s += 0.03
        now_ns = int(self.now_s * 1e9)
        for path in (f"work/{each}" for each in paths):
            for folder in list(folders_of(path))[1:]:
                self.state[folder] = Found(stat.S_IFDIR)
            if path not in self.state:
                self._touch_folder(path)
            self.state[path] = Found(stat.S_IFREG, 1, now_ns, now_ns, hash(path))
            self.open.pop(path, None)
            if keep_open:
                self.open[path] = OpenFile(**how)
        return self

    def delete(self, *paths):
        self.now_s += 0.03
        for path in paths:
            del self.state[f"work/{path}"]
            self._touch_folder(f"work/{path}")
        return self

    def _touch_folder(self, path):
        (folder := (self.root / path).parent).mkdir(parents=True, exist_ok=True)
        os.utime(folder, (self.now_s, self.now_s))

    def wait(self, seconds):
        """Returns at which of its looks, one in 0.1 s, it was between saves."""
        verdicts = []
        for _ in range(round(seconds * 10)):
            self.now_s += 0.1
            self.detector.look(dict(self.state), self.open, self.now_s)
            verdicts.append(self.detector.is_between_saves())
        return verdicts

    def checkpoint(self):
        assert self.wait(11)[-1]
        self.detector.checkpointed(dict(self.state))
        return self

    def left_out(self):
        self.wait(3)
        return sorted(path.removeprefix("work/") for path in self.detector.left_out())


@pytest.mark.parametrize(
    "name", ["train.log", "events.out.tfevents.17", "metrics.csv", "optuna.db"]
)
def test_a_log_that_stays_open_and_grows_delays_nothing(tmp_path, name):
    program = Program(tmp_path).write("model.pt")
    for _ in range(5):
        verdicts = program.write(name, keep_open=True).wait(0.5)
    assert (verdicts, program.left_out()) == ([True] * 5, [])


def test_any_file_that_stays_open_while_saves_come_and_go_is_a_stream(tmp_path):
    program = Program(tmp_path).write("results.txt", "tokens.bin", keep_open=True)
    assert not any(program.wait(5))
    assert not any(program.write("model.pt").wait(70))
    assert program.detector.obstacle() == "tokens.bin is still being written"
    assert program.write("model.pt").wait(3)[-1]


def test_a_slow_save_stays_a_save_although_another_rank_has_finished_its_file(tmp_path):
    program = Program(tmp_path).write("rank0.pt", keep_open=True)
    program.wait(20)
    assert not any(program.write("rank1.pt").wait(300))


def test_a_pause_between_two_files_of_a_save_is_not_its_end(tmp_path):
    program = Program(tmp_path, restored=["model.pt", "optimizer.pt"])
    program.wait(30)
    assert not any(program.write("model.pt").wait(6))
    assert program.write("optimizer.pt").wait(11)[-1]


def test_a_program_that_never_rests_is_caught_only_in_its_long_pause(tmp_path):
    program = Program(tmp_path)
    program.detector.cadence.begin_watch(program.now_s)
    for _ in range(5):
        within, after = program.write("a").wait(0.3), program.write("b").wait(0.8)
        assert not any(within)
    assert after[-1]


def test_a_wait_for_the_cpu_within_a_save_is_not_the_long_pause_late_in_a_watch(tmp_path):
    program = Program(tmp_path)
    program.detector.cadence.begin_watch(program.now_s)
    for _ in range(25):
        program.write("a").write("b").wait(0.8)
    assert not any(program.write("a").wait(0.6))
    assert program.write("b").wait(0.8)[-1]


@pytest.mark.parametrize(
    ("pattern", "before", "half", "left_out"),
    [
        ("", ["checkpoint-1/a", "checkpoint-1/b"], ["checkpoint-2/a"], ["checkpoint-2"]),
        ("s*", ["s1/a", "s1/b"], ["s2/a"], ["s2"]),
        ("", ["step_1/shard-0", "step_1/shard-1"], ["step_2/shard-0"], ["step_2"]),
        ("", ["checkpoints/1/a", "checkpoints/1/b"], ["checkpoints/2/a"], ["checkpoints/2"]),
        ("", ["model-1.pt", "optim-1.pt"], ["model-2.pt"], ["model-2.pt"]),
        # Only some saves get a report.
        ("", ["step-1/a", "step-1/eval.json"], ["step-2/a"], []),
        # These are runs, not saves, and the second is simply not over.
        ("", ["fold_0/model.pt", "fold_0/score"], ["fold_1/model.pt"], []),
    ],
)
def test_a_numbered_folder_that_lacks_files_is_left_out(tmp_path, pattern, before, half, left_out):
    program = Program(tmp_path, pattern).write(*before)
    program.wait(3)
    assert program.write(*half).left_out() == left_out


def test_a_workers_own_share_is_not_compared_with_a_restored_folder_of_all_workers(tmp_path):
    restored = ["checkpoint-1/model", "checkpoint-1/rng_0", "checkpoint-1/rng_1"]
    program = Program(tmp_path, restored=restored, alone=False)
    assert program.write("checkpoint-2/rng_1").wait(11)[-1]


def test_the_files_of_one_number_are_left_out_together(tmp_path):
    program = Program(tmp_path).write("model-1.pt", "state-1.pt", "model-2.pt")
    assert program.write("state-2.pt", keep_open=True).left_out() == ["model-2.pt", "state-2.pt"]


@pytest.mark.parametrize("seen_before", [True, False])
def test_a_file_that_is_being_rewritten_cannot_be_left_out(tmp_path, seen_before):
    program = Program(tmp_path).write("weights", "step")
    if seen_before:
        program.checkpoint()
    with pytest.raises(UnfinishedError, match="weights was still being written"):
        program.write("weights").write("step").write("weights", keep_open=True).left_out()


def test_a_program_that_has_deleted_its_save_has_no_state_until_it_saves_again(tmp_path):
    program = Program(tmp_path).write("config", "ckpt-1.pt").checkpoint()
    assert not any(program.delete("ckpt-1.pt").wait(60))
    with pytest.raises(UnfinishedError, match="deleted"):
        program.write("ckpt-2.pt", keep_open=True).left_out()
    assert program.write("ckpt-2.pt").wait(3)[-1]


def test_deleting_data_that_is_no_longer_needed_does_not_block_later_saves(tmp_path):
    program = Program(tmp_path).write("data/a", "data/b", "state").checkpoint()
    program.delete("data/a", "data/b").wait(1)
    assert program.write("state").wait(11)[-1]


@pytest.mark.parametrize(("after_s", "left_out"), [(0, ["ckpt-2.pt"]), (5, [])])
def test_a_file_that_our_signal_found_open_counts_only_if_its_save_went_on(
    tmp_path, after_s, left_out
):
    program = Program(tmp_path).write("ckpt-1.pt").checkpoint()
    program.write("ckpt-2.pt", keep_open=True).wait(3)
    program.detector.signalled()
    program.wait(after_s)
    assert program.write("ckpt-2.pt").left_out() == left_out


def test_only_what_the_saves_before_had_in_common_is_expected_even_once_they_are_deleted(tmp_path):
    program = Program(tmp_path).write("step-1/a", "step-1/ema").checkpoint()
    assert not any(program.write("step-2/a").wait(20))
    assert program.write("step-3/a").delete("step-1/a", "step-1/ema", "step-1").wait(11)[-1]


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("output", {"is_output": True}),
        ("runs/model_7b/history.h5", {"appends": True}),
        ("temporal/embeddings.npy", {"also_reads": True, "is_mapped": True}),
        ("state.dat", {"also_reads": True}),
    ],
)
def test_how_a_file_is_held_can_show_that_it_stays_open(tmp_path, name, how):
    program = Program(tmp_path)
    for _ in range(4):
        verdicts = program.write(name, keep_open=True, **how).wait(3)
    assert (verdicts[-1], program.left_out()) == (True, [])


def test_a_file_beside_a_handlers_save_was_not_cut_short(tmp_path):
    program = Program(tmp_path).write("notes", keep_open=True)
    program.wait(5)
    program.detector.signalled()
    assert program.write("ckpt.pt").write("notes").left_out() == []


@pytest.mark.parametrize("name", ["rank1.joblib", "results.csv"])
def test_a_slow_rewrite_is_no_stream_whatever_its_name(tmp_path, name):
    program = Program(tmp_path)
    if name.endswith("csv"):
        program.write(name).wait(3)
    program.write(name, keep_open=True).wait(3)
    assert not any(program.write("rank0.joblib").wait(20))


def test_deleting_data_just_after_a_save_loses_nothing(tmp_path):
    program = Program(tmp_path).write("shards/a", "shards/b", "model.pt").checkpoint()
    assert program.write("model.pt").delete("shards/a", "shards/b").wait(11)[-1]


@pytest.mark.parametrize(("name", "is_caught"), [("emb/{}.npy", True), ("shard-{}.bin", False)])
def test_a_new_result_at_each_step_is_a_rhythm_and_the_shards_of_a_save_are_not(
    tmp_path, name, is_caught
):
    program = Program(tmp_path)
    program.detector.cadence.begin_watch(program.now_s)
    verdicts = [each for n in range(12) for each in program.write(name.format(n)).wait(0.4)]
    assert any(verdicts) == is_caught


def test_a_gap_in_a_save_is_not_taken_for_a_long_pause_that_our_looks_missed(tmp_path):
    program = Program(tmp_path)
    program.detector.cadence.begin_watch(program.now_s)
    for _ in range(4):
        program.write("a").write("b").wait(0.1)
        program.now_s += 0.5
    assert not any(program.write("a").wait(0.3))
    assert program.write("b").wait(0.4)[-1]


def test_one_stall_does_not_set_the_bar_for_a_program_that_saves_without_pause(tmp_path):
    program = Program(tmp_path)
    program.detector.cadence.begin_watch(program.now_s)
    program.write("model.pt").wait(0.5)
    for _ in range(20):
        program.write("model.pt")
        program.detector.look(dict(program.state), {}, program.now_s)
    assert program.detector.is_between_saves()


def test_a_save_that_had_stalled_when_its_program_was_killed_is_left_out(tmp_path):
    program = Program(tmp_path).write("checkpoint-1.pt").checkpoint()
    program.write("checkpoint-2.pt", keep_open=True).wait(20)
    program.open.clear()
    program.detector.writer_died()
    program.detector.crashed(program.now_s)
    assert program.left_out() == ["checkpoint-2.pt"]
