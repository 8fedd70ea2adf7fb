"""Ranks of one worker that save under one name."""

import gc
import importlib.util
import multiprocessing
import os
import shutil
from pathlib import Path

import pytest
from harness import need
from trainers import counter, names

from yarn_gpu.training._overwrites import _Watch, refusing_overwrites

RANKS = 4
FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def frozen_garbage():
    """A fork must not collect earlier tests' gRPC objects, which wait for threads that it lacks."""
    gc.freeze()
    yield
    gc.unfreeze()


def errors_of(folder, save, *, in_turn=False):
    """Runs `save(rank)` in each rank's process, all at once or one after another."""
    folder.mkdir()
    results, barrier = FORK.SimpleQueue(), FORK.Barrier(1 if in_turn else RANKS)

    def run(rank):
        barrier.wait()
        try:
            with refusing_overwrites(folder, rank):
                save(rank)
        except Exception as error:
            results.put(repr(error))
        else:
            results.put("")

    processes = [FORK.Process(target=run, args=(rank,)) for rank in range(RANKS)]
    for process in processes:
        process.start()
        if in_turn:
            process.join()
    errors = [results.get() for _ in processes]
    for process in processes:
        process.join()
    return [error for error in errors if error]


def in_pieces(path, value):
    with open(path, "w") as file:
        for _ in range(20):
            file.write(str(value) * 1000)
            file.flush()


def by_renaming(path, value):
    draft = path.with_name(f"draft-{os.getpid()}")
    draft.write_text(str(value))
    draft.replace(path)


def by_copying(path, value):
    source = path.parent.with_name(f"source-{os.getpid()}")
    source.write_text(str(value))
    shutil.copy(source, path)


def by_a_relative_name(path, value):
    os.chdir(path.parent)
    in_pieces(path.name, value)


def with_numpy(path, value):
    import numpy

    with open(path, "wb") as file:
        numpy.savez(file, a=numpy.full(1000, value))


@pytest.mark.parametrize("in_turn", [False, True])
@pytest.mark.parametrize(
    "write", [in_pieces, by_renaming, by_copying, by_a_relative_name, with_numpy]
)
def test_different_content_is_an_error_and_equal_content_is_not(
    tmp_path, monkeypatch, write, in_turn
):
    monkeypatch.chdir(tmp_path)
    for repeat in range(3):
        same, other = tmp_path / f"same-{repeat}", tmp_path / f"other-{repeat}"
        assert errors_of(same, lambda _, to=same: write(to / "a.pt", 1), in_turn=in_turn) == []
        assert os.listdir(same) == ["a.pt"]
        write(tmp_path / "alone", 1)
        assert (same / "a.pt").read_bytes() == (tmp_path / "alone").read_bytes()
        errors = errors_of(other, lambda n, to=other: write(to / "a.pt", n // 3), in_turn=in_turn)
        assert "saved different content as a.pt" in errors[0]
        assert 'f"a-{run.rank}.pt"' in errors[0]


def test_a_rank_may_leave_while_another_compares_versions(tmp_path, monkeypatch):
    folder = tmp_path / "save"
    folder.mkdir()
    watches = [_Watch(folder, rank) for rank in range(3)]
    for watch in watches:
        watch.write(Path.write_text, 0, folder / "a", "equal")
    watches[2].compare()
    watches[0].compare()
    compared, link, missing = list(tmp_path.glob("save.versions/*-2")), os.link, []

    def look_and_link(*paths):
        missing.extend(path for path in compared if not path.exists())
        link(*paths)

    monkeypatch.setattr(os, "link", look_and_link)
    watches[1].compare()
    assert compared
    assert missing == []


def test_deleting_another_ranks_file_first_is_an_overwrite_too(tmp_path):
    def save(rank):
        (tmp_path / "save/a").unlink(missing_ok=True)
        (tmp_path / "save/a").write_text(str(rank))

    assert len(errors_of(tmp_path / "save", save, in_turn=True)) == RANKS - 1


def test_ranks_may_append_update_lock_and_rewrite_their_own(tmp_path):
    folder = tmp_path / "save"

    def save(rank):
        with open(folder / "log", "a") as log, open(folder / "index.lock", "w"):
            log.write(str(rank))
            index = (folder / "index").read_text() if rank else ""
            (folder / "index").write_text(index + str(rank))
        (folder / "same").write_text(f"a draft of {rank}")
        (folder / "same").write_text("final")
        (folder / "draft").write_text(str(rank))
        (folder / "draft").rename(folder / f"own-{rank}")

    assert errors_of(folder, save, in_turn=True) == []
    found = {path.name: path.read_text() for path in folder.iterdir()}
    own = {f"own-{rank}": str(rank) for rank in range(RANKS)}
    assert found == {"log": "0123", "index": "0123", "index.lock": "", "same": "final", **own}


@pytest.mark.slow
def test_what_torch_and_safetensors_write_is_compared_without_the_gpus_number(cluster):
    need(importlib.util.find_spec("safetensors"), "safetensors")
    program = """
        import itertools, torch, safetensors.torch
        from yarn_gpu import training
        run = training.attach()
        torch.distributed.init_process_group("gloo")
        # As if each rank's tensors were on its own GPU.
        torch.serialization.register_package(0, lambda _: f"cuda:{run.rank}", lambda *_: None)
        values = {"equal": 1, "different": run.rank}
        for save, kind in itertools.product((torch.save, safetensors.torch.save_file), values):
            try:
                with run.checkpoint() as folder:
                    save({"a": torch.full([100000], values[kind])}, folder / "model")
            except RuntimeError:
                print("refused", save.__name__, kind)
            torch.distributed.barrier()
    """
    job = cluster.submit("python a.py", {"a.py": program}, launcher="torch", ranks_per_worker=2)
    cluster.client.wait(job)
    refusals = sorted(line for line in cluster.lines(job) if line.startswith("refused"))
    assert refusals == ["refused save different", "refused save_file different"]


@pytest.mark.slow
def test_the_job_fails_at_its_first_such_save_which_is_not_published(cluster, gate):
    save = "(folder / 'state.txt').write_text(str(run.rank if step > 1 else 'equal'))"
    keys = {"launcher": "torch", "workers": 2, "ranks_per_worker": 2}
    wait = f"while step == 2 and not os.path.exists({str(gate)!r}): time.sleep(0.05)"
    params = {"in_save": save, "in_step": wait}
    job = counter(cluster, params, {"every": "1 steps"}, **keys)
    cluster.until(job, lambda status: status["checkpoint"])
    gate.touch()
    failure = cluster.until_state(job, "FAILED")["attempts"][0]["failure"]
    assert "or save it on rank 0 only" in failure["last_lines"][-1]
    assert names(cluster, job) == ["step-1"]
